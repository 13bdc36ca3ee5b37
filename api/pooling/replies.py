"""Each function takes a route's body, and gives the job with a way to write its reply."""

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
OutputIteratorFactory = Callable[[], Iterator[object]]  # makes each input's vector, as the reply has it

_PART_TOKENS = 2048  # of a batch, that go to one replica


class PoolingReply(Reply):
    def __init__(self, job: OutputProcessor, write: Callable[["PoolingReply"], object]) -> None:
        self.output_processor, self._write = job, write

    def group_requests(self) -> list[list[Request]]:
        parts: list[list[Request]] = []
        room = 0
        for request in self.output_processor.requests():
            if room <= 0:
                parts.append([])
                room = _PART_TOKENS
            parts[-1].append(request)
            room -= len(request.prompt)
        return parts

    def build_body(self) -> object:
        return self._write(self)

    @property
    def stacked_outputs(self) -> Floats:
        return np.stack(self.pooled_outputs)

    @property
    def pooled_outputs(self) -> list[Floats]:
        if not all(choice.pooled_output for choice in self.output_processor.choices.values()):
            raise ApiError("the call was aborted", 503)
        return [np.frombuffer(choice.pooled_output, np.float32) for choice in self.output_processor.choices.values()]

    @property
    def common_fields(self) -> Json:
        job = self.output_processor
        tokens = sum(len(choice.prompt.tokens) for choice in job.choices.values())
        cached = sum(choice.start_info.cached_tokens for choice in job.choices.values() if choice.start_info)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        return {"id": job.id, "created": int(time.time()), "model": job.body.model or job.model_name, "usage": usage}

    def build_list_body(self, entries: Callable[[], Iterable[Json]]) -> Json:
        data = LazyArray(lambda: ({"index": index} | entry for index, entry in enumerate(entries())))
        return self.common_fields | {"object": "list", "data": data}


def create_embeddings_reply(frontend: Frontend, content: Json) -> PoolingReply:
    if get_pooler_spec(frontend).labels:
        raise ApiError(
            f"{frontend.model_name} is a classifier; use /v1/rerank, /v1/score, /classify or /pooling", param="model"
        )

    def write(reply: PoolingReply, rows: OutputIteratorFactory) -> Json:
        return reply.build_list_body(lambda: ({"object": "embedding", "embedding": row} for row in rows()))

    return _vectors(frontend, content, write)


def create_pooling_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """An embedding; or a head's numbers as they are, such as a reward."""

    def write(reply: PoolingReply, rows: OutputIteratorFactory) -> Json:
        return reply.build_list_body(lambda: ({"object": "pooling", "data": row} for row in rows()))

    return _vectors(frontend, content, write)


def create_encode_reply(frontend: Frontend, content: Json) -> PoolingReply:
    """The same, in SGLang's form."""
    given = content.get("text") or content.get("input_ids")
    many = isinstance(given, list) and not any(isinstance(one, int) for one in given[:1])

    def write(reply: PoolingReply, rows: OutputIteratorFactory) -> object:
        def results() -> Iterator[Json]:
            for row, (key, choice) in zip(rows(), reply.output_processor.choices.items(), strict=True):
                yield {"embedding": row, "meta_info": {"id": key, "prompt_tokens": len(choice.prompt.tokens)}}

        return LazyArray(results) if many or len(reply.output_processor.choices) > 1 else next(results())

    return _vectors(frontend, content, write)


def create_classify_reply(frontend: Frontend, content: Json) -> PoolingReply:
    if not (pooler := get_pooler_spec(frontend)).labels:
        raise ApiError(f"{frontend.model_name} has no classification head; use /v1/embeddings", param="model")
    if content.keys() & {"text", "input_ids"}:
        return create_encode_reply(frontend, content)
    body = validate_body(ClassifyBody, content)

    def write(reply: PoolingReply) -> Json:
        rows = _activated(pooler, reply.stacked_outputs) if body.use_activation else reply.stacked_outputs

        def entry(row: Floats) -> Json:
            return {"label": pooler.labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}

        return reply.build_list_body(lambda: map(entry, rows))

    return PoolingReply(prepare_input_requests(frontend, body), write)


def create_rerank_reply(frontend: Frontend, content: Json) -> PoolingReply:
    body = validate_body(RerankBody, content)
    job, scores_of = _pairs(frontend, body, [body.query])

    def write(reply: PoolingReply) -> Json:
        ranked = sorted(enumerate(scores_of(reply.stacked_outputs)), key=lambda pair: -pair[1])[: body.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranked]
        for result in results if body.return_documents else ():
            result["document"] = {"text": body.documents[result["index"]]}
        return reply.common_fields | {"results": LazyArray(lambda: results)}

    return PoolingReply(job, write)


def create_score_reply(frontend: Frontend, content: Json) -> PoolingReply:
    if "query" in content:
        return _label_scores(frontend, validate_body(LabelScoreBody, content))
    body = validate_body(ScoreBody, content)
    job, scores_of = _pairs(frontend, body, body.queries)

    def write(reply: PoolingReply) -> Json:
        scores = scores_of(reply.stacked_outputs)
        return reply.build_list_body(lambda: ({"object": "score", "score": one} for one in scores))

    return PoolingReply(job, write)


