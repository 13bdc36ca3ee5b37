"""HTTP for the commands that talk to a running server.

It sends through `shoal.client.http_client`. Unlike a trainer's client, a command follows redirects, honours the
environment's `http_proxy`, `https_proxy` and `no_proxy`, and reports a failure as a StartupError.
"""

import contextlib
import io
import json
import re
import urllib.request
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from shoal.client.http_client import CONNECTION_ERRORS, describe_no_answer, open_response, read_error_message
from shoal.configs.errors import StartupError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_control_characters(text: str) -> str:
    """Returns the text without control characters, so that what a server sends cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


@contextlib.contextmanager
def http_request(url: str, api_key: str | None, body: dict[str, Any] | None = None) -> Iterator[IO[bytes]]:
    """Posts `body` as JSON, or sends a GET if it is None, and yields the reply as a file that is read as it arrives.

    There is no timeout. An error status, a lost connection or a reply that the caller cannot parse raises StartupError.
    """
    data = None if body is None else json.dumps(body).encode()
    try:
        with open_response(url, api_key, data, proxy=_find_proxy(url), follow_redirects=True) as response:
            if not response.is_success:
                cause = read_error_message(response.read()) or response.reason_phrase
                raise StartupError(f"{url} answered {response.status_code}: {cause}")
            yield io.BufferedReader(_ResponseBodyFile(response.iter_bytes()))
    except (*CONNECTION_ERRORS, ValueError) as error:
        raise StartupError(f"{describe_no_answer(url, error)}; is `shoal serve` running?") from None


def read_metric(url: str, api_key: str | None, name: str, **labels: str) -> float:
    """Returns the sum of the samples of a server's Prometheus metric that have those labels."""
    with http_request(f"{url}/metrics", api_key) as reply:
        families = text_string_to_metric_families(reply.read().decode())
        samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def _find_proxy(url: str) -> str | None:
    """Returns the environment's proxy for a URL, by the standard library's rules.

    httpx's own rules would also take `all_proxy`, and fail if that names a SOCKS proxy.
    """
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class _ResponseBodyFile(io.RawIOBase):
    """Presents the chunks of a response's body as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread or next(self._chunks, b"")
        size = min(len(buffer), len(data))
        buffer[:size] = data[:size]
        self._unread = data[size:]
        return size
