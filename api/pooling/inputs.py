"""Turns texts, pairs of texts and token ids into pooling requests."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized

from tokenizers import Encoding

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.frontend import Frontend
from shoal.api.outputs.output_processor import OutputProcessor, TokenizedPrompt
from shoal.api.pooling.protocol import PoolingBody, PoolingInputBody, TextOrTokenIds
from shoal.api.protocol.openai import CompletionBody, Conversation
from shoal.models.spec import PoolerSpec

PoolingInput = tuple[str, ...] | list[int]  # one text, a pair, or token ids

MAX_CHARACTERS = 1 << 25  # in one call, with a query counted once for each of its documents
_CHARACTERS_PER_BATCH = 1 << 18  # tokenizing takes hundreds of bytes for each character


def get_pooler_spec(frontend: Frontend) -> PoolerSpec:
    """Returns the model's pooler, or raises ApiError if it is a generative model."""
    pooler = frontend.model_config.spec.pooler
    if not pooler:
        raise ApiError(
            f"{frontend.model_name} generates text; start it with --convert embed for embeddings", param="model"
        )
    return pooler


def to_completion_body(body: PoolingBody) -> CompletionBody:
    """Returns a completion body that generates nothing, with the fields that the two bodies share."""
    shared = body.model_dump(include={"model", "priority", "timeout", "cache_salt", "lora_path"})
    return CompletionBody(prompt=[""], max_tokens=0, **shared)


def get_prompt_prefix(frontend: Frontend, *names: str) -> str:
    """Returns the first of these sentence-transformers prompts that the model has, or else its default, or ""."""
    prompts = dict(get_pooler_spec(frontend).prompts)
    return next((prompts[name] for name in (*names, "") if prompts.get(name)), "")


def prepare_input_requests(frontend: Frontend, body: PoolingInputBody) -> OutputProcessor:
    """Prepares the requests for a body's `input` or `messages`."""
    if body.messages:
        conversation = Conversation(messages=body.messages, add_generation_prompt=False)
        if conversation.images:
            raise ApiError("embeddings are made only of text, and the messages have an image", param="messages")
        text = frontend.render_chat(conversation)
        return prepare_pooling_requests(frontend, body.model_copy(update={"add_special_tokens": False}), [(text,)])
    prompts = dict(get_pooler_spec(frontend).prompts)
    if body.prompt_name and body.prompt_name not in prompts:
        known = ", ".join(filter(None, prompts)) or "none"
        raise ApiError(
            f"there is no prompt {quote_for_error(body.prompt_name)}; the model has: {known}", param="prompt_name"
        )
    inputs = body.input or []
    if not all(inputs):
        raise ApiError(f"input {[bool(item) for item in inputs].index(False)} is empty", param="input")
    return prepare_pooling_requests(
        frontend, body, add_prompt_prefix(frontend, prompts.get(body.prompt_name or "", ""), inputs)
    )


def add_prompt_prefix(
    frontend: Frontend, prefix: str, inputs: Sequence[TextOrTokenIds | tuple[str, str]]
) -> list[PoolingInput]:
    """Puts a prompt before each text or pair, as sentence-transformers does. Token ids stay as they are."""

    pooler = get_pooler_spec(frontend)

    def apply_prefix(texts: tuple[str, ...]) -> tuple[str, ...]:
        if not pooler.uses_chat_template:
            return prefix + texts[0], *texts[1:]
        turns = [("system", prefix)] if prefix else []
        turns += zip(["user"] if len(texts) == 1 else ["query", "document"], texts, strict=True)
        messages = [{"role": role, "content": text} for role, text in turns]
        variables = {"messages": messages, "add_generation_prompt": pooler.adds_generation_prompt}
        return (frontend.parser_config.template.render_variables(variables),)

    prefixed: list[PoolingInput] = []
    for item in inputs:
        if isinstance(item, list):
            prefixed.append(item)
        else:
            prefixed.append(apply_prefix((item,) if isinstance(item, str) else item))
    return prefixed


def check_pairs_size(pairs: Iterable[tuple[Sized, Sized]]) -> None:
    """Raises ApiError if the pairs have more than `MAX_CHARACTERS` in all."""
    size = sum(len(first) + len(second) for first, second in pairs)
    if size > MAX_CHARACTERS:
        raise ApiError(f"the pairs have {size} characters in all; the limit is {MAX_CHARACTERS}")


