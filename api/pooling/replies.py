"""The replies of the pooling routes. Each `create_*` function takes a route's body and prepares its call."""

import base64
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shoal.api import memory_quota
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.outputs.output_processor import OutputProcessor, TokenizedPrompt
from shoal.api.outputs.replies import Json, Reply
from shoal.api.pooling.inputs import (
    add_prompt_prefix,
    check_pairs_size,
    get_pooler_spec,
    get_prompt_prefix,
    prepare_input_requests,
    prepare_pooling_requests,
    to_completion_body,
)
from shoal.api.pooling.protocol import ClassifyBody, EmbeddingBody, LabelScoreBody, RerankBody, ScoreBody
from shoal.api.serialization.json_writer import LazyArray
from shoal.api.serialization.validation import validate_body
from shoal.engine.request import Request
from shoal.models.spec import PoolerSpec

Floats = NDArray[np.floating]
OutputIteratorFactory = Callable[[], Iterator[object]]  # yields each input's vector, in the reply's encoding

_TOKENS_PER_GROUP = 2048  # about how many tokens of a batch go to one replica


class PoolingReply(Reply):
    """The reply of a pooling route. `write` builds its body once every request has finished."""

    def __init__(self, processor: OutputProcessor, write: Callable[["PoolingReply"], object]) -> None:
        self.output_processor = processor
        self._write = write

    def group_requests(self) -> list[list[Request]]:
        groups: list[list[Request]] = []
        room = 0
        for request in self.output_processor.requests():
            if room <= 0:
                groups.append([])
                room = _TOKENS_PER_GROUP
            groups[-1].append(request)
            room -= len(request.prompt)
        return groups

    def build_body(self) -> object:
        return self._write(self)

    @property
    def stacked_outputs(self) -> Floats:
        """The pooled outputs, as [inputs, output_size]."""
        return np.stack(self.pooled_outputs)

    @property
    def pooled_outputs(self) -> list[Floats]:
        """Each input's float32 vector. Raises ApiError if any request was aborted."""
        if not all(choice.pooled_output for choice in self.output_processor.choices.values()):
            raise ApiError("the call was aborted", 503)
        return [np.frombuffer(choice.pooled_output, np.float32) for choice in self.output_processor.choices.values()]

    @property
    def common_fields(self) -> Json:
        """The id, time, model and usage that pooling replies share."""
        processor = self.output_processor
        tokens = sum(len(choice.prompt.tokens) for choice in processor.choices.values())
        cached = sum(
            choice.prefill_result.cached_tokens for choice in processor.choices.values() if choice.prefill_result
        )
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        return {
            "id": processor.id,
            "created": int(time.time()),
            "model": processor.body.model or processor.model_name,
            "usage": usage,
        }

    def build_list_body(self, entries: Callable[[], Iterable[Json]]) -> Json:
        """Returns a body in OpenAI's list form, with an index added to each entry."""
        data = LazyArray(lambda: ({"index": index} | entry for index, entry in enumerate(entries())))
        return self.common_fields | {"object": "list", "data": data}


def create_embeddings_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """Prepares a `/v1/embeddings` call."""
    if get_pooler_spec(frontend).labels:
        raise ApiError(
            f"{frontend.model_name} is a classifier; use /v1/rerank, /v1/score, /classify or /pooling", param="model"
        )

    def write(reply: PoolingReply, rows: OutputIteratorFactory) -> Json:
        return reply.build_list_body(lambda: ({"object": "embedding", "embedding": row} for row in rows()))

    return _create_vector_reply(frontend, content, write)


def create_pooling_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """Prepares a `/pooling` call, which returns an embedding, or a head's raw output such as a reward."""

    def write(reply: PoolingReply, rows: OutputIteratorFactory) -> Json:
        return reply.build_list_body(lambda: ({"object": "pooling", "data": row} for row in rows()))

    return _create_vector_reply(frontend, content, write)


