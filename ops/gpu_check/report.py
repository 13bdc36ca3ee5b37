"""Prints a run's results as they come, and keeps its JSON file up to date."""

import json
import subprocess
import textwrap
from collections import Counter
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
        self._timings: list[StepTimingResult] = []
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
            self._timings.append(event)
            verdict = "met" if event.ms <= event.aim_ms else f"missed by {event.ms / event.aim_ms - 1:.0%}"
            times = f"{event.ms:.4g} ms; floor {event.floor_ms:.4g}; aim {event.aim_ms:.4g}, {verdict}"
            print(f"{'timed':<16}{event.name}: {times}", flush=True)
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
            met = sum(timing.ms <= timing.aim_ms for timing in self._timings)
            lines.append(f"{met} of {len(self._timings)} aims were met")
        return "\n".join(lines)

    def _write(self) -> None:
        if self._path:
            steps = {
                timing.name: {"ms": timing.ms, "floor_ms": timing.floor_ms, "aim_ms": timing.aim_ms}
                for timing in self._timings
            }
            content = {"commit": self._commit, "gpu": self._gpu, "passed": self.passed, "steps": steps}
            self._path.write_text(json.dumps(content, indent=1) + "\n")


def _commit() -> str:
    """Returns the checkout's commit, or "unknown" where there is no git or no repository."""
    command = ["git", "rev-parse", "HEAD"]
    try:
        done = subprocess.run(command, cwd=Path(__file__).resolve().parent, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return done.stdout.strip()
