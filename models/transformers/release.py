"""Refuses the models for which Shoal runs transformers' own modules, if the installed transformers is too old."""

import importlib.metadata

from shoal.configs.errors import StartupError

OLDEST_RELEASE = (5, 6)  # the `transformers` extra in pyproject.toml asks for the same


def check_transformers_release(needed_by: str) -> None:
    """Raises StartupError if transformers is older than `OLDEST_RELEASE`. It does not import transformers."""
    installed = importlib.metadata.version("transformers")
    if tuple(map(int, installed.split(".")[:2])) < OLDEST_RELEASE:
        oldest = ".".join(map(str, OLDEST_RELEASE))
        raise StartupError(f"{needed_by} needs transformers {oldest} or later, and {installed} is installed")
