"""Turns the request bodies for one model into tokens and engine requests."""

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
from shoal.api.logprob_limits import LogprobLimits, count_prompt_entries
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

_SHORT_PROMPT_TOKENS = 1024  # a longer prompt's tokens are replaced by the shared ints of `Frontend._token_ids`
_CHOICE_BYTES = 4096  # the memory that a gateway holds for a choice before its first token
# `/tokenize` reports token strings from `encoding.tokens` (the pieces). Reading those holds the GIL for the whole text,
# so a text with more tokens than this gets each token's name in the vocabulary instead. The two differ only where a
# token absorbed white space or is unknown.
_MAX_ENCODING_PIECES = 1 << 19
_DETOKENIZING_BYTES = 200  # the temporary memory that `/detokenize` needs for each token

_SAMPLING_FIELDS = set(SamplingParams.__slots__)


class Frontend:
    """Validates, templates and tokenizes the requests for one model. A bad request raises ApiError."""

    def __init__(
        self, settings: ModelSettings, model_config: ModelConfig, current: Callable[[], ModelSettings] | None = None
    ) -> None:
        """If the settings can change while the model is served, `current` returns the latest."""
        self.model_name = settings.name
        self.model_config = model_config
        self._get_settings = current or (lambda: settings)
        self.vocabulary = MeteredVocabulary(model_config)
        self._images = ImagePromptBuilder(settings, model_config, self.vocabulary) if model_config.spec.vision else None
        template = load_chat_template(
            model_config, settings.chat_template, self._images.image_token if self._images else ""
        )
        self._parser_config = ParserConfig(settings, template, self.vocabulary) if template else None
        # One int object for each token id. Long prompts refer to these, and so need no object for each of their tokens.
        self._token_ids = list(range(model_config.vocab_size))
        self._logits_processor_names = list(settings.processor_sources)
        try:
            self._defaults = validate_body(GenerationBody, model_config.sampling_defaults).model_dump(
                exclude_unset=True
            )
        except ApiError as error:
            raise StartupError(f"{model_config.folder / 'generation_config.json'}: {error}") from None

    def prepare_completion(self, content: dict[str, Any]) -> OutputProcessor:
        """Prepares the requests of a `/v1/completions` body."""
        body = validate_body(CompletionBody, content)
        prompts = (self.build_prompt(prompt, body.add_special_tokens, body.echo) for prompt in body.prompt)
        echoed_ids = (tuple(body.logprob_token_ids),) if body.echo and body.logprob_token_ids else ()
        counts = [count for count in (body.logprobs if body.echo else None, body.prompt_logprobs) if count is not None]
        prompt_logprobs = -1 if -1 in counts else max(counts, default=None)
        return self.prepare_requests(
            "cmpl", body, prompts, DEFAULT_COMPLETION_MAX_TOKENS, prompt_logprobs, prompt_logprob_token_ids=echoed_ids
        )

    def prepare_chat(self, content: dict[str, Any]) -> OutputProcessor:
        """Prepares the requests of a `/v1/chat/completions` body."""
        self._check_generates()
        body = validate_body(ChatBody, content)
        prompt, text = self.build_chat_prompt(body)
        content_grammar = body.build_content_grammar()
        prompt.parse_options = self.parser_config.build_parse_options(body, text, content_grammar is not None)
        grammar = self.parser_config.build_grammar(prompt.parse_options, content_grammar)
        return self.prepare_requests("chatcmpl", body, [prompt], None, body.prompt_logprobs, grammar=grammar)

    def tokenize(self, content: dict[str, Any], ignored_options: list[str] | None = None) -> dict[str, Any]:
        """Returns the reply to `/tokenize`, and adds the options that the template ignores to `ignored_options`."""
        if "messages" not in content:
            prompt_body = validate_body(TokenizePromptBody, content)
            return self._tokenize_text(
                prompt_body.prompt, prompt_body.add_special_tokens, prompt_body.return_token_strs
            )
        body = validate_body(TokenizeChatBody, content)
        if body.images:
            tokens = self.build_chat_prompt(body)[0].tokens
            reply = self._build_tokenize_reply(
                tokens, self._get_token_names(tokens) if body.return_token_strs else None
            )
        else:
            reply = self._tokenize_text(self.render_chat(body), False, body.return_token_strs)
        if ignored_options is not None:
            ignored_options += body.ignored_options
        return reply

    def _tokenize_text(self, text: str, add_special_tokens: bool, with_strings: bool) -> dict[str, Any]:
        encoding = self.vocabulary.encode(text, add_special_tokens, ids_only=not with_strings)
        tokens = encoding.ids
        if not with_strings:
            return self._build_tokenize_reply(tokens, None)
        return self._build_tokenize_reply(
            tokens, encoding.tokens if len(tokens) <= _MAX_ENCODING_PIECES else self._get_token_names(tokens)
        )

    def _get_token_names(self, tokens: list[int]) -> object:
        return json_writer.build_array(lambda: map(self.model_config.tokenizer.id_to_token, tokens), len(tokens))

    def _build_tokenize_reply(self, tokens: list[int], strings: object) -> dict[str, Any]:
        # The bytes for each token: 40 for its id, and 60 more if its string is held in a list too.
        memory_quota.reserve_for_request((100 if isinstance(strings, list) else 40) * len(tokens))
        return {
            "count": len(tokens),
            "max_model_len": self.model_config.max_model_len,
            "tokens": json_writer.build_array(lambda: tokens, len(tokens)),
            "token_strs": strings,
        }

    def detokenize(self, content: dict[str, Any]) -> dict[str, Any]:
        """Returns the reply to `/detokenize`."""
        tokens = validate_body(DetokenizeBody, content).tokens
        self._check_tokens(tokens, "tokens")
        memory_quota.reserve_scratch(_DETOKENIZING_BYTES * len(tokens))
        return {"prompt": self.vocabulary.decode(tokens)}

    @property
    def reports_processed_logprobs(self) -> bool:
        """Whether `--logprobs-mode` puts logprobs after bias, penalties, temperature and truncation."""
        return self._get_settings().logprobs_mode.startswith("processed")

    @property
    def has_chat_template(self) -> bool:
        return self._parser_config is not None

    @property
    def parser_config(self) -> ParserConfig:
        """The model's chat template and output formats. Raises ApiError if it has no template."""
        if self._parser_config is None:
            raise ApiError(
                f"{self.model_name} has no chat template; use /v1/completions, or start with --chat-template"
            )
        return self._parser_config

    @property
    def image_prompts(self) -> ImagePromptBuilder:
        """The builder of prompts with images. Raises ApiError if the model takes none."""
        if self._images is None:
            raise ApiError(f"{self.model_name} takes no images")
        return self._images

    def build_chat_prompt(self, body: Conversation) -> tuple[TokenizedPrompt, str]:
        """Returns a chat's tokenized prompt and its text.

        The template writes whatever special tokens the model wants, so the tokenizer adds none.
        """
        text = self.render_chat(body)
        if body.images:
            return self.image_prompts.build_from_text(text.split(IMAGE_PLACEHOLDER), body.images), text
        return self.build_prompt(text, add_special_tokens=False, echo=False), text

    def render_chat(self, body: Conversation) -> str:
        """Returns a chat's prompt text, with a placeholder for each image.

        In a chat without images, an image token (in a tool's description, say) is only text.
        """
        text = self.parser_config.render(body)
        return text.replace(IMAGE_PLACEHOLDER, self._images.image_token) if self._images and not body.images else text

    def build_prompt(self, prompt: str | list[int], add_special_tokens: bool, echo: bool) -> TokenizedPrompt:
        """Tokenizes a text or takes token ids. With `echo`, the result also has the text and each token's offset."""
        if not prompt:
            raise ApiError("the prompt is empty", param="prompt")
        if isinstance(prompt, str):
            encoding = self.vocabulary.encode(prompt, add_special_tokens, ids_only=not echo)
            # A prompt that is too long needs no offsets, since `prepare_requests` will refuse it.
            if not echo or len(encoding) > self.model_config.max_model_len:
                return TokenizedPrompt(encoding.ids)
            return TokenizedPrompt(encoding.ids, prompt, array("i", (start for start, _ in encoding.offsets)))
        if not echo or len(prompt) > self.model_config.max_model_len:
            return TokenizedPrompt(prompt)
        self._check_tokens(prompt, "prompt")
        detokenizer = IncrementalDetokenizer(stops=[])
        texts = [detokenizer.feed(self.vocabulary.token_bytes(token)) for token in prompt] + [
            detokenizer.feed(b"", last=True)
        ]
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
        prompt_logprobs: int | None,
        logprobs_before: int = 0,
        grammar: str | None = None,
        pooled: bool = False,
        **params: Any,
    ) -> OutputProcessor:
        """Builds `body.n` engine requests for each prompt, and returns the processor of their outputs.

        The prompts are taken one by one, so that a bad one spares tokenizing the rest. `prefix` begins the reply's id,
        and `max_tokens` is the default limit. `prompt_logprobs` is the number of top logprobs for each prompt token, or
        None for no prompt logprobs. `logprobs_before` is the number of prompt logprobs that earlier parts of the same
        reply hold, which count against the reply's limit. A `grammar` of None means the body's own. `params` are
        further fields of `SamplingParams`, which the body does not have.
        """
        processor = OutputProcessor(
            f"{prefix}-{uuid.uuid4().hex}", self.model_name, body, self.vocabulary, num_prompt_logprobs=logprobs_before
        )
        if not pooled:
            self._check_generates()
        if grammar is None:
            grammar = body.build_grammar()
        check_grammar_size(len(grammar))
        limits = LogprobLimits(self._get_settings().max_logprobs, self.model_config.vocab_size)
        fields = self._build_sampling_fields(body, max_tokens, bool(grammar))
        fields["prompt_logprobs"] = prompt_logprobs
        sampling = limits.resolve(SamplingParams(**fields | params))
        processors = self._select_logits_processors(body)
        # A `model` other than the base model's name is an adapter's name. The empty string means no adapter.
        adapter = body.lora_path or (body.model if body.model != self.model_name else None) or ""
        for prompt in prompts:
            prompt.logprobs_start = min(sampling.prompt_entries_start or 0, len(prompt.tokens))
            base_request = Request(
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
                sparse_from=self._get_settings().sparse_from(len(prompt.tokens)),
                weight_version=body.weight_version or "",
            )
            if body.blend_documents:
                base_request = self._add_blend_documents(base_request, body, prompt_logprobs)
            self._check_request(base_request)
            num_entries, num_alternatives = count_prompt_entries(sampling, len(prompt.tokens))
            processor.num_prompt_logprobs += (num_entries + num_alternatives) * body.n
            limits.check_prompt_logprobs(num_entries + num_alternatives, processor.num_prompt_logprobs)
            self._reserve_prompt_memory(prompt, body.n, estimate_logprob_bytes(num_alternatives, num_entries))
            self._add_choices(processor, prompt, base_request)
        return processor

    def _check_request(self, request: Request) -> None:
        try:
            check_request(request, self.model_config.vocab_size, self.model_config.max_model_len)
        except ValueError as error:
            raise ApiError(str(error)) from None

    def _add_choices(self, processor: OutputProcessor, prompt: TokenizedPrompt, base_request: Request) -> None:
        """Adds a prompt's `n` choices to the processor, each with its own copy of the request."""
        body = processor.body
        has_prompt_entries = base_request.sampling.prompt_entries_start is not None
        for sample_index in range(body.n):
            index = len(processor.choices)
            # `draw` selects the sampling noise. With a seed, equal prompts in one call give equal choices. Without one,
            # every choice of the call gets different noise.
            draw = index if body.seed is None else sample_index
            request = replace(base_request, id=f"{processor.id}-{index}", choice=draw)
            if sample_index and has_prompt_entries:  # only the first choice computes them
                request = replace(request, sampling=request.sampling.without_prompt_entries())
            processor.choices[request.id] = ChoiceState(index, prompt, request, body, self.vocabulary)

    def _reserve_prompt_memory(self, prompt: TokenizedPrompt, choices: int, logprob_bytes: int) -> None:
        """Reserves the memory that a checked prompt takes until its call ends."""
        token_bytes = 40  # a list entry and an int object
        # Shared int objects leave only the list entry, and spare freeing an object for each token, which is slow.
        if len(prompt.tokens) > _SHORT_PROMPT_TOKENS:
            prompt.tokens[:] = map(self._token_ids.__getitem__, prompt.tokens)
            token_bytes = 8
        token_bytes += 4 if prompt.text_offsets else 0
        memory_quota.reserve_for_request(token_bytes * len(prompt.tokens) + logprob_bytes + _CHOICE_BYTES * choices)

    def _add_blend_documents(self, request: Request, body: GenerationBody, prompt_logprobs: int | None) -> Request:
        if not self.model_config.long_context.blend:
            raise ApiError("blend_documents needs a server with --blend", param="blend_documents")
        if prompt_logprobs is not None:
            raise ApiError(
                "a prompt with blend_documents has no logprobs: most of its tokens do not run", param="blend_documents"
            )
        spans = find_document_spans(self.vocabulary, request.prompt, body.blend_documents)
        return replace(request, documents=spans, recompute_ratio=body.blend_recompute)

    def _check_generates(self) -> None:
        if self.model_config.spec.pooler:
            raise ApiError(f"{self.model_name} is a pooling model, and does not generate text", param="model")

    def _select_logits_processors(self, body: GenerationBody) -> tuple[tuple[str, str], ...]:
        """Returns the name and the JSON arguments of each logits processor that the body selects."""
        chosen = [
            (entry, {}) if isinstance(entry, str) else (entry.name, entry.args) for entry in body.logits_processors
        ]
        if unknown := [name for name, _ in chosen if name not in self._logits_processor_names]:
            known = ", ".join(self._logits_processor_names) or "none"
            message = (
                f"there is no logits processor {quote_for_error(unknown[0])}; the operator has registered: {known}"
            )
            raise ApiError(message, param="logits_processors")
        return tuple((name, json.dumps(arguments)) for name, arguments in chosen)

    def _build_sampling_fields(self, body: GenerationBody, max_tokens: int | None, has_grammar: bool) -> dict[str, Any]:
        """Returns the fields of the body's `SamplingParams`."""
        # Nothing can follow the end of a grammar, so EOS ends such a reply even with `ignore_eos`.
        ignores_eos = body.ignore_eos and not has_grammar
        eos_token_ids = frozenset() if ignores_eos else self.model_config.eos_token_ids
        if body.max_tokens is not None and body.min_tokens > body.max_tokens:
            raise ApiError(
                f"min_tokens ({body.min_tokens}) is above max_tokens ({body.max_tokens})", param="min_tokens"
            )
        given = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        values: dict[str, Any] = {"max_tokens": max_tokens, "seed": secrets.randbits(63)} | self._defaults | given
        if values["max_tokens"] is not None:
            values["max_tokens"] = max(values["max_tokens"], body.min_tokens)
        logprobs_mode = self._get_settings().logprobs_mode
        is_processed = self.reports_processed_logprobs
        values |= {
            "top_k": max(0, values.get("top_k", 0)),  # -1 is vLLM's other way to say "no limit"
            "stop_token_ids": frozenset(body.stop_token_ids) | eos_token_ids,
            "logprobs": 0 if body.logprob_token_ids else body.get_num_top_logprobs(),
            "logprob_token_ids": tuple(body.logprob_token_ids),
            "processed_logprobs": is_processed,
            "truncated_logprobs": is_processed,
            "return_logits": logprobs_mode.endswith("logits"),
        }
        return values
