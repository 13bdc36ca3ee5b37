"""What the measuring commands need, and the files that they write."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from shoal.configs.errors import StartupError

RESULTS_FORMAT_VERSION = 1


def require_extra(extra: str, *modules: str) -> None:
    if missing := next((module for module in modules if importlib.util.find_spec(module) is None), None):
        raise StartupError(f"this needs {missing}; install Shoal with its `{extra}` extra: pip install '.[{extra}]'")


@contextlib.contextmanager
def reporting_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror}") from None


def make_output_folder(folder: Path | None) -> None:
    """Before the work, so that none is done in vain."""
    if folder:
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)


def write_results(path: Path, results: Mapping[str, object]) -> None:
    with reporting_write_errors(path.parent):
        path.write_text(json.dumps({"version": RESULTS_FORMAT_VERSION, **results}, indent=1, default=str) + "\n")