def prepare_pooling_requests(frontend: Frontend, body: PoolingBody, inputs: Sequence[PoolingInput]) -> OutputProcessor:
    """Prepares one pooling request for each input."""
    return frontend.prepare_requests(
        "embd", to_completion_body(body), _iter_prompts(frontend, body, inputs), 0, None, pooled=True
    )


def _iter_prompts(frontend: Frontend, body: PoolingBody, inputs: Sequence[PoolingInput]) -> Iterator[TokenizedPrompt]:
    """Yields each input's tokens, truncated as the body asks."""
    context = frontend.model_config.max_model_len
    spec = frontend.model_config.spec
    limit = context if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    if limit is not None and not 0 < limit <= context:
        raise ApiError(f"truncate_prompt_tokens must be -1, or from 1 to {context}", param="truncate_prompt_tokens")
    templated = get_pooler_spec(frontend).uses_chat_template
    texts = [item for item in inputs if isinstance(item, tuple)]
    encodings = _encode(frontend, texts, body.add_special_tokens and not templated)
    num_suffix_tokens = _count_template_suffix_tokens(frontend) if templated and limit else 0
    for number, item in enumerate(inputs):
        if isinstance(item, list):
            prompt = TokenizedPrompt(item[:limit] if limit and len(item) > limit else item)
        else:
            ids, type_ids = _truncate(next(encodings), limit, num_suffix_tokens)
            paired = 1 in type_ids and spec.encoder and spec.encoder.num_token_types > 1
            prompt = TokenizedPrompt(ids, second_segment_start=type_ids.index(1) if paired else None)
        if len(prompt.tokens) > context:
            raise ApiError(
                f"input {number} has {len(prompt.tokens)} tokens, and this model's maximum context length is "
                f"{context}; shorten it, or send truncate_prompt_tokens: -1"
            )
        yield prompt


def _encode(frontend: Frontend, texts: list[tuple[str, ...]], add_special_tokens: bool) -> Iterator[Encoding]:
    """Tokenizes the texts lazily, in batches of a bounded size."""
    sizes = list(itertools.accumulate(sum(map(len, item)) for item in texts))
    lower = get_pooler_spec(frontend).lower_case
    for _, group in itertools.groupby(zip(texts, sizes, strict=True), lambda pair: pair[1] // _CHARACTERS_PER_BATCH):
        batch = [tuple(map(str.lower, item)) if lower else item for item, _ in group]
        yield from frontend.vocabulary.encode_batch(batch, add_special_tokens)


def _count_template_suffix_tokens(frontend: Frontend) -> int:
    """Returns how many tokens the chat template puts after a text."""
    probes = [item for item in add_prompt_prefix(frontend, "", ["a", "0"]) if isinstance(item, tuple)]
    pairs = zip(*(reversed(encoding.ids) for encoding in _encode(frontend, probes, False)), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _truncate(encoding: Encoding, limit: int | None, num_suffix_tokens: int) -> tuple[list[int], list[int]]:
    """Returns the ids and token types, cut to `limit` tokens.

    As in transformers, special tokens and the template's suffix stay, and the longer text of a pair is cut first.
    """
    ids = encoding.ids
    type_ids = encoding.type_ids
    if limit is None or len(ids) <= limit:
        return ids, type_ids
    segments = [*encoding.sequence_ids[: len(ids) - num_suffix_tokens], *[None] * num_suffix_tokens]
    room = limit - segments.count(None)
    if room < 0:
        raise ApiError("truncate_prompt_tokens leaves no room for the special tokens", param="truncate_prompt_tokens")
    shorter = int(segments.count(1) < segments.count(0))
    kept_of_shorter = min(segments.count(shorter), room // 2)
    left = {None: len(ids), shorter: kept_of_shorter, 1 - shorter: room - kept_of_shorter}
    kept_indices = []
    for index, segment in enumerate(segments):
        left[segment] -= 1
        if left[segment] >= 0:
            kept_indices.append(index)
    return [ids[index] for index in kept_indices], [type_ids[index] for index in kept_indices]
