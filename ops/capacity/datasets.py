"""Reads the prompts in a user's file: text, CSV, JSON, JSON Lines or Parquet.

A CSV header may be under a title, and the delimiter may be a comma, semicolon, tab or bar. JSON holds texts or objects:
in a list, in an object's only list, or one on each line. Column names match in any case.
"""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from shoal.api.errors import quote_for_error
from shoal.configs.errors import StartupError
from shoal.ops.text_files import read_text_file

PROMPT_COLUMNS = (
    "prompt",
    "prompts",
    "question",
    "instruction",
    "input",
    "text",
    "content",
    "messages",
    "conversations",
)

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20  # a table's header must be among this many first rows

Cells = Iterator[tuple[str, object]]  # (a place in the file such as "line 3", the value there)


def read_prompts(path: Path, column: str | None = None) -> list[str]:
    """Returns the file's prompts. `column` is needed if their column has none of the names in PROMPT_COLUMNS."""
    read = _READERS.get(path.suffix.lower())
    if not read:
        raise StartupError(f"{path}: its name must end in one of {', '.join(_READERS)}")
    try:
        prompts = [_prompt_text(value, place) for place, value in read(path, column)]
    except _UnreadableDatasetError as error:
        raise StartupError(f"{path}: {error}") from None
    if not prompts:
        raise StartupError(f"{path} has no prompts")
    return prompts


class _UnreadableDatasetError(Exception):
    """A problem with a file's contents. `read_prompts` adds the file's name to the message."""


def _prompt_text(value: object, place: str) -> str:
    """Returns the prompt in a cell: its text, or the first user turn of a conversation."""
    if isinstance(value, list):  # a conversation, as OpenAI or ShareGPT writes it
        turns = (turn for turn in value if isinstance(turn, dict))
        user_turns = (turn for turn in turns if turn.get("role", turn.get("from")) in ("user", "human"))
        value = next((turn.get("content", turn.get("value")) for turn in user_turns), value)
    if not (isinstance(value, str) and value.strip()):
        found = quote_for_error(value) if value else "nothing"
        raise _UnreadableDatasetError(f"{place} has {found} where the prompt's text should be")
    return value.strip().encode(errors="replace").decode()


def _find_column(names: Iterable[str], column: str | None) -> str | None:
    """Returns the name that matches `column`, or one of PROMPT_COLUMNS if none is given. Returns None if none does."""
    names = list(names)
    if column in names:
        return column
    wanted_names = (column.strip().casefold(),) if column else PROMPT_COLUMNS
    for wanted in wanted_names:
        found = [name for name in names if name.strip().casefold() == wanted]
        if len(found) > 1:
            raise _UnreadableDatasetError(f"it has several columns named {quote_for_error(wanted)}; rename all but one")
        if found:
            return found[0]
    return None


def _require_column(names: Iterable[str], column: str | None, place: str = "it") -> str:
    names = list(names)
    found = _find_column(names, column)
    if found is None:
        missing = f"no column {quote_for_error(column)}" if column else "no column with a usual name, such as 'prompt'"
        raise _UnreadableDatasetError(f"{place} has {missing}; choose one of {quote_for_error(names)} with --column")
    return found


def _read_lines(path: Path, column: str | None) -> Cells:
    if column:
        raise _UnreadableDatasetError("a text file has one prompt on each line, and no columns; leave out --column")
    return ((f"line {number}", line) for number, line in enumerate(read_text_file(path).split("\n"), 1) if line.strip())


def _read_csv(path: Path, column: str | None) -> Cells:
    """Reads the prompts' column of a delimited table.

    The delimiter is the one that finds the column in the widest header, and then fits the rows best.
    """
    text = read_text_file(path)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    candidates = [_DelimitedTable(text, delimiter, column) for delimiter in _DELIMITERS]
    best = max(candidates, key=lambda candidate: (candidate.found, len(candidate.header), not candidate.problem))
    if best.found and not column and _count_filled_cells(best.header) == 1:
        # A title such as "Prompts" looks like the header of one column.
        widths = [
            {_count_filled_cells(row) for _, row in candidate.rows} for candidate in candidates if candidate.found
        ]
        if any(len(row_widths) == 1 and min(row_widths) > 1 for row_widths in widths):
            raise _UnreadableDatasetError(
                "its first row could be a title above a table; name the prompts' column with --column"
            )
    if best.found or not best.problem:
        index = best.header.index(_require_column(best.header, column)) if best.header else 0
    if best.problem:
        raise _UnreadableDatasetError(best.problem)
    return ((f"line {line}", row[index] if index < len(row) else None) for line, row in best.rows if row != best.header)


