"""Runs a benchmark's stages, and reports."""

import json
import os
from collections.abc import Callable, Iterator

from shoal.configs.errors import StartupError
from shoal.ops.calls import call, printable
from shoal.ops.measure import report
from shoal.ops.measure.datasets import read_prompts
from shoal.ops.measure.plan import Plan
from shoal.ops.measure.stage import Stage, Target, caveats, next_rate, summarize
from shoal.ops.measure.watch import Watch
from shoal.ops.results import make_folder, need
from shoal.ops.served import Served, find_served, open_tokenizer


def bench(plan: Plan, say: Callable[[str], None]) -> None:
    need("bench", "guidellm", "matplotlib", "scipy")
    prompts = read_prompts(plan.data, plan.column) if plan.data else None
    if prompts and plan.show_prompts:
        print("\n".join(map(json.dumps, prompts)))
        return
    make_folder(plan.output)
    served = find_served(plan.url, plan.model, plan.api_key)
    _try_one(plan, served, prompts)
    watch, target = Watch(served, plan.admin_key or plan.api_key), Target(plan.slo_ttft, plan.slo_tpot, plan.slo_share)
    if watch.refusal:
        say(f"no cost model for the simulator will be fitted: {watch.refusal}")
    os.environ.setdefault("GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL", "ERROR")  # its processes read this too
    from shoal.ops.measure.load import Sender

    sender, stages = Sender(plan, served, prompts), list[Stage]()
    try:
        with watch.watching():
            for profile, level in _loads(plan, stages):
                say(f"stage {len(stages) + 1}: {report.describe_load(profile, level)}")
                samples = sender.send(profile, level)
                if all(one.cut_off for one in samples):
                    raise StartupError(f"no call finished in {plan.seconds:g} s; raise --seconds")
                replicas = watch.replicas(min(one.began for one in samples), max(one.ended for one in samples))
                stages.append(stage := summarize(profile, level, samples, replicas, target))
                say(f"{stage.calls} calls, {stage.within_target:.0%} within the target")
                if stage.failed:
                    say(printable(f"{stage.failed} failed, such as: {next(one.error for one in samples if one.error)}"))
                sent = stage.calls if profile == "concurrent" else sender.calls_at(level)
                for caveat in caveats(stage, plan.seconds, sent, len(prompts or ())):
                    say(caveat)
    finally:  # what was measured before an interrupt is kept
        if stages:
            print(report.table(stages), report.conclusion(stages, target, plan.plan_rate), sep="\n\n")
        if stages and plan.output:
            report.write_report(plan.output, served.name, stages, target, plan, watch.replica_model())


def _loads(plan: Plan, done: list[Stage]) -> Iterator[tuple[str, float]]:
    if plan.profile != "sweep":
        yield from ((plan.profile, level) for level in plan.rate or plan.streams or ())
        return
    yield "concurrent", 1
    while len(done) < plan.steps and (rate := next_rate(done)):
        yield "constant", rate


def _try_one(plan: Plan, served: Served, prompts: list[str] | None) -> None:
    """So that a mistake gives the server's own message, at once. It also wakes a fleet that has scaled to zero."""
    if not prompts:
        open_tokenizer(plan.tokenizer or served.tokenizer)
    if (length := plan.output_tokens + (0 if prompts else plan.prefix_tokens + plan.prompt_tokens)) > served.context:
        raise StartupError(f"a call would have {length} tokens, and the model's context has {served.context}")
    text = max(prompts, key=len) if prompts else "Hello"
    asked = {"messages": [{"role": "user", "content": text}]} if plan.route == "chat" else {"prompt": text}
    path = "/v1/chat/completions" if plan.route == "chat" else "/v1/completions"
    with call(served.url + path, plan.api_key, {"model": served.name, "max_tokens": 1, **asked}):
        pass
