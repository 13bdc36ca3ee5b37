"""Formats the tables that the commands print."""

from collections.abc import Iterable, Sequence
from typing import Literal


def format_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    style: Literal["plain", "github"] = "plain",
    align: Literal["left", "right"] = "left",
) -> str:
    """Returns the rows in aligned columns under their headers. The "github" style is a Markdown table.

    Cells are printed as they are given: text that looks like a number, such as the replica id "1e5", is not parsed.
    """
    from tabulate import tabulate  # imported late, so that `shoal --help` does not wait for it

    cells = [[str(cell) for cell in row] for row in rows]
    table: str = tabulate(cells, headers, tablefmt=style, stralign=align, disable_numparse=True)
    return table


def format_row(label: str, cells: Iterable[str]) -> str:
    """Returns one row in columns of fixed width, for a table whose rows are printed as a long run produces them."""
    return f"{label:<16}" + "".join(f"{cell:>13}" for cell in cells)
