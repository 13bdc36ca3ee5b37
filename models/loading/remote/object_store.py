"""Lists and reads the objects under an `s3://` or `gs://` URL, through obstore.

obstore finds the endpoint and the credentials in the process's environment, or else asks the machine's role for them.
"""

import contextlib
import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from shoal.configs.errors import StartupError, first_line

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_SCHEMES = ("s3://", "gs://")


class ObjectInfo(NamedTuple):
    """What a listing says of one object."""

    size_bytes: int
    etag: str  # it changes whenever the content does


def is_object_url(model: str) -> bool:
    """Returns whether a model is given as a place in an object store."""
    return model.startswith(_SCHEMES)


def list_objects(url: str) -> dict[str, ObjectInfo]:
    """Returns the objects under a URL, by their names within it. Raises StartupError."""
    with _store_errors(url):
        entries = _open_store(url).list().collect()
    return {entry["path"]: ObjectInfo(entry["size"], entry["e_tag"] or "") for entry in entries}


def read_object(url: str, name: str, etag: str, span: range) -> memoryview:
    """Returns those bytes of an object. Raises StartupError, as it does if the object no longer has that `etag`."""
    if not span:
        return memoryview(b"")
    with _store_errors(f"{url}/{name}"):
        reply = _open_store(url).get(name, options={"range": (span.start, span.stop), "if_match": etag or None})
        return memoryview(reply.bytes())


@functools.cache
def _open_store(url: str) -> "ObjectStore":
    """Returns the client for a URL, which keeps its connections and its credentials."""
    from obstore.store import from_url  # here, since most fleets never need it

    return from_url(
        url,
        # Plain HTTP is used only if the environment names such an endpoint.
        client_options={"allow_http": True, "timeout": timedelta(minutes=5)},
        retry_config={"max_retries": 6, "retry_timeout": timedelta(minutes=2)},
    )


@contextlib.contextmanager
def _store_errors(place: str) -> Iterator[None]:
    """Turns what obstore raises into a StartupError that says what to do."""
    from obstore import exceptions

    try:
        yield
    except (exceptions.PreconditionError, FileNotFoundError):
        raise StartupError(
            f"{place} has changed or gone since it was listed; start again to serve it as it is"
        ) from None
    except (exceptions.BaseError, OSError, ValueError) as error:
        # A server's reply, in XML, may quote the credentials.
        cause = first_line(error).partition("<")[0].rstrip(": ")
        variables = "AWS_*" if place.startswith("s3://") else "GOOGLE_*"
        raise StartupError(
            f"cannot read {place}: {cause}; check the URL, and this node's {variables} variables"
        ) from None
