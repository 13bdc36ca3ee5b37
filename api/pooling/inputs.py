"""From texts and pairs of them to a job."""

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
_AT_ONCE = 1 << 18  # characters: tokenizing takes hundreds of bytes for each


def get_pooler_spec(frontend: Frontend) -> PoolerSpec:
    if not (pooler := frontend.model_config.spec.pooler):
        raise ApiError(
            f"{frontend.model_name} generates text; start it with --convert embed for vectors", param="model"
        )
    return pooler


def to_completion_body(body: PoolingBody) -> CompletionBody:
    shared = body.model_dump(include={"model", "priority", "timeout", "cache_salt", "lora_path"})
    return CompletionBody(prompt=[""], max_tokens=0, **shared)


def get_prompt_prefix(frontend: Frontend, *names: str) -> str:
    """The first of these prompts that the model has, or its default."""
    prompts = dict(get_pooler_spec(frontend).prompts)
    return next((prompts[name] for name in (*names, "") if prompts.get(name)), "")


def prepare_input_requests(frontend: Frontend, body: PoolingInputBody) -> OutputProcessor:
    if body.messages:
        conversation = Conversation(messages=body.messages, add_generation_prompt=False)
        if conversation.images:
            raise ApiError("vectors are made only of text, and the messages have an image", param="messages")
        text = frontend.render_chat(conversation)
        return prepare_pooling_requests(frontend, body.model_copy(update={"add_special_tokens": False}), [(text,)])
    prompts = dict(get_pooler_spec(frontend).prompts)
    if body.prompt_name and body.prompt_name not in prompts:
        known = ", ".join(filter(None, prompts)) or "none"
        raise ApiError(
            f"there is no prompt {quote_for_error(body.prompt_name)}; the model has: {known}", param="prompt_name"
        )
    if not all(inputs := body.input or []):
        raise ApiError(f"input {[bool(one) for one in inputs].index(False)} is empty", param="input")
    return prepare_pooling_requests(
        frontend, body, add_prompt_prefix(frontend, prompts.get(body.prompt_name or "", ""), inputs)
    )


def add_prompt_prefix(
    frontend: Frontend, prefix: str, inputs: Sequence[TextOrTokenIds | tuple[str, str]]
) -> list[PoolingInput]:
    """As sentence-transformers puts a prompt before a text or a pair."""

    def joined(texts: tuple[str, ...]) -> tuple[str, ...]:
        if not get_pooler_spec(frontend).uses_chat_template:
            return prefix + texts[0], *texts[1:]
        turns = [("system", prefix)] if prefix else []
        turns += zip(["user"] if len(texts) == 1 else ["query", "document"], texts, strict=True)
        return (
            frontend.parser_config.template.render_variables(
                {"messages": [{"role": r, "content": text} for r, text in turns]}
            ),
        )

    return [one if isinstance(one, list) else joined((one,) if isinstance(one, str) else one) for one in inputs]


def check_pairs_size(pairs: Iterable[tuple[Sized, Sized]]) -> None:
    if (size := sum(len(first) + len(second) for first, second in pairs)) > MAX_CHARACTERS:
        raise ApiError(f"the pairs have {size} characters in all; the limit is {MAX_CHARACTERS}")


def prepare_pooling_requests(frontend: Frontend, body: PoolingBody, inputs: Sequence[PoolingInput]) -> OutputProcessor:
    return frontend.prepare_requests(
        "embd", to_completion_body(body), _prompts(frontend, body, inputs), 0, None, pooled=True
    )


def _prompts(frontend: Frontend, body: PoolingBody, inputs: Sequence[PoolingInput]) -> Iterator[TokenizedPrompt]:
    context, spec = frontend.model_config.max_model_len, frontend.model_config.spec
    limit = context if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    if limit is not None and not 0 < limit <= context:
        raise ApiError(f"truncate_prompt_tokens must be -1, or from 1 to {context}", param="truncate_prompt_tokens")
    templated = get_pooler_spec(frontend).uses_chat_template
    texts = [one for one in inputs if isinstance(one, tuple)]
    encodings = _encode(frontend, texts, body.add_special_tokens and not templated)
    ending = _ending(frontend) if templated and limit else 0
    for number, one in enumerate(inputs):
        if isinstance(one, list):
            prompt = TokenizedPrompt(one[:limit] if limit and len(one) > limit else one)
        else:
            ids, kinds = _cut(next(encodings), limit, ending)
            paired = 1 in kinds and spec.encoder and spec.encoder.num_token_types > 1
            prompt = TokenizedPrompt(ids, second_segment_start=kinds.index(1) if paired else None)
        if len(prompt.tokens) > context:
            raise ApiError(
                f"input {number} has {len(prompt.tokens)} tokens, and this model's maximum context length is "
                f"{context}; shorten it, or send truncate_prompt_tokens: -1"
            )
        yield prompt


def _encode(frontend: Frontend, texts: list[tuple[str, ...]], special: bool) -> Iterator[Encoding]:
    sizes = list(itertools.accumulate(sum(map(len, one)) for one in texts))
    lower = get_pooler_spec(frontend).lower_case
    for _, lot in itertools.groupby(zip(texts, sizes, strict=True), lambda pair: pair[1] // _AT_ONCE):
        batch = [tuple(map(str.lower, one)) if lower else one for one, _ in lot]
        yield from frontend.vocabulary.encode_batch(batch, special)


def _ending(frontend: Frontend) -> int:
    """How many tokens the template puts after a text."""
    probes = [one for one in add_prompt_prefix(frontend, "", ["a", "0"]) if isinstance(one, tuple)]
    pairs = zip(*(reversed(encoding.ids) for encoding in _encode(frontend, probes, False)), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _cut(encoding: Encoding, limit: int | None, ending: int) -> tuple[list[int], list[int]]:
    """Ids and token types. As in transformers, special tokens and the `ending` stay, and the longer text loses."""
    ids, kinds = encoding.ids, encoding.type_ids
    if limit is None or len(ids) <= limit:
        return ids, kinds
    owners = [*encoding.sequence_ids[: len(ids) - ending], *[None] * ending]
    if (room := limit - owners.count(None)) < 0:
        raise ApiError("truncate_prompt_tokens leaves no room for the special tokens", param="truncate_prompt_tokens")
    shorter = int(owners.count(1) < owners.count(0))
    left = {None: len(ids), shorter: (kept := min(owners.count(shorter), room // 2)), 1 - shorter: room - kept}
    places = []
    for place, owner in enumerate(owners):
        left[owner] -= 1
        if left[owner] >= 0:
            places.append(place)
    return [ids[place] for place in places], [kinds[place] for place in places]
