"""One method's engine, timed on one request at a time."""

import itertools
import time
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings
from shoal.engine.cache.keys import page_keys
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams, TokenOutput
from shoal.ops.eval.samples import EvalSample

SavedKVPages: TypeAlias = dict[bytes, memoryview]  # of prompts, by their keys under no model


class EvalSampleResult(NamedTuple):
    score: float
    is_cold: bool  # it found next to nothing cached, but for documents
    ttft_seconds: float
    inter_token_seconds: list[float]  # seconds between its tokens
    attended_fraction: float  # the largest share of its keys that one of its rows attended to


class EvalMethodRunner:
    def __init__(self, settings: ModelSettings) -> None:
        self.engine = Engine(settings)
        self._frontend, self._openings = Frontend(settings, self.engine.model_config), itertools.count()

    def build_request(self, sample: EvalSample, **fields: Any) -> Request:
        fields |= {"max_tokens": sample.max_tokens, "temperature": 0, "repetition_penalty": 1}
        try:
            if self._frontend.has_chat_template:
                messages = [{"role": "user", "content": sample.prompt}]
                if sample.reply_prefix:
                    messages.append({"role": "assistant", "content": sample.reply_prefix})
                    fields |= {"continue_final_message": True, "add_generation_prompt": False}
                job = self._frontend.prepare_chat(fields | {"messages": messages})
            else:
                job = self._frontend.prepare_completion(
                    fields | {"prompt": f"{sample.prompt}\nAnswer: {sample.reply_prefix}".rstrip()}
                )
        except ApiError as error:
            raise StartupError(str(error)) from None
        return next(iter(job.choices.values())).request

    def answer(self, sample: EvalSample, request: Request) -> EvalSampleResult:
        outputs, times = self.run(request)
        reply = self._frontend.vocabulary.decode(
            [own.token for own in outputs if own.token is not None and own.finish_reason != "stop"]
        )
        assert outputs[0].prefill
        cold = bool(request.documents) or outputs[0].prefill.cached_tokens < len(request.prompt) // 20
        gaps = [after - before for before, after in itertools.pairwise(times)]
        return EvalSampleResult(sample.score(reply), cold, times[0], gaps, self._share(request, len(times)))

    def answer_blended(self, sample: EvalSample, recompute: float) -> EvalSampleResult:
        """Its documents are cached by an earlier request, which shares nothing else with it."""
        request = self.build_request(sample, blend_documents=list(sample.documents), blend_recompute=recompute)
        earlier = [
            (request.prompt[0] + 1 + next(self._openings)) % self.engine.model_config.vocab_size,
            *request.prompt[1:],
        ]
        self.run(replace(request, prompt=earlier, recompute_ratio=0, sampling=SamplingParams(max_tokens=0)))
        return self.answer(sample, request)

    def logprobs(self, tokens: list[int]) -> tuple[list[float], float]:
        """Of each after the first; and the seconds that they took."""
        (output,), (seconds,) = self.run(Request("", tokens, SamplingParams(max_tokens=0, prompt_logprobs=0)))
        assert output.prefill
        return [score.logprob for score in output.prefill.prompt_logprobs], seconds

    def run(self, request: Request) -> tuple[list[TokenOutput], list[float]]:
        """With the seconds until each."""
        outputs, times, began = list[TokenOutput](), list[float](), time.perf_counter()
        self.engine.add_request(request)
        while self.engine.has_work:
            outputs += self.engine.step()
            times += [time.perf_counter() - began] * (len(outputs) - len(times))
        if outputs[-1].error:
            raise StartupError(outputs[-1].error)
        return outputs, times

    # A prompt's KV is the same under every sparse policy, so it is computed once and carried to the others.

    def save_kv(self, request: Request, kept: SavedKVPages) -> None:
        cache, pool = self.engine.cache, self.engine.runner.kv_memory.pools[0]
        pages = cache.pin_prefix(self._keys_of(request, self.engine.runner.model_hash))
        new = {name: page for name, page in zip(self._keys_of(request, b""), pages, strict=False) if name not in kept}
        self.engine.runner.kv_memory.synchronize()
        kept |= {name: data for name, data in zip(new, pool.read_pages(list(new.values())), strict=True) if data}
        cache.unpin(pages)

    def restore_kv(self, request: Request, kept: SavedKVPages) -> None:
        cache, keys = self.engine.cache, self._keys_of(request, self.engine.runner.model_hash)
        data = [kept[name] for name in itertools.takewhile(kept.__contains__, self._keys_of(request, b""))]
        held = cache.pin_prefix(keys)
        while blank := cache.allocate_for_transfer(max(0, len(data) - len(held))):
            self.engine.runner.kv_memory.pools[0].write_pages(blank, data[len(held) : len(held) + len(blank)])
            cache.pin_pages(blank)
            cache.unpin(blank, zip(keys[len(held) :], blank, strict=False))
            held += blank
        cache.unpin(held)

    def _keys_of(self, request: Request, model_hash: bytes) -> list[bytes]:
        return page_keys(model_hash, request, self.engine.backend.page_size)

    def _share(self, request: Request, outputs: int) -> float:
        if not (sparsity := self.engine.model_config.long_context.sparse_attention):
            return 1.0
        size, first = self.engine.backend.page_size, len(request.prompt)
        lengths = sparsity.selected_page_counts((first + outputs) // size + 1, size)
        positions = range(first, first + max(1, outputs - 1))
        return max(((lengths[p // size + 1] - 1) * size + p % size + 1) / (p + 1) for p in positions)
