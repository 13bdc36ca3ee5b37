"""One method's engine, timed on one request at a time."""

import itertools
import time
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.engine import Engine
from shoal.engine.keys import page_keys
from shoal.engine.request import Output, Request, SamplingParams
from shoal.ops.eval.samples import Sample

Pages: TypeAlias = dict[bytes, memoryview]  # of prompts, by their keys under no model


class Outcome(NamedTuple):
    score: float
    cold: bool  # it found next to nothing cached, but for documents
    first_seconds: float
    gaps: list[float]  # seconds between its tokens
    keys: float  # the largest share of its keys that one of its rows attended to


class Trial:
    def __init__(self, settings: ModelSettings) -> None:
        self.engine = Engine(settings)
        self._frontend, self._openings = Frontend(settings, self.engine.card), itertools.count()

    def request(self, sample: Sample, **fields: Any) -> Request:
        fields |= {"max_tokens": sample.max_tokens, "temperature": 0, "repetition_penalty": 1}
        try:
            if self._frontend.chats:
                messages = [{"role": "user", "content": sample.prompt}]
                if sample.opening:
                    messages.append({"role": "assistant", "content": sample.opening})
                    fields |= {"continue_final_message": True, "add_generation_prompt": False}
                job = self._frontend.chat(fields | {"messages": messages})
            else:
                job = self._frontend.completion(
                    fields | {"prompt": f"{sample.prompt}\nAnswer: {sample.opening}".rstrip()}
                )
        except ApiError as error:
            raise StartupError(str(error)) from None
        return next(iter(job.choices.values())).request

    def answer(self, sample: Sample, request: Request) -> Outcome:
        outputs, times = self.run(request)
        reply = self._frontend.words.decode(
            [own.token for own in outputs if own.token is not None and own.finish != "stop"]
        )
        assert outputs[0].start
        cold = bool(request.documents) or outputs[0].start.cached_tokens < len(request.prompt) // 20
        gaps = [after - before for before, after in itertools.pairwise(times)]
        return Outcome(sample.score(reply), cold, times[0], gaps, self._share(request, len(times)))

    def answer_blended(self, sample: Sample, recompute: float) -> Outcome:
        """Its documents are cached by an earlier request, which shares nothing else with it."""
        request = self.request(sample, blend_documents=list(sample.documents), blend_recompute=recompute)
        earlier = [(request.prompt[0] + 1 + next(self._openings)) % self.engine.card.vocab_size, *request.prompt[1:]]
        self.run(replace(request, prompt=earlier, recompute=0, sampling=SamplingParams(max_tokens=0)))
        return self.answer(sample, request)

    def logprobs(self, tokens: list[int]) -> tuple[list[float], float]:
        """Of each after the first; and the seconds that they took."""
        (output,), (seconds,) = self.run(Request("", tokens, SamplingParams(max_tokens=0, prompt_logprobs=0)))
        assert output.start
        return [score.logprob for score in output.start.prompt_scores], seconds

    def run(self, request: Request) -> tuple[list[Output], list[float]]:
        """With the seconds until each."""
        outputs, times, began = list[Output](), list[float](), time.perf_counter()
        self.engine.add(request)
        while self.engine.busy:
            outputs += self.engine.step()
            times += [time.perf_counter() - began] * (len(outputs) - len(times))
        if outputs[-1].error:
            raise StartupError(outputs[-1].error)
        return outputs, times

    # A prompt's KV is the same under every sparse policy, so it is computed once and carried to the others.

    def keep(self, request: Request, kept: Pages) -> None:
        cache, pool = self.engine.cache, self.engine.runner.kv.pools[0]
        pages = cache.pin(self._keys_of(request, self.engine.runner.model_hash))
        new = {name: page for name, page in zip(self._keys_of(request, b""), pages, strict=False) if name not in kept}
        self.engine.runner.kv.wait()
        kept |= {name: data for name, data in zip(new, pool.read_whole(list(new.values())), strict=True) if data}
        cache.give_back(pages)

    def restore(self, request: Request, kept: Pages) -> None:
        cache, keys = self.engine.cache, self._keys_of(request, self.engine.runner.model_hash)
        data = [kept[name] for name in itertools.takewhile(kept.__contains__, self._keys_of(request, b""))]
        held = cache.pin(keys)
        while blank := cache.borrow(max(0, len(data) - len(held))):
            self.engine.runner.kv.pools[0].write_whole(blank, data[len(held) : len(held) + len(blank)])
            cache.pin_pages(blank)
            cache.give_back(blank, zip(keys[len(held) :], blank, strict=False))
            held += blank
        cache.give_back(held)

    def _keys_of(self, request: Request, model_hash: bytes) -> list[bytes]:
        return page_keys(model_hash, request, self.engine.ops.page_size)

    def _share(self, request: Request, outputs: int) -> float:
        if not (sparsity := self.engine.card.methods.sparsity):
            return 1.0
        size, first = self.engine.ops.page_size, len(request.prompt)
        lengths = sparsity.lengths((first + outputs) // size + 1, size)
        positions = range(first, first + max(1, outputs - 1))
        return max(((lengths[p // size + 1] - 1) * size + p % size + 1) / (p + 1) for p in positions)
