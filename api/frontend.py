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

from shoal.api import allowance, pieces
from shoal.api.chat import load_template
from shoal.api.constraints import check_grammar_size
from shoal.api.dialects.dialect import Dialect
from shoal.api.documents import find_documents
from shoal.api.errors import ApiError, quoted
from shoal.api.images import Images
from shoal.api.job import Choice, Job, Prompt
from shoal.api.metered import MeteredVocabulary
from shoal.api.parsing import validate
from shoal.api.schemas import (
    IMAGE_MARK,
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    GenerationBody,
    TokenizeChatBody,
    TokenizePromptBody,
)
from shoal.api.scores import score_bytes
from shoal.api.text import TextStream
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.request import Pooling, Request, SamplingParams, check_request, check_tokens
from shoal.models.card import ModelCard

COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens; chat has none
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
        self, settings: ModelSettings, card: ModelCard, current: Callable[[], ModelSettings] | None = None
    ) -> None:
        """`current` gives the settings as they are now, where they can change."""
        self.name, self.card, self._current = settings.name, card, current or (lambda: settings)
        self.words = MeteredVocabulary(card)
        self._images = Images(settings, card, self.words) if card.spec.vision else None
        template = load_template(card, settings.chat_template, self._images.token if self._images else "")
        self._dialect = Dialect(settings, template, self.words) if template else None
        self._token_ids = list(range(card.vocab_size))  # long prompts share these objects
        self._processors = list(settings.processor_sources)
        try:
            self._defaults = validate(GenerationBody, card.sampling_defaults).model_dump(exclude_unset=True)
        except ApiError as error:
            raise StartupError(f"{card.folder / 'generation_config.json'}: {error}") from None

    def completion(self, content: dict[str, Any]) -> Job:
        body = validate(CompletionBody, content)
        prompts = (self.prompt(prompt, body.add_special_tokens, body.echo) for prompt in body.prompt)
        scored = [n for n in (body.logprobs if body.echo else None, body.prompt_logprobs) if n is not None]
        return self.job("cmpl", body, prompts, COMPLETION_TOKENS, max(scored, default=None))

    def chat(self, content: dict[str, Any]) -> Job:
        self._check_generates()
        body = validate(ChatBody, content)
        prompt, text = self.conversation(body)
        content_grammar = body.constraint()
        prompt.expected = self.dialect.expect(body, text, content_grammar is not None)
        grammar = self.dialect.grammar(prompt.expected, content_grammar)
        return self.job("chatcmpl", body, [prompt], None, body.prompt_logprobs, grammar=grammar)

    def tokenize(self, content: dict[str, Any], unread: list[str] | None = None) -> dict[str, Any]:
        """Adds to `unread` the options that the chat template passed over."""
        if "messages" not in content:
            plain = validate(TokenizePromptBody, content)
            return self._tokenized_text(plain.prompt, plain.add_special_tokens, plain.return_token_strs)
        body = validate(TokenizeChatBody, content)
        if body.images:
            tokens = self.conversation(body)[0].tokens
            reply = self._tokenized(tokens, self._names(tokens) if body.return_token_strs else None)
        else:
            reply = self._tokenized_text(self.render(body), False, body.return_token_strs)
        if unread is not None:
            unread += body.unread
        return reply

    def _tokenized_text(self, text: str, add_special_tokens: bool, with_strings: bool) -> dict[str, Any]:
        encoding = self.words.encode(text, add_special_tokens, ids_only=not with_strings)
        tokens = encoding.ids
        if not with_strings:
            return self._tokenized(tokens, None)
        return self._tokenized(tokens, encoding.tokens if len(tokens) <= _MOST_OWN_PIECES else self._names(tokens))

    def _names(self, tokens: list[int]) -> object:
        return pieces.array(lambda: map(self.card.tokenizer.id_to_token, tokens), len(tokens))

    def _tokenized(self, tokens: list[int], strings: object) -> dict[str, Any]:
        allowance.keep((100 if isinstance(strings, list) else 40) * len(tokens))
        return {
            "count": len(tokens),
            "max_model_len": self.card.context,
            "tokens": pieces.array(lambda: tokens, len(tokens)),
            "token_strs": strings,
        }

    def detokenize(self, content: dict[str, Any]) -> dict[str, Any]:
        tokens = validate(DetokenizeBody, content).tokens
        self._check_tokens(tokens, "tokens")
        allowance.use(_DETOKENIZING_BYTES * len(tokens))
        return {"prompt": self.words.decode(tokens)}

    @property
    def chats(self) -> bool:
        return self._dialect is not None

    @property
    def dialect(self) -> Dialect:
        if self._dialect is None:
            raise ApiError(f"{self.name} has no chat template; use /v1/completions, or start with --chat-template")
        return self._dialect

    @property
    def images(self) -> Images:
        if self._images is None:
            raise ApiError(f"{self.name} takes no images")
        return self._images

    def conversation(self, body: Conversation) -> tuple[Prompt, str]:
        """With its text. The template writes whatever special tokens the model wants, so the tokenizer adds none."""
        text = self.render(body)
        if body.images:
            return self.images.in_text(text.split(IMAGE_MARK), body.images), text
        return self.prompt(text, add_special_tokens=False, echo=False), text

    def render(self, body: Conversation) -> str:
        """With no images, an image token is only text: from a tool's description, say."""
        text = self.dialect.render(body)
        return text.replace(IMAGE_MARK, self._images.token) if self._images and not body.images else text

    def prompt(self, prompt: str | list[int], add_special_tokens: bool, echo: bool) -> Prompt:
        if not prompt:
            raise ApiError("the prompt is empty", param="prompt")
        if isinstance(prompt, str):
            encoding = self.words.encode(prompt, add_special_tokens, ids_only=not echo)
            if not echo or len(encoding) > self.card.context:  # `job` refuses the second
                return Prompt(encoding.ids)
            return Prompt(encoding.ids, prompt, array("i", (start for start, _ in encoding.offsets)))
        if not echo or len(prompt) > self.card.context:
            return Prompt(prompt)
        self._check_tokens(prompt, "prompt")
        stream = TextStream(stops=[])
        texts = [stream.feed(self.words.bytes_of(token)) for token in prompt] + [stream.feed(b"", last=True)]
        echoed = "".join(texts)
        allowance.keep(sys.getsizeof(echoed))
        return Prompt(prompt, echoed, array("i", itertools.accumulate(map(len, texts[:-2]), initial=0)))

    def _check_tokens(self, tokens: list[int], field: str) -> None:
        try:
            check_tokens(tokens, self.card.vocab_size, field)
        except ValueError as error:
            raise ApiError(str(error), param=field) from None

    def job(
        self,
        prefix: str,
        body: GenerationBody,
        prompts: Iterable[Prompt],
        max_tokens: int | None,
        scored: int | None,
        logprobs_before: int = 0,
        grammar: str | None = None,
        pooled: bool = False,
        **params: Any,
    ) -> Job:
        """Takes the prompts one by one, so that a bad one spares tokenizing the rest. `params` are those of
        `SamplingParams` that no body has."""
        job = Job(f"{prefix}-{uuid.uuid4().hex}", self.name, body, self.words, logprobs=logprobs_before)
        if not pooled:
            self._check_generates()
        check_grammar_size(len(grammar := body.grammar() if grammar is None else grammar))
        sampling = SamplingParams(**self._sampling(body, max_tokens, bool(grammar)) | params)
        processors = self._chosen_processors(body)
        adapter = body.lora_path or (body.model if body.model != self.name else None) or ""
        for prompt in prompts:
            prompt.scored_from = min(sampling.scored_from, len(prompt.tokens))
            plain = Request(
                "",
                prompt.tokens,
                sampling,
                priority=body.priority,
                cache_salt=body.cache_salt,
                adapter=adapter,
                grammar=grammar,
                processors=processors,
                pooling=Pooling(prompt.second) if pooled else None,
                images=prompt.images,
                sparse_from=self._current().sparse_from(len(prompt.tokens)),
            )
            if body.blend_documents:
                plain = self._blended(plain, body, scored)
            try:
                check_request(plain, self.card.vocab_size, self.card.context)
            except ValueError as error:
                raise ApiError(str(error)) from None
            job.logprobs += 0 if scored is None else len(prompt.tokens) * body.n * (scored + 1)
            if job.logprobs > MAX_PROMPT_LOGPROBS:
                raise ApiError(f"the reply would hold more than {MAX_PROMPT_LOGPROBS} prompt logprobs; ask for fewer")
            self._hold(prompt, body.n, scored)
            for choice in range(body.n):
                index = len(job.choices)
                # With no seed given, equal prompts in one call are still separate draws.
                request = replace(plain, id=f"{job.id}-{index}", choice=index if body.seed is None else choice)
                if choice == 0 and scored is not None:  # it scores the prompt for all
                    request = replace(request, sampling=replace(sampling, prompt_logprobs=scored))
                job.choices[request.id] = Choice(index, prompt, request, body, self.words)
        return job

    def _hold(self, prompt: Prompt, choices: int, scored: int | None) -> None:
        """Asks for the memory that a checked prompt takes until its call ends."""
        token_bytes = 40
        if len(prompt.tokens) > _SHORT_PROMPT:  # an object for each token would also be slow to free
            prompt.tokens[:] = map(self._token_ids.__getitem__, prompt.tokens)
            token_bytes = 8
        token_bytes += 4 if prompt.offsets else 0
        token_bytes += 0 if scored is None else score_bytes(scored)
        allowance.keep(token_bytes * len(prompt.tokens) + _CHOICE_BYTES * choices)

    def _blended(self, request: Request, body: GenerationBody, scored: int | None) -> Request:
        if not self.card.methods.blend:
            raise ApiError("blend_documents needs a server with --blend", param="blend_documents")
        if scored is not None:
            raise ApiError(
                "a prompt with blend_documents has no logprobs: most rows do not run", param="blend_documents"
            )
        spans = find_documents(self.words, request.prompt, body.blend_documents)
        return replace(request, documents=spans, recompute=body.blend_recompute)

    def _check_generates(self) -> None:
        if self.card.spec.pooler:
            raise ApiError(f"{self.name} makes vectors or scores, and does not generate text", param="model")

    def _chosen_processors(self, body: GenerationBody) -> tuple[tuple[str, str], ...]:
        chosen = [(one, {}) if isinstance(one, str) else (one.name, one.args) for one in body.logits_processors]
        if unknown := [name for name, _ in chosen if name not in self._processors]:
            known = ", ".join(self._processors) or "none"
            message = f"there is no logits processor {quoted(unknown[0])}; the operator has registered: {known}"
            raise ApiError(message, param="logits_processors")
        return tuple((name, json.dumps(arguments)) for name, arguments in chosen)

    def _sampling(self, body: GenerationBody, max_tokens: int | None, guided: bool) -> dict[str, Any]:
        """Returns the fields of the body's `SamplingParams`."""
        ends = (
            frozenset() if body.ignore_eos and not guided else self.card.eos_ids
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
            "logprobs": body.alternatives(),
            "prompt_logprobs": None,
        }
        return values
