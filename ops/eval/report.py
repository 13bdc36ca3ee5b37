"""Reports a long-context evaluation as a Markdown table, as JSON and as a plot."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from shoal.ops.results import make_output_folder, reporting_write_errors, require_extra, write_results
from shoal.ops.tables import format_table


@dataclass(frozen=True)
class EvalResultRow:
    """One method's result on one task at one length, as results.json stores it."""

    task: str
    length: int
    method: str
    samples: int
    score: float  # from 0 to 1, or a perplexity
    keys: float  # the largest share of the keys that a decode step attended to
    first_seconds: float | None  # the median time to first token
    tokens_per_second: float | None

    def speedup(self, dense: "EvalResultRow") -> float | None:
        """Returns the speedup over dense attention: in TTFT if this method's was timed, and otherwise in decoding."""
        if self.first_seconds:
            return dense.first_seconds / self.first_seconds if dense.first_seconds else None
        if self.tokens_per_second and dense.tokens_per_second:
            return self.tokens_per_second / dense.tokens_per_second
        return None


def prepare_output_folder(folder: Path | None) -> None:
    """Creates the folder, if one is given, after checking that the plot can be drawn."""
    if folder:
        require_extra("eval", "matplotlib")
    make_output_folder(folder)


def write_report(rows: list[EvalResultRow], folder: Path | None) -> None:
    """Prints the table, and writes results.json and the plot to `folder` if one is given."""
    headers = ["Task", "Tokens", "Method", "Samples", "Score", "Keys", "First token, s", "Tokens/s"]
    print(format_table(headers, map(_table_cells, rows), style="github"))
    if not folder:
        return
    write_results(folder / "results.json", {"rows": list(map(asdict, rows))})
    with reporting_write_errors(folder):
        _plot(rows, folder / "quality-and-speed.png")


def _table_cells(row: EvalResultRow) -> list[object]:
    timings = [f"{value:.2f}" if value else "" for value in (row.first_seconds, row.tokens_per_second)]
    return [row.task, row.length, row.method, row.samples, f"{row.score:.3f}", f"{row.keys:.0%}", *timings]


def _plot(rows: list[EvalResultRow], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = defaultdict[tuple[str, int], dict[str, EvalResultRow]](dict)
    for row in rows:
        panels[row.task, row.length][row.method] = row
    num_columns = min(3, len(panels))
    methods = list(dict.fromkeys(row.method for row in rows))
    num_rows = math.ceil(len(panels) / num_columns)
    figure = Figure(figsize=(4.5 * num_columns + 1, 3.5 * num_rows), layout="constrained")
    markers = {}
    for position, ((task, length), rows_by_method) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(num_rows, num_columns, position)
        for name, row in rows_by_method.items():
            if speedup := row.speedup(rows_by_method["dense"]):
                index = methods.index(name)
                markers[name] = axes.scatter(speedup, row.score, s=70, color=f"C{index}", marker="osD^vPX*<"[index])
        axes.set_title(f"{task}, {length:,} tokens", parse_math=False)
        axes.set_xlabel("times as fast as dense")
        if task.startswith("perplexity"):
            axes.set(ylabel="perplexity", yscale="log")
        else:
            axes.set(ylabel="score", ylim=(-0.05, 1.05))
        axes.grid(alpha=0.3)
    figure.legend(markers.values(), markers, loc="outside right upper")
    figure.savefig(path, dpi=110)
