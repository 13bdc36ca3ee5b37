"""Prints a run's results as they come, and keeps its JSON file up to date."""

import json
import subprocess
import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path

from shoal.ops.gpu_check.check import GpuCheckResult, StepTimingResult


class GpuCheckReport:
    """Collects the results of a run of `count` checks.

    The JSON file is rewritten after each event, so it stays valid if the run is cut short.
    """

    def __init__(self, gpu: str, count: int, path: Path | None) -> None:
        self._gpu = gpu
        self._count = count
        self._path = path
        self._commit = _commit()
        self._results: list[GpuCheckResult] = []
        self._timings: dict[str, StepTimingResult] = {}
        self._write()

    @property
    def passed(self) -> bool:
        """Returns whether every check has ended, none has failed, and not all were skipped. Aims do not count."""
        statuses = {result.status for result in self._results}
        return len(self._results) == self._count and "passed" in statuses and "failed" not in statuses

    def add(self, event: GpuCheckResult | StepTimingResult | str) -> None:
        """Prints and records a result, a timing or a remark."""
        if isinstance(event, GpuCheckResult):
            self._results.append(event)
            first, _, rest = event.detail.partition("\n")
            print(f"{event.status:<8}{event.seconds:4.0f} s  {event.name}: {first}", flush=True)
            if rest:
                print(textwrap.indent(rest, " " * 16), flush=True)
        elif isinstance(event, StepTimingResult):
            self._add_timing(event)
        else:
            print(f"{'timed':<16}{event}", flush=True)
        self._write()

    def summary(self) -> str:
        """Returns the counts, and the names of the checks that did not pass."""
        counts = Counter(result.status for result in self._results)
        lines = [f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped on {self._gpu}"]
        for status in ("skipped", "failed"):
            if counts[status]:
                lines.append(
                    f"{status}: {'; '.join(result.name for result in self._results if result.status == status)}"
                )
        if self._timings:
            met = sum(timing.ms <= timing.aim_ms for timing in self._timings.values())
            lines.append(f"{met} of {len(self._timings)} aims were met")
        return "\n".join(lines)

    def _add_timing(self, timing: StepTimingResult) -> None:
        """Prints a timing, and each speed-up that it completes. A step and its baseline may come in either order."""
        self._timings[timing.name] = timing
        aim = "" if timing.speedup else f"; aim {timing.aim_ms:.4g}, {_verdict(timing)}"
        print(f"{'timed':<16}{timing.name}: {timing.ms:.4g} ms; floor {timing.floor_ms:.4g}{aim}", flush=True)
        for step in list(self._timings.values()):
            speedup = step.speedup
            if not speedup or speedup.baseline not in self._timings or timing.name not in (step.name, speedup.baseline):
                continue
            baseline_ms = self._timings[speedup.baseline].ms
            compared = replace(step, aim_ms=baseline_ms / speedup.factor)
            self._timings[step.name] = compared
            times = f"{step.ms:.4g} ms against bfloat16's {baseline_ms:.4g}, {baseline_ms / step.ms:.2f} times as fast"
            print(f"{'compared':<16}{step.name}: {times}; aim {speedup.factor:g}, {_verdict(compared)}", flush=True)

    def _write(self) -> None:
        if self._path:
            steps = {
                timing.name: {"ms": timing.ms, "floor_ms": timing.floor_ms, "aim_ms": timing.aim_ms}
                for timing in self._timings.values()
            }
            content = {"commit": self._commit, "gpu": self._gpu, "passed": self.passed, "steps": steps}
            self._path.write_text(json.dumps(content, indent=1) + "\n")


def _verdict(timing: StepTimingResult) -> str:
    return "met" if timing.ms <= timing.aim_ms else f"missed by {timing.ms / timing.aim_ms - 1:.0%}"


def _commit() -> str:
    """Returns the checkout's commit, or "unknown" where there is no git or no repository."""
    command = ["git", "rev-parse", "HEAD"]
    try:
        done = subprocess.run(command, cwd=Path(__file__).resolve().parent, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return done.stdout.strip()