def create_encode_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """Prepares an `/encode` call, which is `/pooling` in SGLang's form."""
    given = content.get("text") or content.get("input_ids")
    is_batch = isinstance(given, list) and not any(isinstance(item, int) for item in given[:1])

    def write(reply: PoolingReply, rows: OutputIteratorFactory) -> object:
        def results() -> Iterator[Json]:
            for row, (key, choice) in zip(rows(), reply.output_processor.choices.items(), strict=True):
                yield {"embedding": row, "meta_info": {"id": key, "prompt_tokens": len(choice.prompt.tokens)}}

        return LazyArray(results) if is_batch or len(reply.output_processor.choices) > 1 else next(results())

    return _create_vector_reply(frontend, content, write)


def create_classify_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """Prepares a `/classify` call, in vLLM's form or SGLang's."""
    pooler = get_pooler_spec(frontend)
    if not pooler.labels:
        raise ApiError(f"{frontend.model_name} has no classification head; use /v1/embeddings", param="model")
    if content.keys() & {"text", "input_ids"}:
        return create_encode_reply(frontend, content)
    body = validate_body(ClassifyBody, content)

    def write(reply: PoolingReply) -> Json:
        rows = _apply_activation(pooler, reply.stacked_outputs) if body.use_activation else reply.stacked_outputs

        def entry(row: Floats) -> Json:
            return {"label": pooler.labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}

        return reply.build_list_body(lambda: map(entry, rows))

    return PoolingReply(prepare_input_requests(frontend, body), write)


def create_rerank_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """Prepares a `/v1/rerank` call."""
    body = validate_body(RerankBody, content)
    processor, scores_of = _prepare_pairs(frontend, body, [body.query])

    def write(reply: PoolingReply) -> Json:
        ranked = sorted(enumerate(scores_of(reply.stacked_outputs)), key=lambda pair: -pair[1])[: body.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranked]
        if body.return_documents:
            for result in results:
                result["document"] = {"text": body.documents[result["index"]]}
        return reply.common_fields | {"results": LazyArray(lambda: results)}

    return PoolingReply(processor, write)


def create_score_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """Prepares a `/v1/score` call, in vLLM's form or SGLang's."""
    if "query" in content:
        return _create_label_score_reply(frontend, validate_body(LabelScoreBody, content))
    body = validate_body(ScoreBody, content)
    processor, scores_of = _prepare_pairs(frontend, body, body.queries)

    def write(reply: PoolingReply) -> Json:
        scores = scores_of(reply.stacked_outputs)
        return reply.build_list_body(lambda: ({"object": "score", "score": score} for score in scores))

    return PoolingReply(processor, write)


def _create_vector_reply(
    frontend: Frontend, content: Json, write_body: Callable[[PoolingReply, OutputIteratorFactory], object]
) -> PoolingReply:
    """Prepares a call that returns one vector for each input. `write_body` gives the reply its route's form."""
    body = validate_body(EmbeddingBody, content)
    pooler = get_pooler_spec(frontend)
    if body.dimensions and (body.dimensions > pooler.output_size or pooler.labels):
        limit = "is only for embeddings" if pooler.labels else f"can be at most this model's {pooler.output_size}"
        raise ApiError(f"dimensions {limit}", param="dimensions")

    normalize = pooler.normalize if body.normalize is None else body.normalize

    def format_vector(vector: Floats) -> object:
        row = vector[None, : body.dimensions]
        if normalize:
            row = _apply_activation(pooler, row) if pooler.labels else _normalize(row)
        if body.encoding_format == "base64":
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return row[0].tolist()

    def write(reply: PoolingReply) -> object:
        vectors = reply.pooled_outputs
        return write_body(reply, lambda: map(format_vector, vectors))

    return PoolingReply(prepare_input_requests(frontend, body), write)


