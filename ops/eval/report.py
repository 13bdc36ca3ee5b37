"""An evaluation's table, its JSON and its plot."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from shoal.ops.results import make_output_folder, reporting_write_errors, require_extra, write_results


@dataclass(frozen=True)
class EvalResultRow:
    task: str
    length: int
    method: str
    samples: int
    score: float  # from 0 to 1, or a perplexity
    keys: float  # the largest share that a row attended to
    first_seconds: float | None
    tokens_per_second: float | None

    def speedup(self, dense: "EvalResultRow") -> float | None:
        """In what the method changes: the first token if it was timed, or else the others."""
        if self.first_seconds:
            return dense.first_seconds and dense.first_seconds / self.first_seconds
        return self.tokens_per_second and dense.tokens_per_second and self.tokens_per_second / dense.tokens_per_second


def prepare_output_folder(folder: Path | None) -> None:
    if folder:
        require_extra("eval", "matplotlib")
    make_output_folder(folder)


def write_report(rows: list[EvalResultRow], folder: Path | None) -> None:
    print("| Task | Tokens | Method | Samples | Score | Keys | First token, s | Tokens/s |\n" + "|---" * 8 + "|")
    for row in rows:
        timings = (f"{own:.2f}" if own else "" for own in (row.first_seconds, row.tokens_per_second))
        cells = (row.task, row.length, row.method, row.samples, f"{row.score:.3f}", f"{row.keys:.0%}", *timings)
        print(f"| {' | '.join(map(str, cells))} |")
    if not folder:
        return
    write_results(folder / "results.json", {"rows": list(map(asdict, rows))})
    with reporting_write_errors(folder):
        _plot(rows, folder / "quality-and-speed.png")


def _plot(rows: list[EvalResultRow], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = defaultdict[tuple[str, int], dict[str, EvalResultRow]](dict)
    for row in rows:
        panels[row.task, row.length][row.method] = row
    columns, methods = min(3, len(panels)), list(dict.fromkeys(row.method for row in rows))
    figure = Figure(
        figsize=(4.5 * columns + 1, 3.5 * (height := math.ceil(len(panels) / columns))), layout="constrained"
    )
    marks = {}
    for nth, ((task, length), own) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, columns, nth)
        for name, row in own.items():
            if speedup := row.speedup(own["dense"]):
                index = methods.index(name)
                marks[name] = axes.scatter(speedup, row.score, s=70, color=f"C{index}", marker="osD^vPX*<"[index])
        axes.set_title(f"{task}, {length:,} tokens", parse_math=False)
        axes.set_xlabel("times as fast as dense")
        if task.startswith("perplexity"):
            axes.set(ylabel="perplexity", yscale="log")
        else:
            axes.set(ylabel="score", ylim=(-0.05, 1.05))
        axes.grid(alpha=0.3)
    figure.legend(marks.values(), marks, loc="outside right upper")
    figure.savefig(path, dpi=110)
