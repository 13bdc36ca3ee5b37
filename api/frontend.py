"""One model's side of the API: turns validated bodies into tokens and engine requests."""

import itertools
import json
import secrets
import sys
import uuid
from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from shoal.api import memory_quota
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.grammar.constraints import check_grammar_size
from shoal.api.inputs.blend_documents import find_document_spans
from shoal.api.inputs.chat_template import load_chat_template
from shoal.api.inputs.images import ImagePromptBuilder
from shoal.api.outputs.detokenizer import IncrementalDetokenizer
from shoal.api.outputs.output_processor import ChoiceState, OutputProcessor, TokenizedPrompt
from shoal.api.outputs.packed_logprobs import estimate_logprob_bytes
from shoal.api.parsers.parser_config import ParserConfig
from shoal.api.protocol.openai import (
    IMAGE_PLACEHOLDER,
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    GenerationBody,
    TokenizeChatBody,
    TokenizePromptBody,
)
from shoal.api.serialization import json_writer
from shoal.api.serialization.validation import validate_body
from shoal.api.tokenization.metered_vocabulary import MeteredVocabulary
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.request import PoolingParams, Request, SamplingParams, check_request, check_tokens
from shoal.models.config import ModelConfig

DEFAULT_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for max_tokens; chat has none
MAX_PROMPT_LOGPROBS = 2**22  # in one reply, alternatives included

_SHORT_PROMPT = 1024  # tokens
_CHOICE_BYTES = 4096  # of memory, for all that a gateway holds of a choice before its first token
# A text's own pieces differ from its tokens' names only where a token took in white space or is unknown. They can be
# read only all at once, which holds the GIL, so a text with more tokens than this gets the names.
_MOST_OWN_PIECES = 1 << 19
_DETOKENIZING_BYTES = 200  # for each token

_SAMPLING_FIELDS = set(SamplingParams.__slots__)


