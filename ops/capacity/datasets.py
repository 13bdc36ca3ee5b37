"""The prompts in a user's file: text, CSV, JSON, JSON Lines or Parquet."""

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
_TITLE_ROWS = 20  # that may stand above a table's header

Cells = Iterator[tuple[str, object]]  # each with its place in the file


def read_prompts(path: Path, column: str | None = None) -> list[str]:
    """`column` is needed if it has none of the usual names."""
    if not (read := _READERS.get(path.suffix.lower())):
        raise StartupError(f"{path}: its name must end in one of {', '.join(_READERS)}")
    try:
        prompts = [_prompt(value, place) for place, value in read(path, column)]
    except _UnreadableDatasetError as error:
        raise StartupError(f"{path}: {error}") from None
    if not prompts:
        raise StartupError(f"{path} has no prompts")
    return prompts


class _UnreadableDatasetError(Exception):
    pass


def _prompt(value: object, place: str) -> str:
    if isinstance(value, list):  # a conversation, as OpenAI or ShareGPT writes it
        turns = (turn for turn in value if isinstance(turn, dict))
        asked = (turn for turn in turns if turn.get("role", turn.get("from")) in ("user", "human"))
        value = next((turn.get("content", turn.get("value")) for turn in asked), value)
    if not (isinstance(value, str) and value.strip()):
        raise _UnreadableDatasetError(
            f"{place} has {quote_for_error(value) if value else 'nothing'} where the prompt's text should be"
        )
    return value.strip().encode(errors="replace").decode()


def _find(names: Iterable[str], column: str | None) -> str | None:
    names = list(names)
    if column in names:
        return column
    for wanted in [column.strip().casefold()] if column else PROMPT_COLUMNS:
        if len(found := [name for name in names if name.strip().casefold() == wanted]) > 1:
            raise _UnreadableDatasetError(f"it has several columns named {quote_for_error(wanted)}; rename all but one")
        if found:
            return found[0]
    return None


def _choose(names: Iterable[str], column: str | None, place: str = "it") -> str:
    if (found := _find(names := list(names), column)) is None:
        missing = f"no column {quote_for_error(column)}" if column else "no column with a usual name, such as 'prompt'"
        raise _UnreadableDatasetError(f"{place} has {missing}; choose one of {quote_for_error(names)} with --column")
    return found


def _lines(path: Path, column: str | None) -> Cells:
    if column:
        raise _UnreadableDatasetError("a text file has one prompt on each line, and no columns; leave out --column")
    return ((f"line {number}", line) for number, line in enumerate(read_text_file(path).split("\n"), 1) if line.strip())


def _table(path: Path, column: str | None) -> Cells:
    """The delimiter is the one that finds the column in the widest header, and then fits the rows best."""
    text = read_text_file(path)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    splits = [_DelimitedTable(text, delimiter, column) for delimiter in _DELIMITERS]
    best = max(splits, key=lambda split: (split.found, len(split.header), not split.trouble))
    if best.found and not column and _filled(best.header) == 1:
        # A title such as "Prompts" looks like the header of one column.
        widths = [{_filled(row) for _, row in split.rows} for split in splits if split.found]
        if any(len(own) == 1 and min(own) > 1 for own in widths):
            raise _UnreadableDatasetError(
                "its first row could be a title above a table; name the prompts' column with --column"
            )
    if best.found or not best.trouble:
        index = best.header.index(_choose(best.header, column)) if best.header else 0
    if best.trouble:
        raise _UnreadableDatasetError(best.trouble)
    return ((f"line {line}", row[index] if index < len(row) else None) for line, row in best.rows if row != best.header)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _are_alike(above: tuple[int, list[str]], middle: tuple[int, list[str]], below: tuple[int, list[str]]) -> bool:
    """Of rows, with their lines. A title is narrower than its table, or set apart from it."""
    return _filled(above[1]) >= max(2, _filled(middle[1])) and middle[0] - above[0] <= below[0] - middle[0]


class _DelimitedTable:
    """A table, as one delimiter would have it."""

    def __init__(self, text: str, delimiter: str, column: str | None) -> None:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows, line, self.trouble = [], 1, ""
        try:
            for row in reader:
                rows += [(line, row)] if any(map(str.strip, row)) else []
                line = reader.line_num + 1
        except csv.Error as error:
            self.trouble = f"the row that begins on line {line} has unbalanced quotes: {error}"
        top = next((n for n, (_, row) in enumerate(rows[:_TITLE_ROWS]) if _find(row, column) is not None), None)
        self.found, self.rows = top is not None, rows[(top or 0) + 1 :]
        self.header = rows[top or 0][1] if rows else []
        if self.found and not column and self.rows and _find(second := self.rows[0][1], None) and second != self.header:
            self.trouble = f"line {self.rows[0][0]} could be the header too; name the prompts' column with --column"
        if top and not column and self.rows and _are_alike(*rows[top - 1 : top + 2]):
            self.trouble = f"line {rows[top - 1][0]} could be the header too; name the prompts' column with --column"
        wide = (line for line, row in self.rows if any(map(str.strip, row[len(self.header) :])))
        if self.found and (line := next(wide, 0)):
            self.trouble = f"line {line} has more cells than the header; put quotes around a text with {delimiter!r}"


def _json(path: Path, column: str | None) -> Cells:
    """A list of entries, an object that holds such a list, or one entry on each line."""
    text = read_text_file(path)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json" and getattr(error, "msg", "") != "Extra data":
            raise _UnreadableDatasetError(f"it is not JSON: {error}") from None
        lines = ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return _entries(((place, _parse(line, place)) for place, line in lines), column)
    if isinstance(whole, dict):
        name, lists = _find(whole, column), [value for value in whole.values() if isinstance(value, list)]
        if name is None and len(lists) == 1:
            whole = lists[0]
        elif name and isinstance(whole[name], list) and name not in ("messages", "conversations"):
            whole, column = whole[name], None
    entries = whole if isinstance(whole, list) else [whole]
    return _entries(((f"entry {number}", entry) for number, entry in enumerate(entries, 1)), column)


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise _UnreadableDatasetError(f"{place} is not JSON: {getattr(error, 'msg', error)}") from None


def _entries(entries: Cells, column: str | None) -> Cells:
    """The first decides the column for all."""
    for place, entry in entries:
        if isinstance(entry, dict):
            yield place, entry[column := _choose(entry, column, place)]
        else:
            yield place, entry


def _parquet(path: Path, column: str | None) -> Cells:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            name = _choose((table := parquet.ParquetFile(file)).schema_arrow.names, column)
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
    ".txt": _lines,
    ".csv": _table,
    ".tsv": _table,
    ".json": _json,
    ".jsonl": _json,
    ".ndjson": _json,
    ".parquet": _parquet,
}
