"""Each function takes a route's body, and gives the job with a way to write its reply."""

import base64
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shoal.api import allowance
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.job import Job, Prompt
from shoal.api.parsing import validate
from shoal.api.pieces import Lazy
from shoal.api.replies import Json, Reply
from shoal.api.vectors.bodies import ClassifyBody, EmbeddingBody, LabelScoreBody, RerankBody, ScoreBody
from shoal.api.vectors.inputs import as_completion, check_size, input_job, pooler_of, prefix_of, vector_job, with_prefix
from shoal.engine.request import Request
from shoal.models.spec import PoolerSpec

Floats = NDArray[np.floating]
Rows = Callable[[], Iterator[object]]  # makes each input's vector, as the reply has it

_PART_TOKENS = 2048  # of a batch, that go to one replica


class VectorReply(Reply):
    def __init__(self, job: Job, write: Callable[["VectorReply"], object]) -> None:
        self.job, self._write = job, write

    def parts(self) -> list[list[Request]]:
        parts: list[list[Request]] = []
        room = 0
        for request in self.job.requests():
            if room <= 0:
                parts.append([])
                room = _PART_TOKENS
            parts[-1].append(request)
            room -= len(request.prompt)
        return parts

    def content(self) -> object:
        return self._write(self)

    @property
    def vectors(self) -> Floats:
        return np.stack(self.rows)

    @property
    def rows(self) -> list[Floats]:
        if not all(choice.vector for choice in self.job.choices.values()):
            raise ApiError("the call was aborted", 503)
        return [np.frombuffer(choice.vector, np.float32) for choice in self.job.choices.values()]

    @property
    def head(self) -> Json:
        job = self.job
        tokens = sum(len(choice.prompt.tokens) for choice in job.choices.values())
        cached = sum(choice.start.cached_tokens for choice in job.choices.values() if choice.start)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        return {"id": job.id, "created": int(time.time()), "model": job.body.model or job.model, "usage": usage}

    def listing(self, entries: Callable[[], Iterable[Json]]) -> Json:
        data = Lazy(lambda: ({"index": index} | entry for index, entry in enumerate(entries())))
        return self.head | {"object": "list", "data": data}


def embeddings(frontend: Frontend, content: Json) -> VectorReply:
    if pooler_of(frontend).labels:
        raise ApiError(
            f"{frontend.name} is a classifier; use /v1/rerank, /v1/score, /classify or /pooling", param="model"
        )

    def write(reply: VectorReply, rows: Rows) -> Json:
        return reply.listing(lambda: ({"object": "embedding", "embedding": row} for row in rows()))

    return _vectors(frontend, content, write)


def pooling(frontend: Frontend, content: Json) -> VectorReply:
    """An embedding; or a head's numbers as they are, such as a reward."""

    def write(reply: VectorReply, rows: Rows) -> Json:
        return reply.listing(lambda: ({"object": "pooling", "data": row} for row in rows()))

    return _vectors(frontend, content, write)


def encode(frontend: Frontend, content: Json) -> VectorReply:
    """The same, in SGLang's form."""
    given = content.get("text") or content.get("input_ids")
    many = isinstance(given, list) and not any(isinstance(one, int) for one in given[:1])

    def write(reply: VectorReply, rows: Rows) -> object:
        def results() -> Iterator[Json]:
            for row, (key, choice) in zip(rows(), reply.job.choices.items(), strict=True):
                yield {"embedding": row, "meta_info": {"id": key, "prompt_tokens": len(choice.prompt.tokens)}}

        return Lazy(results) if many or len(reply.job.choices) > 1 else next(results())

    return _vectors(frontend, content, write)


def classify(frontend: Frontend, content: Json) -> VectorReply:
    if not (pooler := pooler_of(frontend)).labels:
        raise ApiError(f"{frontend.name} has no classification head; use /v1/embeddings", param="model")
    if content.keys() & {"text", "input_ids"}:
        return encode(frontend, content)
    body = validate(ClassifyBody, content)

    def write(reply: VectorReply) -> Json:
        rows = _activated(pooler, reply.vectors) if body.use_activation else reply.vectors

        def entry(row: Floats) -> Json:
            return {"label": pooler.labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}

        return reply.listing(lambda: map(entry, rows))

    return VectorReply(input_job(frontend, body), write)


def rerank(frontend: Frontend, content: Json) -> VectorReply:
    body = validate(RerankBody, content)
    job, scores_of = _pairs(frontend, body, [body.query])

    def write(reply: VectorReply) -> Json:
        ranked = sorted(enumerate(scores_of(reply.vectors)), key=lambda pair: -pair[1])[: body.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranked]
        for result in results if body.return_documents else ():
            result["document"] = {"text": body.documents[result["index"]]}
        return reply.head | {"results": Lazy(lambda: results)}

    return VectorReply(job, write)