class Frontend:
    def __init__(
        self, settings: ModelSettings, card: ModelConfig, current: Callable[[], ModelSettings] | None = None
    ) -> None:
        """`current` gives the settings as they are now, where they can change."""
        self.model_name, self.model_config, self._current = settings.name, card, current or (lambda: settings)
        self.vocabulary = MeteredVocabulary(card)
        self._images = ImagePromptBuilder(settings, card, self.vocabulary) if card.spec.vision else None
        template = load_chat_template(card, settings.chat_template, self._images.image_token if self._images else "")
        self._dialect = ParserConfig(settings, template, self.vocabulary) if template else None
        self._token_ids = list(range(card.vocab_size))  # long prompts share these objects
        self._processors = list(settings.processor_sources)
        try:
            self._defaults = validate_body(GenerationBody, card.sampling_defaults).model_dump(exclude_unset=True)
        except ApiError as error:
            raise StartupError(f"{card.folder / 'generation_config.json'}: {error}") from None

    def prepare_completion(self, content: dict[str, Any]) -> OutputProcessor:
        body = validate_body(CompletionBody, content)
        prompts = (self.build_prompt(prompt, body.add_special_tokens, body.echo) for prompt in body.prompt)
        scored = [n for n in (body.logprobs if body.echo else None, body.prompt_logprobs) if n is not None]
        return self.prepare_requests("cmpl", body, prompts, DEFAULT_COMPLETION_MAX_TOKENS, max(scored, default=None))

    def prepare_chat(self, content: dict[str, Any]) -> OutputProcessor:
        self._check_generates()
        body = validate_body(ChatBody, content)
        prompt, text = self.build_chat_prompt(body)
        content_grammar = body.build_content_grammar()
        prompt.parse_options = self.parser_config.build_parse_options(body, text, content_grammar is not None)
        grammar = self.parser_config.build_grammar(prompt.parse_options, content_grammar)
        return self.prepare_requests("chatcmpl", body, [prompt], None, body.prompt_logprobs, grammar=grammar)

    def tokenize(self, content: dict[str, Any], unread: list[str] | None = None) -> dict[str, Any]:
        """Adds to `unread` the options that the chat template passed over."""
        if "messages" not in content:
            plain = validate_body(TokenizePromptBody, content)
            return self._tokenized_text(plain.prompt, plain.add_special_tokens, plain.return_token_strs)
        body = validate_body(TokenizeChatBody, content)
        if body.images:
            tokens = self.build_chat_prompt(body)[0].tokens
            reply = self._tokenized(tokens, self._names(tokens) if body.return_token_strs else None)
        else:
            reply = self._tokenized_text(self.render_chat(body), False, body.return_token_strs)
        if unread is not None:
            unread += body.ignored_options
        return reply

    def _tokenized_text(self, text: str, add_special_tokens: bool, with_strings: bool) -> dict[str, Any]:
        encoding = self.vocabulary.encode(text, add_special_tokens, ids_only=not with_strings)
        tokens = encoding.ids
        if not with_strings:
            return self._tokenized(tokens, None)
        return self._tokenized(tokens, encoding.tokens if len(tokens) <= _MOST_OWN_PIECES else self._names(tokens))

    def _names(self, tokens: list[int]) -> object:
        return json_writer.build_array(lambda: map(self.model_config.tokenizer.id_to_token, tokens), len(tokens))

    def _tokenized(self, tokens: list[int], strings: object) -> dict[str, Any]:
        memory_quota.reserve_for_request((100 if isinstance(strings, list) else 40) * len(tokens))
        return {
            "count": len(tokens),
            "max_model_len": self.model_config.max_model_len,
            "tokens": json_writer.build_array(lambda: tokens, len(tokens)),
            "token_strs": strings,
        }

    def detokenize(self, content: dict[str, Any]) -> dict[str, Any]:
        tokens = validate_body(DetokenizeBody, content).tokens
        self._check_tokens(tokens, "tokens")
        memory_quota.reserve_scratch(_DETOKENIZING_BYTES * len(tokens))
        return {"prompt": self.vocabulary.decode(tokens)}

    @property
    def has_chat_template(self) -> bool:
        return self._dialect is not None

    @property
    def parser_config(self) -> ParserConfig:
        if self._dialect is None:
            raise ApiError(
                f"{self.model_name} has no chat template; use /v1/completions, or start with --chat-template"
            )
        return self._dialect

    @property
    def image_prompts(self) -> ImagePromptBuilder:
        if self._images is None:
            raise ApiError(f"{self.model_name} takes no images")
        return self._images

    def build_chat_prompt(self, body: Conversation) -> tuple[TokenizedPrompt, str]:
        """With its text. The template writes whatever special tokens the model wants, so the tokenizer adds none."""
        text = self.render_chat(body)
        if body.images:
            return self.image_prompts.build_from_text(text.split(IMAGE_PLACEHOLDER), body.images), text
        return self.build_prompt(text, add_special_tokens=False, echo=False), text

    def render_chat(self, body: Conversation) -> str:
        """With no images, an image token is only text: from a tool's description, say."""
        text = self.parser_config.render(body)
        return text.replace(IMAGE_PLACEHOLDER, self._images.image_token) if self._images and not body.images else text

    def build_prompt(self, prompt: str | list[int], add_special_tokens: bool, echo: bool) -> TokenizedPrompt:
        if not prompt:
            raise ApiError("the prompt is empty", param="prompt")
        if isinstance(prompt, str):
            encoding = self.vocabulary.encode(prompt, add_special_tokens, ids_only=not echo)
            if not echo or len(encoding) > self.model_config.max_model_len:  # `job` refuses the second
                return TokenizedPrompt(encoding.ids)
            return TokenizedPrompt(encoding.ids, prompt, array("i", (start for start, _ in encoding.offsets)))
        if not echo or len(prompt) > self.model_config.max_model_len:
            return TokenizedPrompt(prompt)
        self._check_tokens(prompt, "prompt")
        stream = IncrementalDetokenizer(stops=[])
        texts = [stream.feed(self.vocabulary.token_bytes(token)) for token in prompt] + [stream.feed(b"", last=True)]
        echoed = "".join(texts)
        memory_quota.reserve_for_request(sys.getsizeof(echoed))
        return TokenizedPrompt(prompt, echoed, array("i", itertools.accumulate(map(len, texts[:-2]), initial=0)))

    def _check_tokens(self, tokens: list[int], field: str) -> None:
        try:
            check_tokens(tokens, self.model_config.vocab_size, field)
        except ValueError as error:
            raise ApiError(str(error), param=field) from None

    def prepare_requests(
        self,
        prefix: str,
        body: GenerationBody,
        prompts: Iterable[TokenizedPrompt],
        max_tokens: int | None,
        scored: int | None,
        logprobs_before: int = 0,
        grammar: str | None = None,
        pooled: bool = False,
        **params: Any,
    ) -> OutputProcessor:
        """Takes the prompts one by one, so that a bad one spares tokenizing the rest. `params` are those of
        `SamplingParams` that no body has."""
        job = OutputProcessor(
            f"{prefix}-{uuid.uuid4().hex}", self.model_name, body, self.vocabulary, num_prompt_logprobs=logprobs_before
        )
        if not pooled:
            self._check_generates()
        check_grammar_size(len(grammar := body.build_grammar() if grammar is None else grammar))
        sampling = SamplingParams(**self._sampling(body, max_tokens, bool(grammar)) | params)
        processors = self._chosen_processors(body)
        adapter = body.lora_path or (body.model if body.model != self.model_name else None) or ""
        for prompt in prompts:
            prompt.logprobs_start = min(sampling.prompt_logprobs_start, len(prompt.tokens))
            plain = Request(
                "",
                prompt.tokens,
                sampling,
                priority=body.priority,
                cache_salt=body.cache_salt,
                adapter=adapter,
                grammar=grammar,
                logits_processors=processors,
                pooling=PoolingParams(prompt.second_segment_start) if pooled else None,
                images=prompt.images,
                sparse_from=self._current().sparse_from(len(prompt.tokens)),
            )
            if body.blend_documents:
                plain = self._blended(plain, body, scored)
            try:
                check_request(plain, self.model_config.vocab_size, self.model_config.max_model_len)
            except ValueError as error:
                raise ApiError(str(error)) from None
            job.num_prompt_logprobs += 0 if scored is None else len(prompt.tokens) * body.n * (scored + 1)
            if job.num_prompt_logprobs > MAX_PROMPT_LOGPROBS:
                raise ApiError(f"the reply would hold more than {MAX_PROMPT_LOGPROBS} prompt logprobs; ask for fewer")
            self._hold(prompt, body.n, scored)
            for choice in range(body.n):
                index = len(job.choices)
                # With no seed given, equal prompts in one call are still separate draws.
                request = replace(plain, id=f"{job.id}-{index}", choice=index if body.seed is None else choice)
                if choice == 0 and scored is not None:  # it scores the prompt for all
                    request = replace(request, sampling=replace(sampling, prompt_logprobs=scored))
                job.choices[request.id] = ChoiceState(index, prompt, request, body, self.vocabulary)
        return job

    def _hold(self, prompt: TokenizedPrompt, choices: int, scored: int | None) -> None:
        """Asks for the memory that a checked prompt takes until its call ends."""
        token_bytes = 40
        if len(prompt.tokens) > _SHORT_PROMPT:  # an object for each token would also be slow to free
            prompt.tokens[:] = map(self._token_ids.__getitem__, prompt.tokens)
            token_bytes = 8
        token_bytes += 4 if prompt.text_offsets else 0
        token_bytes += 0 if scored is None else estimate_logprob_bytes(scored)
        memory_quota.reserve_for_request(token_bytes * len(prompt.tokens) + _CHOICE_BYTES * choices)

    def _blended(self, request: Request, body: GenerationBody, scored: int | None) -> Request:
        if not self.model_config.long_context.blend:
            raise ApiError("blend_documents needs a server with --blend", param="blend_documents")
        if scored is not None:
            raise ApiError(
                "a prompt with blend_documents has no logprobs: most rows do not run", param="blend_documents"
            )
        spans = find_document_spans(self.vocabulary, request.prompt, body.blend_documents)
        return replace(request, documents=spans, recompute_ratio=body.blend_recompute)

    def _check_generates(self) -> None:
        if self.model_config.spec.pooler:
            raise ApiError(f"{self.model_name} makes vectors or scores, and does not generate text", param="model")

    def _chosen_processors(self, body: GenerationBody) -> tuple[tuple[str, str], ...]:
        chosen = [(one, {}) if isinstance(one, str) else (one.name, one.args) for one in body.logits_processors]
        if unknown := [name for name, _ in chosen if name not in self._processors]:
            known = ", ".join(self._processors) or "none"
            message = (
                f"there is no logits processor {quote_for_error(unknown[0])}; the operator has registered: {known}"
            )
            raise ApiError(message, param="logits_processors")
        return tuple((name, json.dumps(arguments)) for name, arguments in chosen)

    def _sampling(self, body: GenerationBody, max_tokens: int | None, guided: bool) -> dict[str, Any]:
        """Returns the fields of the body's `SamplingParams`."""
        ends = (
            frozenset() if body.ignore_eos and not guided else self.model_config.eos_token_ids
        )  # nothing can follow a grammar's end
        if body.max_tokens is not None and body.min_tokens > body.max_tokens:
            raise ApiError(
                f"min_tokens ({body.min_tokens}) is above max_tokens ({body.max_tokens})", param="min_tokens"
            )
        given = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        values: dict[str, Any] = {"max_tokens": max_tokens, "seed": secrets.randbits(63)} | self._defaults | given
        if values["max_tokens"] is not None:
            values["max_tokens"] = max(values["max_tokens"], body.min_tokens)
        values |= {
            "top_k": max(0, values.get("top_k", 0)),  # -1 is vLLM's other way to say "no limit"
            "stop_token_ids": frozenset(body.stop_token_ids) | ends,
            "logprobs": body.get_num_top_logprobs(),
            "prompt_logprobs": None,
        }
        return values
