"""Runs the stages of `shoal bench` and reports their results."""

import json
import os
from collections.abc import Callable, Iterator

from shoal.configs.errors import StartupError
from shoal.ops.capacity import report
from shoal.ops.capacity.datasets import read_prompts
from shoal.ops.capacity.fleet_monitor import BenchFleetMonitor
from shoal.ops.capacity.options import BenchOptions
from shoal.ops.capacity.stage import (
    BenchStageResult,
    LatencySLO,
    RequestSample,
    next_sweep_rate,
    stage_caveats,
    summarize_stage,
)
from shoal.ops.http_client import http_request, strip_control_characters
from shoal.ops.results import make_output_folder, require_extra
from shoal.ops.served_model import ServedModelInfo, find_served_model, load_hf_tokenizer


def run_benchmark(options: BenchOptions, print_message: Callable[[str], None]) -> None:
    """Sends each stage's load to the fleet, then prints the results and writes them to --output."""
    require_extra("bench", "guidellm", "matplotlib", "scipy")
    prompts = read_prompts(options.data, options.column) if options.data else None
    if prompts and options.show_prompts:
        print("\n".join(map(json.dumps, prompts)))
        return
    make_output_folder(options.output)
    served = find_served_model(options.url, options.model, options.api_key)
    _send_trial_request(options, served, prompts)
    monitor = BenchFleetMonitor(served, options.admin_key or options.api_key)
    slo = LatencySLO(options.slo_ttft, options.slo_tpot, options.slo_share)
    if monitor.status_error:
        print_message(f"no cost model for the simulator will be fitted: {monitor.status_error}")
    os.environ.setdefault("GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL", "ERROR")  # its processes read this too
    from shoal.ops.capacity.load_generator import LoadGenerator

    load_generator = LoadGenerator(options, served, prompts)
    stages = list[BenchStageResult]()
    try:
        with monitor.polling():
            for profile, level in _stage_loads(options, stages):
                print_message(f"stage {len(stages) + 1}: {report.describe_load(profile, level)}")
                samples = load_generator.run_stage(profile, level)
                if all(sample.cut_off for sample in samples):
                    raise StartupError(f"no request finished in {options.seconds:g} s; raise --seconds")
                start_time = min(sample.start_time for sample in samples)
                end_time = max(sample.end_time for sample in samples)
                num_replicas = monitor.mean_ready_replicas(start_time, end_time)
                stage = summarize_stage(profile, level, samples, num_replicas, slo)
                stages.append(stage)
                _print_stage_outcome(stage, samples, print_message)
                num_sent = stage.calls if profile == "concurrent" else load_generator.num_requests_at(level)
                for caveat in stage_caveats(stage, options.seconds, num_sent, len(prompts or ())):
                    print_message(caveat)
    finally:  # what was measured before an interrupt is kept
        if stages:
            print(report.format_stage_table(stages), end="\n\n")
            print(report.format_conclusion(stages, slo, options.plan_rate))
        if stages and options.output:
            report.write_report(options.output, served.name, stages, slo, options, monitor.fit_replica_model())


def _print_stage_outcome(
    stage: BenchStageResult, samples: list[RequestSample], print_message: Callable[[str], None]
) -> None:
    print_message(f"{stage.calls} requests, {stage.within_target:.0%} within the target")
    if stage.failed:
        first_error = next(sample.error for sample in samples if sample.error)
        print_message(strip_control_characters(f"{stage.failed} failed, such as: {first_error}"))


def _stage_loads(options: BenchOptions, finished_stages: list[BenchStageResult]) -> Iterator[tuple[str, float]]:
    """Yields each stage's profile and level (a rate, or a number of streams).

    A sweep chooses each rate from `finished_stages`, which the caller appends to between stages.
    """
    if options.profile != "sweep":
        yield from ((options.profile, level) for level in options.rate or options.streams or ())
        return
    yield "concurrent", 1
    while len(finished_stages) < options.steps:
        rate = next_sweep_rate(finished_stages)
        if not rate:
            return
        yield "constant", rate


def _send_trial_request(options: BenchOptions, served: ServedModelInfo, prompts: list[str] | None) -> None:
    """Sends one request, so that a mistake fails at once with the server's message.

    This also wakes a fleet that has scaled to zero.
    """
    if not prompts:
        load_hf_tokenizer(options.tokenizer or served.tokenizer)
    length = options.output_tokens
    if not prompts:
        length += options.prefix_tokens + options.prompt_tokens
    if length > served.max_model_len:
        raise StartupError(f"a request would have {length} tokens, and the model's context has {served.max_model_len}")
    text = max(prompts, key=len) if prompts else "Hello"
    body: dict[str, object] = {"model": served.name, "max_tokens": 1}
    if options.route == "chat":
        path = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": text}]
    else:
        path = "/v1/completions"
        body["prompt"] = text
    with http_request(served.url + path, options.api_key, body):
        pass