def _vectors(
    frontend: Frontend, content: Json, shape: Callable[[PoolingReply, OutputIteratorFactory], object]
) -> PoolingReply:
    body, pooler = validate_body(EmbeddingBody, content), get_pooler_spec(frontend)
    if body.dimensions and (body.dimensions > pooler.output_size or pooler.labels):
        limit = "is only for embeddings" if pooler.labels else f"can be at most this model's {pooler.output_size}"
        raise ApiError(f"dimensions {limit}", param="dimensions")

    normalize = pooler.normalize if body.normalize is None else body.normalize

    def written(vector: Floats) -> object:
        row = vector[None, : body.dimensions]
        if normalize:
            row = _activated(pooler, row) if pooler.labels else _unit(row)
        return (
            base64.b64encode(row.astype("<f4").tobytes()).decode()
            if body.encoding_format == "base64"
            else row[0].tolist()
        )

    def write(reply: PoolingReply) -> object:
        vectors = reply.pooled_outputs
        return shape(reply, lambda: map(written, vectors))

    return PoolingReply(prepare_input_requests(frontend, body), write)


def _pairs(
    frontend: Frontend, body: RerankBody | ScoreBody, queries: list[str]
) -> tuple[OutputProcessor, Callable[[Floats], list[float]]]:
    """A cross-encoder reads the two texts together. An embedding model gives their cosine."""
    pooler, count = get_pooler_spec(frontend), len(queries)
    if len(pooler.labels) > 1:
        raise ApiError(f"a score needs a head with one label, and this has {len(pooler.labels)}; use /classify")
    if pooler.labels:
        pairs = [(queries[i % count], document) for i, document in enumerate(body.documents)]
        check_pairs_size(pairs)
        job = prepare_pooling_requests(frontend, body, add_prompt_prefix(frontend, get_prompt_prefix(frontend), pairs))
        return job, lambda rows: (_activated(pooler, rows) if body.use_activation else rows)[:, 0].tolist()
    texts = add_prompt_prefix(frontend, get_prompt_prefix(frontend, "query"), queries)
    texts += add_prompt_prefix(frontend, get_prompt_prefix(frontend, "document", "passage", "corpus"), body.documents)
    return prepare_pooling_requests(
        frontend, body, texts
    ), lambda rows: (_unit(rows[:count]) * _unit(rows[count:])).sum(1).tolist()


def _label_scores(frontend: Frontend, body: LabelScoreBody) -> PoolingReply:
    """A classifier's numbers; or a generative model's probabilities that each of the labels comes next."""

    def answer(reply: PoolingReply, rows: Floats) -> Json:
        return reply.common_fields | {
            "object": "scoring",
            "scores": (_softmax(rows) if body.apply_softmax else rows).tolist(),
        }

    check_pairs_size((body.query, item) for item in body.items * (len(body.label_token_ids) or 1))
    memory_quota.reserve_for_request(
        8 * sum(len(body.query) + len(item) for item in body.items)
    )  # each item with its query
    if pooler := frontend.model_config.spec.pooler:
        if body.label_token_ids or not pooler.labels:
            raise ApiError("query and items need a classifier, or a generative model and label_token_ids")
        return PoolingReply(
            prepare_pooling_requests(frontend, body, add_prompt_prefix(frontend, "", body.joined_inputs)),
            lambda r: answer(r, r.stacked_outputs),
        )
    if not body.label_token_ids or body.truncate_prompt_tokens is not None:
        raise ApiError("a generative model needs label_token_ids, and takes no truncate_prompt_tokens")
    jobs: list[OutputProcessor] = []
    for one in body.joined_inputs:
        tokens = frontend.build_prompt(one, body.add_special_tokens, echo=False).tokens
        prompts = (TokenizedPrompt([*tokens, label]) for label in body.label_token_ids)
        before = jobs[-1].num_prompt_logprobs if jobs else 0
        jobs.append(
            frontend.prepare_requests(
                "score", to_completion_body(body), prompts, 0, 0, before, prompt_logprobs_start=len(tokens) - 1
            )
        )
    choices = {key: choice for job in jobs for key, choice in job.choices.items()}
    for index, choice in enumerate(choices.values()):
        choice.index = index

    def write(reply: PoolingReply) -> Json:
        logprobs = [score.logprob for choice in choices.values() for score in choice.prompt.logprobs or ()]
        if len(logprobs) < len(choices):
            raise ApiError("the call was aborted", 503)
        rows = np.reshape(logprobs, (len(jobs), -1))
        return answer(reply, rows if body.apply_softmax else np.exp(rows))

    return PoolingReply(replace(jobs[0], choices=choices), write)


def _activated(pooler: PoolerSpec, rows: Floats) -> Floats:
    if len(pooler.labels) > 1 and not pooler.is_multi_label:
        return _softmax(rows)
    sigmoid: Floats = np.exp(-np.logaddexp(0, -rows.astype(np.float64)))
    return sigmoid if pooler.sigmoid or len(pooler.labels) > 1 else rows


def _softmax(rows: Floats) -> Floats:
    powers: Floats = np.exp(rows.astype(np.float64) - rows.max(1, keepdims=True))
    powers /= powers.sum(1, keepdims=True)
    return powers


def _unit(rows: Floats) -> Floats:
    scaled: Floats = rows / np.maximum(np.sqrt(np.square(rows).sum(1, keepdims=True)), 1e-12)
    return scaled
