"""Fetches a client's images, from data URLs or from hosts that the operator has allowed."""

import asyncio
import base64
import binascii
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from yarl import URL

from shoal.api.errors import quote_for_error

FETCH_TIMEOUT_SECONDS = 10  # for all of a request's images
MAX_REDIRECTS = 5

_URL_ALPHABET = str.maketrans("-_", "+/")
_BASE64_CHUNK = 1 << 20  # characters of base64 that are decoded in one go, since that holds the GIL
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


class UnusableImageError(Exception):
    """An image cannot be used. The arguments are its index in the request, and the cause."""


def fetch_images(urls: list[str], hosts: tuple[str, ...], max_image_bytes: int, max_total_bytes: int) -> list[bytes]:
    """Returns the file behind each URL, or raises UnusableImageError.

    It blocks, and also works in a thread that has an event loop.
    """
    fetcher = _ImageFetcher(hosts, max_image_bytes, max_total_bytes)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(fetcher.fetch_all(urls))).result()


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def is_host_allowed(url: URL, hosts: tuple[str, ...]) -> bool:
    """Returns whether `hosts` allows the URL. A host that is listed with no port is allowed on the default port."""
    host = (url.host_subcomponent or "").lower()
    ports = [f":{url.port}"]
    if url.is_default_port():
        ports.append("")
    names = [host, *(f"*{host[at:]}" for at, character in enumerate(host) if character == ".")]
    return any(name + port in hosts for name in names for port in ports)


class _ImageFetcher:
    """Fetches one request's images concurrently, within the limits on each image's size and on their total."""

    def __init__(self, hosts: tuple[str, ...], max_image_bytes: int, max_total_bytes: int) -> None:
        self._hosts = hosts
        self._max_image_bytes = max_image_bytes
        self._max_total_bytes = max_total_bytes
        self._remaining_bytes = max_total_bytes

    async def fetch_all(self, urls: list[str]) -> list[bytes]:
        plain = {"cookie_jar": aiohttp.DummyCookieJar(), "headers": {"accept-encoding": "identity"}}
        async with aiohttp.ClientSession(auto_decompress=False, **plain) as session:  # type: ignore[arg-type]
            return await asyncio.gather(*(self._fetch_one(session, number, url) for number, url in enumerate(urls)))

    async def _fetch_one(self, session: aiohttp.ClientSession, number: int, url: str) -> bytes:
        try:
            if is_data_url(url):
                return self._append_within_limits(bytearray(), _decode_data_url(url))
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS):
                return await self._download(session, URL(url))
        except TimeoutError:
            raise UnusableImageError(number, f"it did not come within {FETCH_TIMEOUT_SECONDS} s") from None
        except aiohttp.ClientError as error:
            raise UnusableImageError(number, f"it could not be fetched ({type(error).__name__})") from None
        except ValueError as error:
            raise UnusableImageError(number, str(error)) from None

    async def _download(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        """Downloads an image. It follows redirects itself, so that each host is checked."""
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError("its URL must begin with data:, http:// or https://")
            if not is_host_allowed(url, self._hosts):
                host = quote_for_error(f"{url.host_subcomponent}:{url.port}")
                raise ValueError(f"the host {host} is not allowed; send a data URL, or see --allow-image-host")
            async with session.get(url, allow_redirects=False) as reply:
                if reply.status in _REDIRECT_STATUSES and "location" in reply.headers:
                    url = url.join(URL(reply.headers["location"]))
                    continue
                if reply.status != 200:
                    raise ValueError(f"its host answered with status {reply.status}")
                data = bytearray()
                async for piece in reply.content.iter_any():
                    self._append_within_limits(data, piece)
                return bytes(data)
        raise ValueError(f"it was redirected more than {MAX_REDIRECTS} times")

    def _append_within_limits(self, data: bytearray, piece: bytes) -> bytes:
        data += piece
        self._remaining_bytes -= len(piece)
        if len(data) > self._max_image_bytes:
            raise ValueError(f"it is larger than the limit of {self._max_image_bytes:,} bytes")
        if self._remaining_bytes < 0:
            raise ValueError(f"with it, the images are larger than the limit of {self._max_total_bytes:,} bytes")
        return piece


def _decode_data_url(url: str) -> bytes:
    """Returns a data URL's bytes. It accepts wrapped lines, missing padding and the URL-safe alphabet."""
    head, _, body = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise ValueError("a data URL must have the form data:TYPE;base64,DATA")
    parts = (body[start : start + _BASE64_CHUNK] for start in range(0, len(body), _BASE64_CHUNK))
    body = "".join(["".join(part.split()).translate(_URL_ALPHABET) for part in parts]).rstrip("=")
    try:
        if "=" in body:
            raise ValueError
        body += "=" * (-len(body) % 4)
        starts = range(0, len(body), _BASE64_CHUNK)
        return b"".join([base64.b64decode(body[start : start + _BASE64_CHUNK], validate=True) for start in starts])
    except (binascii.Error, ValueError):
        raise ValueError("its base64 is not valid") from None