def _prepare_pairs(
    frontend: Frontend, body: RerankBody | ScoreBody, queries: list[str]
) -> tuple[OutputProcessor, Callable[[Floats], list[float]]]:
    """Prepares the scoring of query-document pairs. Returns the processor, and a function from its outputs to the
    scores.

    A cross-encoder reads the two texts together. With an embedding model, the score is the cosine of their embeddings.
    """
    pooler = get_pooler_spec(frontend)
    count = len(queries)
    if len(pooler.labels) > 1:
        raise ApiError(f"a score needs a head with one label, and this has {len(pooler.labels)}; use /classify")
    if pooler.labels:
        pairs = [(queries[i % count], document) for i, document in enumerate(body.documents)]
        check_pairs_size(pairs)
        processor = prepare_pooling_requests(
            frontend, body, add_prompt_prefix(frontend, get_prompt_prefix(frontend), pairs)
        )
        return processor, lambda rows: (_apply_activation(pooler, rows) if body.use_activation else rows)[:, 0].tolist()
    texts = add_prompt_prefix(frontend, get_prompt_prefix(frontend, "query"), queries)
    texts += add_prompt_prefix(frontend, get_prompt_prefix(frontend, "document", "passage", "corpus"), body.documents)

    def cosines(rows: Floats) -> list[float]:
        scores: list[float] = (_normalize(rows[:count]) * _normalize(rows[count:])).sum(1).tolist()
        return scores

    return prepare_pooling_requests(frontend, body, texts), cosines


def _create_label_score_reply(frontend: Frontend, body: LabelScoreBody) -> PoolingReply:
    """Prepares SGLang's scoring: a classifier's outputs, or a generative model's probability that each label comes
    next.
    """

    def answer(reply: PoolingReply, rows: Floats) -> Json:
        return reply.common_fields | {
            "object": "scoring",
            "scores": (_softmax(rows) if body.apply_softmax else rows).tolist(),
        }

    check_pairs_size((body.query, item) for item in body.items * (len(body.label_token_ids) or 1))
    # Each item is held with its own copy of the query.
    memory_quota.reserve_for_request(8 * sum(len(body.query) + len(item) for item in body.items))
    if pooler := frontend.model_config.spec.pooler:
        if body.label_token_ids or not pooler.labels:
            raise ApiError("query and items need a classifier, or a generative model and label_token_ids")
        processor = prepare_pooling_requests(frontend, body, add_prompt_prefix(frontend, "", body.joined_inputs))
        return PoolingReply(processor, lambda reply: answer(reply, reply.stacked_outputs))
    if not body.label_token_ids or body.truncate_prompt_tokens is not None:
        raise ApiError("a generative model needs label_token_ids, and takes no truncate_prompt_tokens")
    processors: list[OutputProcessor] = []
    for item in body.joined_inputs:
        tokens = frontend.build_prompt(item, body.add_special_tokens, echo=False).tokens
        prompts = (TokenizedPrompt([*tokens, label]) for label in body.label_token_ids)
        before = processors[-1].num_prompt_logprobs if processors else 0
        processors.append(
            frontend.prepare_requests(
                "score", to_completion_body(body), prompts, 0, 0, before, prompt_logprobs_start=len(tokens) - 1
            )
        )
    choices = {key: choice for processor in processors for key, choice in processor.choices.items()}
    for index, choice in enumerate(choices.values()):
        choice.index = index

    def write(reply: PoolingReply) -> Json:
        logprobs = [score.logprob for choice in choices.values() for score in choice.prompt.logprobs or ()]
        if len(logprobs) < len(choices):
            raise ApiError("the call was aborted", 503)
        rows = np.reshape(logprobs, (len(processors), -1))
        return answer(reply, rows if body.apply_softmax else np.exp(rows))

    return PoolingReply(replace(processors[0], choices=choices), write)


def _apply_activation(pooler: PoolerSpec, rows: Floats) -> Floats:
    """Turns a head's logits, [inputs, labels], into probabilities: a softmax over exclusive labels, or else a sigmoid.

    A single logit stays raw unless the pooler asks for a sigmoid.
    """
    if len(pooler.labels) > 1 and not pooler.is_multi_label:
        return _softmax(rows)
    sigmoid: Floats = np.exp(-np.logaddexp(0, -rows.astype(np.float64)))
    return sigmoid if pooler.sigmoid or len(pooler.labels) > 1 else rows


def _softmax(rows: Floats) -> Floats:
    powers: Floats = np.exp(rows.astype(np.float64) - rows.max(1, keepdims=True))
    powers /= powers.sum(1, keepdims=True)
    return powers


def _normalize(rows: Floats) -> Floats:
    scaled: Floats = rows / np.maximum(np.sqrt(np.square(rows).sum(1, keepdims=True)), 1e-12)
    return scaled