def _count_filled_cells(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _could_be_header(above: tuple[int, list[str]], header: tuple[int, list[str]], below: tuple[int, list[str]]) -> bool:
    """Returns whether the row above the presumed header looks like part of the table, and not like a title.

    Each argument is a line number and a row. A title is narrower than its table, or set apart by blank lines.
    """
    is_as_wide = _count_filled_cells(above[1]) >= max(2, _count_filled_cells(header[1]))
    is_as_close = header[0] - above[0] <= below[0] - header[0]
    return is_as_wide and is_as_close


class _DelimitedTable:
    """A text parsed as a table with one candidate delimiter."""

    def __init__(self, text: str, delimiter: str, column: str | None) -> None:
        self.problem = ""  # why this parse cannot be trusted, if it cannot
        rows = self._parse_rows(text, delimiter)
        matches = (
            index for index, (_, row) in enumerate(rows[:_MAX_TITLE_ROWS]) if _find_column(row, column) is not None
        )
        match = next(matches, None)
        header_index = match or 0
        self.found = match is not None  # whether some row names the prompts' column
        self.header = rows[header_index][1] if rows else []
        self.rows = rows[header_index + 1 :]
        if not self.found:
            return
        if self.rows and not column:
            advice = "could be the header too; name the prompts' column with --column"
            first_line, first_row = self.rows[0]
            if _find_column(first_row, None) and first_row != self.header:
                self.problem = f"line {first_line} {advice}"
            if header_index and _could_be_header(*rows[header_index - 1 : header_index + 2]):
                self.problem = f"line {rows[header_index - 1][0]} {advice}"
        for line, row in self.rows:
            if any(map(str.strip, row[len(self.header) :])):
                self.problem = (
                    f"line {line} has more cells than the header; put quotes around a text with {delimiter!r}"
                )
                break

    def _parse_rows(self, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
        """Returns each non-blank row with its first line's number. A quoting error ends them, and sets `problem`."""
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = []
        line = 1
        try:
            for row in reader:
                if any(map(str.strip, row)):
                    rows.append((line, row))
                line = reader.line_num + 1
        except csv.Error as error:
            self.problem = f"the row that begins on line {line} has unbalanced quotes: {error}"
        return rows


def _read_json(path: Path, column: str | None) -> Cells:
    """Reads a list of entries, an object that holds such a list, or one entry on each line."""
    text = read_text_file(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json" and getattr(error, "msg", "") != "Extra data":
            raise _UnreadableDatasetError(f"it is not JSON: {error}") from None
        lines = ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return _select_column(((place, _parse_json_line(line, place)) for place, line in lines), column)
    if isinstance(document, dict):
        name = _find_column(document, column)
        lists = [value for value in document.values() if isinstance(value, list)]
        if name is None and len(lists) == 1:
            document = lists[0]
        elif name and isinstance(document[name], list) and name not in ("messages", "conversations"):
            document = document[name]
            column = None
    entries = document if isinstance(document, list) else [document]
    return _select_column(((f"entry {number}", entry) for number, entry in enumerate(entries, 1)), column)


def _parse_json_line(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise _UnreadableDatasetError(f"{place} is not JSON: {getattr(error, 'msg', error)}") from None


def _select_column(entries: Cells, column: str | None) -> Cells:
    """Yields the prompt of each JSON entry. The first object decides the column for all the others."""
    for place, entry in entries:
        if isinstance(entry, dict):
            column = _require_column(entry, column, place)
            yield place, entry[column]
        else:
            yield place, entry


def _read_parquet(path: Path, column: str | None) -> Cells:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file)
            name = _require_column(table.schema_arrow.names, column)
            values = table.read([name]).column(name).to_pylist()
            if not all(values):  # only a row that is blank throughout is skipped
                rows = table.read().to_pylist()
                return (
                    (f"row {n}", row[name])
                    for n, row in enumerate(rows, 1)
                    if set(map(str, row.values())) - {"None", ""}
                )
    except (OSError, pyarrow.ArrowException) as error:
        raise _UnreadableDatasetError(f"it cannot be read as Parquet: {error}") from None
    return ((f"row {number}", value) for number, value in enumerate(values, 1))


_READERS: dict[str, Callable[[Path, str | None], Cells]] = {
    ".txt": _read_lines,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
