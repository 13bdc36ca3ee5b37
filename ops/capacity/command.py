"""Runs a benchmark's stages, and reports."""

import json
import os
from collections.abc import Callable, Iterator

from shoal.configs.errors import StartupError
from shoal.ops.capacity import report
from shoal.ops.capacity.datasets import read_prompts
from shoal.ops.capacity.fleet_monitor import BenchFleetMonitor
from shoal.ops.capacity.options import BenchOptions
from shoal.ops.capacity.stage import BenchStageResult, LatencySLO, next_sweep_rate, stage_caveats, summarize_stage
from shoal.ops.http_client import http_request, strip_control_characters
from shoal.ops.results import make_output_folder, require_extra
from shoal.ops.served_model import ServedModelInfo, find_served_model, load_hf_tokenizer


def run_benchmark(plan: BenchOptions, say: Callable[[str], None]) -> None:
    require_extra("bench", "guidellm", "matplotlib", "scipy")
    prompts = read_prompts(plan.data, plan.column) if plan.data else None
    if prompts and plan.show_prompts:
        print("\n".join(map(json.dumps, prompts)))
        return
    make_output_folder(plan.output)
    served = find_served_model(plan.url, plan.model, plan.api_key)
    _try_one(plan, served, prompts)
    watch, target = (
        BenchFleetMonitor(served, plan.admin_key or plan.api_key),
        LatencySLO(plan.slo_ttft, plan.slo_tpot, plan.slo_share),
    )
    if watch.status_error:
        say(f"no cost model for the simulator will be fitted: {watch.status_error}")
    os.environ.setdefault("GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL", "ERROR")  # its processes read this too
    from shoal.ops.capacity.load_generator import LoadGenerator

    sender, stages = LoadGenerator(plan, served, prompts), list[BenchStageResult]()
    try:
        with watch.polling():
            for profile, level in _loads(plan, stages):
                say(f"stage {len(stages) + 1}: {report.describe_load(profile, level)}")
                samples = sender.run_stage(profile, level)
                if all(one.cut_off for one in samples):
                    raise StartupError(f"no call finished in {plan.seconds:g} s; raise --seconds")
                replicas = watch.mean_ready_replicas(
                    min(one.start_time for one in samples), max(one.end_time for one in samples)
                )
                stages.append(stage := summarize_stage(profile, level, samples, replicas, target))
                say(f"{stage.calls} calls, {stage.within_target:.0%} within the target")
                if stage.failed:
                    say(
                        strip_control_characters(
                            f"{stage.failed} failed, such as: {next(one.error for one in samples if one.error)}"
                        )
                    )
                sent = stage.calls if profile == "concurrent" else sender.num_requests_at(level)
                for caveat in stage_caveats(stage, plan.seconds, sent, len(prompts or ())):
                    say(caveat)
    finally:  # what was measured before an interrupt is kept
        if stages:
            print(
                report.format_stage_table(stages), report.format_conclusion(stages, target, plan.plan_rate), sep="\n\n"
            )
        if stages and plan.output:
            report.write_report(plan.output, served.name, stages, target, plan, watch.fit_replica_model())


def _loads(plan: BenchOptions, done: list[BenchStageResult]) -> Iterator[tuple[str, float]]:
    if plan.profile != "sweep":
        yield from ((plan.profile, level) for level in plan.rate or plan.streams or ())
        return
    yield "concurrent", 1
    while len(done) < plan.steps and (rate := next_sweep_rate(done)):
        yield "constant", rate


def _try_one(plan: BenchOptions, served: ServedModelInfo, prompts: list[str] | None) -> None:
    """So that a mistake gives the server's own message, at once. It also wakes a fleet that has scaled to zero."""
    if not prompts:
        load_hf_tokenizer(plan.tokenizer or served.tokenizer)
    if (
        length := plan.output_tokens + (0 if prompts else plan.prefix_tokens + plan.prompt_tokens)
    ) > served.max_model_len:
        raise StartupError(f"a call would have {length} tokens, and the model's context has {served.max_model_len}")
    text = max(prompts, key=len) if prompts else "Hello"
    asked = {"messages": [{"role": "user", "content": text}]} if plan.route == "chat" else {"prompt": text}
    path = "/v1/chat/completions" if plan.route == "chat" else "/v1/completions"
    with http_request(served.url + path, plan.api_key, {"model": served.name, "max_tokens": 1, **asked}):
        pass
