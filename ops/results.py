"""Shared steps of the measuring commands: checking for optional packages, and writing results files."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from shoal.configs.errors import StartupError

RESULTS_FORMAT_VERSION = 1


def require_extra(extra: str, *modules: str) -> None:
    """Raises a StartupError that names the package extra to install, if any of the modules is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise StartupError(f"this needs {module}; install Shoal with its `{extra}` extra: pip install '.[{extra}]'")


@contextlib.contextmanager
def reporting_write_errors(folder: Path) -> Iterator[None]:
    """Turns an OSError in the block into a StartupError that names the folder."""
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror}") from None


def make_output_folder(folder: Path | None) -> None:
    """Creates the folder, if one is given. Commands call this first, so that a bad path wastes no measurement."""
    if folder:
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)


def write_results(path: Path, results: Mapping[str, object]) -> None:
    """Writes the results as JSON, with the version of the results format."""
    with reporting_write_errors(path.parent):
        path.write_text(json.dumps({"version": RESULTS_FORMAT_VERSION, **results}, indent=1, default=str) + "\n")
