"""One stage of load, which guidellm sends and times."""

import asyncio
import itertools
import math
import secrets
import sys
from dataclasses import dataclass
from typing import Any

from guidellm import settings
from guidellm.benchmark import benchmark_generative_text
from guidellm.schemas.benchmark import BenchmarkScenario

from shoal.ops.capacity.options import BenchOptions
from shoal.ops.capacity.stage import RequestSample
from shoal.ops.served_model import ServedModelInfo

MIN_REQUESTS_PER_STAGE = 5  # in a stage at a rate
OVERTIME_FACTOR = 3  # times its length, after which a stage at a rate gives up its open calls
_CALLS_A_WORKER = 1000  # in one stage, for each of guidellm's processes; they take seconds to start
_CALLS_A_STREAM = 20  # a second, at most, that a file is repeated for


@dataclass(frozen=True)
class LoadGenerator:
    plan: BenchOptions
    served: ServedModelInfo
    prompts: list[str] | None

    def run_stage(self, kind: str, level: float) -> list[RequestSample]:
        """At a rate, a fixed number of calls all run to their end, so that a backlog shows in their times."""
        plan, closed = self.plan, kind == "concurrent"
        count = self.num_requests_at(level * _CALLS_A_STREAM if closed else level)
        limits = [
            {"kind": "max_duration", "seconds": plan.seconds if closed else OVERTIME_FACTOR * (count / level + 10)}
        ]
        limits += [] if closed else [{"kind": "max_requests", "count": count}]
        settings.max_worker_processes = min(10, math.ceil((16 * level if closed else count) / _CALLS_A_WORKER))
        # Prompts are made beforehand, or only as they are needed, since the server may share this machine.
        loading = {"prefetch_factor": 2 * int(level)} if closed else {"samples": count}
        spec = {
            "backend": self._backend(),
            "profile": {"kind": kind, **({"streams": [int(level)]} if closed else {"rate": [level]})},
            "constraints": limits,
            "tokenizer": {"kind": "huggingface_auto", "model": plan.tokenizer or self.served.tokenizer},
            "data": [self._data(count)],
            "data_loader": {"kind": "pytorch"} | loading,
            "seed": {"kind": "static", "value": plan.seed},
            "outputs": [],
        }
        scenario = BenchmarkScenario.model_validate({"spec": spec})
        report, _ = asyncio.run(benchmark_generative_text(scenario, progress=sys.stdout.isatty()))
        calls = report.benchmarks[0].requests
        samples = [*map(_sample, calls.successful), *(_failed(call, call.info.error) for call in calls.errored)]
        if closed:
            return samples + [
                _sample(call)._replace(cut_off=True) for call in calls.incomplete if call.request_start_time
            ]
        return samples + [_failed(call, "it did not finish in time") for call in calls.incomplete]

    def num_requests_at(self, rate: float) -> int:
        return max(MIN_REQUESTS_PER_STAGE, math.ceil(rate * self.plan.seconds))

    def _backend(self) -> dict[str, Any]:
        return {
            "kind": "openai_http",
            "target": self.served.url,
            "model": self.served.name,
            "api_key": self.plan.api_key,
            "verify": True,
            "validate_backend": False,  # /health is about every model
            "request_format": "/v1/chat/completions" if self.plan.route == "chat" else "/v1/completions",
            "extras": {"body": {"cache_salt": secrets.token_hex(8)}},  # no stage profits from another's cache
        }

    def _data(self, count: int) -> dict[str, Any]:
        plan = self.plan
        if self.prompts:
            prompts = list(itertools.islice(itertools.cycle(self.prompts), count))
            columns = {"prompt": prompts, "output_tokens_count": [plan.output_tokens] * count}
            return {"kind": "in_memory_dict", "data": columns}
        shared = {"prefix_tokens": plan.prefix_tokens, "prefix_count": plan.prefixes} if plan.prefix_tokens else {}
        return {
            "kind": "synthetic_text",
            "prompt_tokens": plan.prompt_tokens,
            "output_tokens": plan.output_tokens,
        } | shared


def _sample(call: Any) -> RequestSample:
    """A reply with no visible text has no times of its tokens."""
    began, ended = call.request_start_time, call.request_end_time
    first = ended - began if call.time_to_first_token_ms is None else call.time_to_first_token_ms / 1000
    between = (ended - began - first) / max(1, (call.output_tokens or 0) - 1)
    return RequestSample(
        began, ended, first, between, call.prompt_tokens or 0, call.cached_tokens or 0, call.output_tokens or 0
    )


def _failed(call: Any, error: object) -> RequestSample:
    return RequestSample(call.request_start_time or call.request_end_time, call.request_end_time, error=str(error))