def score(frontend: Frontend, content: Json) -> VectorReply:
    if "query" in content:
        return _label_scores(frontend, validate(LabelScoreBody, content))
    body = validate(ScoreBody, content)
    job, scores_of = _pairs(frontend, body, body.queries)

    def write(reply: VectorReply) -> Json:
        scores = scores_of(reply.vectors)
        return reply.listing(lambda: ({"object": "score", "score": one} for one in scores))

    return VectorReply(job, write)


def _vectors(frontend: Frontend, content: Json, shape: Callable[[VectorReply, Rows], object]) -> VectorReply:
    body, pooler = validate(EmbeddingBody, content), pooler_of(frontend)
    if body.dimensions and (body.dimensions > pooler.size or pooler.labels):
        limit = "is only for embeddings" if pooler.labels else f"can be at most this model's {pooler.size}"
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

    def write(reply: VectorReply) -> object:
        vectors = reply.rows
        return shape(reply, lambda: map(written, vectors))

    return VectorReply(input_job(frontend, body), write)


def _pairs(
    frontend: Frontend, body: RerankBody | ScoreBody, queries: list[str]
) -> tuple[Job, Callable[[Floats], list[float]]]:
    """A cross-encoder reads the two texts together. An embedding model gives their cosine."""
    pooler, count = pooler_of(frontend), len(queries)
    if len(pooler.labels) > 1:
        raise ApiError(f"a score needs a head with one label, and this has {len(pooler.labels)}; use /classify")
    if pooler.labels:
        pairs = [(queries[i % count], document) for i, document in enumerate(body.documents)]
        check_size(pairs)
        job = vector_job(frontend, body, with_prefix(frontend, prefix_of(frontend), pairs))
        return job, lambda rows: (_activated(pooler, rows) if body.use_activation else rows)[:, 0].tolist()
    texts = with_prefix(frontend, prefix_of(frontend, "query"), queries)
    texts += with_prefix(frontend, prefix_of(frontend, "document", "passage", "corpus"), body.documents)
    return vector_job(frontend, body, texts), lambda rows: (_unit(rows[:count]) * _unit(rows[count:])).sum(1).tolist()


def _label_scores(frontend: Frontend, body: LabelScoreBody) -> VectorReply:
    """A classifier's numbers; or a generative model's probabilities that each of the labels comes next."""

    def answer(reply: VectorReply, rows: Floats) -> Json:
        return reply.head | {"object": "scoring", "scores": (_softmax(rows) if body.apply_softmax else rows).tolist()}

    check_size((body.query, item) for item in body.items * (len(body.label_token_ids) or 1))
    allowance.keep(8 * sum(len(body.query) + len(item) for item in body.items))  # each item with its query
    if pooler := frontend.card.spec.pooler:
        if body.label_token_ids or not pooler.labels:
            raise ApiError("query and items need a classifier, or a generative model and label_token_ids")
        return VectorReply(
            vector_job(frontend, body, with_prefix(frontend, "", body.joined)), lambda r: answer(r, r.vectors)
        )
    if not body.label_token_ids or body.truncate_prompt_tokens is not None:
        raise ApiError("a generative model needs label_token_ids, and takes no truncate_prompt_tokens")
    jobs: list[Job] = []
    for one in body.joined:
        tokens = frontend.prompt(one, body.add_special_tokens, echo=False).tokens
        prompts = (Prompt([*tokens, label]) for label in body.label_token_ids)
        before = jobs[-1].logprobs if jobs else 0
        jobs.append(frontend.job("score", as_completion(body), prompts, 0, 0, before, scored_from=len(tokens) - 1))
    choices = {key: choice for job in jobs for key, choice in job.choices.items()}
    for index, choice in enumerate(choices.values()):
        choice.index = index

    def write(reply: VectorReply) -> Json:
        logprobs = [score.logprob for choice in choices.values() for score in choice.prompt.scores or ()]
        if len(logprobs) < len(choices):
            raise ApiError("the call was aborted", 503)
        rows = np.reshape(logprobs, (len(jobs), -1))
        return answer(reply, rows if body.apply_softmax else np.exp(rows))

    return VectorReply(replace(jobs[0], choices=choices), write)


def _activated(pooler: PoolerSpec, rows: Floats) -> Floats:
    if len(pooler.labels) > 1 and not pooler.independent:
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
