"""Sends and times one stage of load with guidellm."""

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

MIN_REQUESTS_PER_STAGE = 5  # applies to constant and Poisson stages
OVERTIME_FACTOR = 3  # such a stage gives up on its open requests after this many times its length, plus 30 s
_REQUESTS_PER_WORKER = 1000  # a stage's requests for each of guidellm's processes, which take seconds to start
_MAX_RATE_PER_STREAM = 20  # requests a second; a file's prompts are repeated enough for streams this fast


@dataclass(frozen=True)
class LoadGenerator:
    """Sends a benchmark's stages to a served model, with the user's prompts or, if there are none, synthetic ones."""

    options: BenchOptions
    served: ServedModelInfo
    prompts: list[str] | None

    def run_stage(self, profile: str, level: float) -> list[RequestSample]:
        """Runs one stage, and returns a sample for each request.

        `level` is the number of streams for the "concurrent" profile, and otherwise requests a second. A stage at a
        rate sends a fixed number of requests and lets them all finish, so that a backlog shows in their latencies.
        """
        options = self.options
        is_concurrent = profile == "concurrent"
        count = self.num_requests_at(level * _MAX_RATE_PER_STREAM if is_concurrent else level)
        # Prompts are made beforehand, or only as they are needed, since the server may share this machine.
        limits: list[dict[str, Any]]
        if is_concurrent:
            limits = [{"kind": "max_duration", "seconds": options.seconds}]
            load: dict[str, Any] = {"streams": [int(level)]}
            loading = {"prefetch_factor": 2 * int(level)}
            num_workers = math.ceil(16 * level / _REQUESTS_PER_WORKER)
        else:
            timeout = OVERTIME_FACTOR * (count / level + 10)
            limits = [{"kind": "max_duration", "seconds": timeout}, {"kind": "max_requests", "count": count}]
            load = {"rate": [level]}
            loading = {"samples": count}
            num_workers = math.ceil(count / _REQUESTS_PER_WORKER)
        settings.max_worker_processes = min(10, num_workers)
        spec = {
            "backend": self._backend_spec(),
            "profile": {"kind": profile, **load},
            "constraints": limits,
            "tokenizer": {"kind": "huggingface_auto", "model": options.tokenizer or self.served.tokenizer},
            "data": [self._data_spec(count)],
            "data_loader": {"kind": "pytorch"} | loading,
            "seed": {"kind": "static", "value": options.seed},
            "outputs": [],
        }
        scenario = BenchmarkScenario.model_validate({"spec": spec})
        report, _ = asyncio.run(benchmark_generative_text(scenario, progress=sys.stdout.isatty()))
        requests = report.benchmarks[0].requests
        samples = [
            *map(_to_sample, requests.successful),
            *(_to_failed_sample(request, request.info.error) for request in requests.errored),
        ]
        if is_concurrent:
            return samples + [
                _to_sample(request)._replace(cut_off=True)
                for request in requests.incomplete
                if request.request_start_time
            ]
        return samples + [_to_failed_sample(request, "it did not finish in time") for request in requests.incomplete]

    def num_requests_at(self, rate: float) -> int:
        """Returns how many requests a stage sends at `rate` requests a second."""
        return max(MIN_REQUESTS_PER_STAGE, math.ceil(rate * self.options.seconds))

    def _backend_spec(self) -> dict[str, Any]:
        return {
            "kind": "openai_http",
            "target": self.served.url,
            "model": self.served.name,
            "api_key": self.options.api_key,
            "verify": True,
            "validate_backend": False,  # /health is about every model
            "request_format": "/v1/chat/completions" if self.options.route == "chat" else "/v1/completions",
            "extras": {"body": {"cache_salt": secrets.token_hex(8)}},  # no stage profits from another's cache
        }

    def _data_spec(self, count: int) -> dict[str, Any]:
        options = self.options
        if self.prompts:
            prompts = list(itertools.islice(itertools.cycle(self.prompts), count))
            columns = {"prompt": prompts, "output_tokens_count": [options.output_tokens] * count}
            return {"kind": "in_memory_dict", "data": columns}
        prefix_spec = (
            {"prefix_tokens": options.prefix_tokens, "prefix_count": options.prefixes} if options.prefix_tokens else {}
        )
        return {
            "kind": "synthetic_text",
            "prompt_tokens": options.prompt_tokens,
            "output_tokens": options.output_tokens,
        } | prefix_spec


def _to_sample(request: Any) -> RequestSample:
    """Converts guidellm's record of a request.

    A reply with no visible text has no token times, so its whole latency counts as its TTFT.
    """
    start_time = request.request_start_time
    end_time = request.request_end_time
    ttft = end_time - start_time if request.time_to_first_token_ms is None else request.time_to_first_token_ms / 1000
    tpot = (end_time - start_time - ttft) / max(1, (request.output_tokens or 0) - 1)
    return RequestSample(
        start_time,
        end_time,
        ttft,
        tpot,
        request.prompt_tokens or 0,
        request.cached_tokens or 0,
        request.output_tokens or 0,
    )


def _to_failed_sample(request: Any, error: object) -> RequestSample:
    return RequestSample(
        request.request_start_time or request.request_end_time, request.request_end_time, error=str(error)
    )
