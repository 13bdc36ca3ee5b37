"""Sends HTTP requests to a fleet, with httpx, for `shoal.Client`, `shoal.AsyncClient` and the command line.

Each call opens its own connection. So there is no pool to limit concurrency or to share across a fork, and closing the
connection aborts that call alone.
"""

import contextlib
import functools
import json
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode, urlsplit

import httpx

Json = dict[str, Any]

JSON_CONTENT_TYPE = "application/json"
CONNECTION_ERRORS = (httpx.HTTPError, httpx.InvalidURL, OSError)  # what a request that gets no answer raises

# httpx copies each chunk that it writes, so a large body goes in slices that stay in the CPU's cache.
_UPLOAD_CHUNK_BYTES = 256 << 10


class ClientError(RuntimeError):
    """The fleet refused a call, or gave no answer. `status` is the HTTP status, or None if there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def normalize_base_url(url: str) -> str:
    """Returns a server's URL with a scheme, and without a trailing slash or `/v1`."""
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def read_error_message(data: bytes) -> str | None:
    """Returns the message of an error body in OpenAI's form, or None if the body has another form."""
    try:
        return str(json.loads(data)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return None


def describe_no_answer(url: str, error: Exception) -> str:
    """Returns the message for a request that got no answer."""
    return f"no answer from {url}: {str(error) or type(error).__name__}"


@contextlib.contextmanager
def open_response(
    url: str,
    key: str | None,
    body: bytes | memoryview | None,
    *,
    content_type: str = JSON_CONTENT_TYPE,
    timeout: float | None = None,
    proxy: str | None = None,
    follow_redirects: bool = False,
) -> Iterator[httpx.Response]:
    """Sends a POST, or a GET if `body` is None, and yields the response before its body has been read.

    `timeout` is the seconds that each connect, write or read may take. The environment's proxies are not used. If the
    server answers and closes before it has read the whole body, its answer is still yielded. Raises one of
    `CONNECTION_ERRORS` if there is no answer.
    """
    method = "GET" if body is None else "POST"
    headers = build_headers(key, content_type)
    content: bytes | Iterator[bytes] | None = None
    if isinstance(body, bytes) and len(body) <= _UPLOAD_CHUNK_BYTES:
        content = body
    elif body is not None:
        headers["Content-Length"] = str(len(body))
        content = _iter_slices(memoryview(body))
    with (
        httpx.Client(verify=_get_tls_context(), trust_env=False, timeout=timeout, proxy=proxy) as client,
        client.stream(method, url, content=content, headers=headers, follow_redirects=follow_redirects) as response,
    ):
        yield response


@dataclass(frozen=True)
class FleetHttpClient:
    """Calls one model's routes with one key. A call returns the decoded JSON reply, or raises ClientError."""

    url: str  # as `normalize_base_url` returns it
    model: str | None  # None if the fleet serves only one
    key: str | None = field(repr=False)
    timeout: float | None  # in seconds; None waits for ever

    @property
    def host(self) -> str:
        """The fleet's host name or address."""
        return urlsplit(self.url).hostname or ""

    def get(self, path: str) -> Any:
        """Sends a GET."""
        return self._call(self._add_query(path, {}), None, JSON_CONTENT_TYPE)

    def post(self, path: str, **fields: Any) -> Any:
        """Posts the fields as a JSON object."""
        return self._call(path, self.encode_body(fields), JSON_CONTENT_TYPE)

    def upload(self, path: str, data: memoryview, **fields: Any) -> Any:
        """Posts a buffer of bytes, with the fields in the query string. The buffer is never copied whole."""
        return self._call(self._add_query(path, fields), data, "application/octet-stream")

    def _call(self, path: str, body: bytes | memoryview | None, content_type: str) -> Any:
        url = self.url + path
        try:
            with open_response(url, self.key, body, content_type=content_type, timeout=self.timeout) as response:
                return self.decode_reply(response.status_code, response.read())
        except CONNECTION_ERRORS as error:
            raise ClientError(describe_no_answer(self.url, error)) from None

    def encode_body(self, fields: Json) -> bytes:
        """Returns the JSON body with these fields and the model's name. Arrays and tensors become lists."""
        return json.dumps(fields | {"model": self.model}, default=_array_to_list).encode()

    def decode_reply(self, status: int, data: bytes) -> Any:
        """Returns the JSON of a successful reply. Any other reply raises ClientError."""
        if status == 200:
            with contextlib.suppress(ValueError):
                return json.loads(data)
        message = read_error_message(data) or f"{self.url} answered {status}, and not as Shoal does"
        raise ClientError(message, status)

    def _add_query(self, path: str, fields: Json) -> str:
        """Returns the path with a query string. A list repeats its key, and an empty list is an empty value."""
        given = {key: value for key, value in (fields | {"model": self.model}).items() if value is not None}
        query = urlencode({key: "" if value == [] else value for key, value in given.items()}, doseq=True)
        return f"{path}?{query}"


def build_headers(key: str | None, content_type: str) -> dict[str, str]:
    """Returns the headers of a request, with the key as its bearer token."""
    headers = {"Content-Type": content_type, "Accept-Encoding": "identity"}
    if key:
        headers["Authorization"] = f"Bearer {key}".rstrip()
    return headers


@functools.cache
def _get_tls_context() -> ssl.SSLContext:
    """Returns a context that trusts the system's certificates. It is cached, since loading them is slow."""
    return ssl.create_default_context()


def _iter_slices(data: memoryview) -> Iterator[Any]:
    for start in range(0, len(data), _UPLOAD_CHUNK_BYTES):
        yield data[start : start + _UPLOAD_CHUNK_BYTES]


def _array_to_list(value: Any) -> Any:
    """Converts a NumPy array or a tensor for `json.dumps`."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.tolist()
