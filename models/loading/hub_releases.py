"""The calls of huggingface_hub that differ between its releases. transformers 4 needs a release before 1.0."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub
from huggingface_hub import errors

_CHUNK_BYTES = 1 << 20


def cached_file_names(model: str, commit: str) -> set[str] | None:
    """Returns the names of a commit's files if the cache has its listing, which older releases do not save."""
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        return None
    try:
        return {file.path for file in huggingface_hub.get_cached_repo_tree(model, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def known_options(function: Callable[..., object], **options: object) -> dict[str, Any]:
    """Returns those of the options that the installed release's `function` takes."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


@contextlib.contextmanager
def stream_get(url: str, headers: dict[str, str], timeout: float) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Yields the reply to a GET in the hub's session, and an iterator that reads its body."""
    session: Any = huggingface_hub.get_session()
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=timeout) as reply:
            yield reply, reply.iter_bytes()
    else:  # before 1.0, the session is one of `requests`
        with session.get(url, headers=headers, timeout=timeout, stream=True) as reply:
            yield reply, reply.iter_content(_CHUNK_BYTES)
