"""Runs one long-context method's engine, and times it on one request at a time."""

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

SavedKVPages: TypeAlias = dict[bytes, memoryview]  # prompt KV pages, by their page key under an empty model hash


class EvalSampleResult(NamedTuple):
    """The score and timings of one sample under one method."""

    score: float
    is_cold: bool  # almost none of its prompt was cached, other than Blend's documents
    ttft_seconds: float
    inter_token_seconds: list[float]
    attended_fraction: float  # the largest share of the keys that any of its decode steps attended to


class EvalMethodRunner:
    """An engine with one method's settings, which answers samples and can save and restore their prompts' KV."""

    def __init__(self, settings: ModelSettings) -> None:
        self.engine = Engine(settings)
        self._frontend = Frontend(settings, self.engine.model_config)
        self._first_token_offsets = itertools.count()

    def build_request(self, sample: EvalSample, **fields: Any) -> Request:
        """Returns a greedy request for the sample, in the chat template if the model has one.

        `fields` are extra API fields.
        """
        fields |= {"max_tokens": sample.max_tokens, "temperature": 0, "repetition_penalty": 1}
        try:
            if self._frontend.has_chat_template:
                messages = [{"role": "user", "content": sample.prompt}]
                if sample.reply_prefix:
                    messages.append({"role": "assistant", "content": sample.reply_prefix})
                    fields |= {"continue_final_message": True, "add_generation_prompt": False}
                processor = self._frontend.prepare_chat(fields | {"messages": messages})
            else:
                prompt = f"{sample.prompt}\nAnswer: {sample.reply_prefix}".rstrip()
                processor = self._frontend.prepare_completion(fields | {"prompt": prompt})
        except ApiError as error:
            raise StartupError(str(error)) from None
        return next(iter(processor.choices.values())).request

    def answer(self, sample: EvalSample, request: Request) -> EvalSampleResult:
        """Runs the sample's request, and scores and times the reply."""
        outputs, times = self.run(request)
        tokens = [output.token for output in outputs if output.token is not None and output.finish_reason != "stop"]
        reply = self._frontend.vocabulary.decode(tokens)
        assert outputs[0].prefill
        is_cold = bool(request.documents) or outputs[0].prefill.cached_tokens < len(request.prompt) // 20
        gaps = [after - before for before, after in itertools.pairwise(times)]
        return EvalSampleResult(
            sample.score(reply), is_cold, times[0], gaps, self._attended_fraction(request, len(times))
        )

    def answer_blended(self, sample: EvalSample, recompute: float) -> EvalSampleResult:
        """Answers the sample with Blend, recomputing the share `recompute` of its documents' tokens.

        An earlier request caches the documents. It starts with a different token, so the two share no prefix.
        """
        request = self.build_request(sample, blend_documents=list(sample.documents), blend_recompute=recompute)
        first_token = (request.prompt[0] + 1 + next(self._first_token_offsets)) % self.engine.model_config.vocab_size
        earlier = [first_token, *request.prompt[1:]]
        self.run(replace(request, prompt=earlier, recompute_ratio=0, sampling=SamplingParams(max_tokens=0)))
        return self.answer(sample, request)

    def logprobs(self, tokens: list[int]) -> tuple[list[float], float]:
        """Returns the logprob of each token after the first, and the seconds that scoring them took."""
        (output,), (seconds,) = self.run(Request("", tokens, SamplingParams(max_tokens=0, prompt_logprobs=0)))
        assert output.prefill
        return [score.logprob for score in output.prefill.prompt_logprobs], seconds

    def run(self, request: Request) -> tuple[list[TokenOutput], list[float]]:
        """Runs one request to its end. Returns its outputs, and the seconds from the start until each."""
        outputs = list[TokenOutput]()
        times = list[float]()
        start_time = time.perf_counter()
        self.engine.add_request(request)
        while self.engine.has_work:
            outputs += self.engine.step()
            times += [time.perf_counter() - start_time] * (len(outputs) - len(times))
        if outputs[-1].error:
            raise StartupError(outputs[-1].error)
        return outputs, times

    # A prompt's KV is the same under every sparse policy, so it is computed once and carried to the others.

    def save_kv(self, request: Request, saved_kv: SavedKVPages) -> None:
        """Copies the cached KV pages of the request's prompt into `saved_kv`."""
        cache = self.engine.cache
        pool = self.engine.runner.kv_memory.pools[0]
        pages = cache.pin_prefix(self._page_keys(request, self.engine.runner.model_hash))
        new = {
            key: page for key, page in zip(self._page_keys(request, b""), pages, strict=False) if key not in saved_kv
        }
        self.engine.runner.kv_memory.synchronize()
        saved_kv |= {key: data for key, data in zip(new, pool.read_pages(list(new.values())), strict=True) if data}
        cache.unpin(pages)

    def restore_kv(self, request: Request, saved_kv: SavedKVPages) -> None:
        """Writes the saved KV pages of the request's prompt into this engine's prefix cache, as far as they fit."""
        cache = self.engine.cache
        keys = self._page_keys(request, self.engine.runner.model_hash)
        data = [saved_kv[key] for key in itertools.takewhile(saved_kv.__contains__, self._page_keys(request, b""))]
        pinned = cache.pin_prefix(keys)
        while new_pages := cache.allocate_for_transfer(max(0, len(data) - len(pinned))):
            self.engine.runner.kv_memory.pools[0].write_pages(
                new_pages, data[len(pinned) : len(pinned) + len(new_pages)]
            )
            cache.pin_pages(new_pages)
            cache.unpin(new_pages, zip(keys[len(pinned) :], new_pages, strict=False))
            pinned += new_pages
        cache.unpin(pinned)

    def _page_keys(self, request: Request, model_hash: bytes) -> list[bytes]:
        return page_keys(model_hash, request, self.engine.backend.page_size)

    def _attended_fraction(self, request: Request, num_outputs: int) -> float:
        """Returns the largest share of the keys that any of the request's decode steps attended to."""
        sparsity = self.engine.model_config.long_context.sparse_attention
        if not sparsity:
            return 1.0
        page_size = self.engine.backend.page_size
        prompt_len = len(request.prompt)
        page_counts = sparsity.selected_page_counts((prompt_len + num_outputs) // page_size + 1, page_size)
        fractions = []
        for position in range(prompt_len, prompt_len + max(1, num_outputs - 1)):
            full_pages = page_counts[position // page_size + 1] - 1
            fractions.append((full_pages * page_size + position % page_size + 1) / (position + 1))
        return max(fractions)
