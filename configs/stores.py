"""Parses the URLs of --kv-store, each of which names one tier of KV storage."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from shoal.configs.credentials import redact_url
from shoal.configs.errors import StartupError

_KIND_BY_SCHEME = {"valkey": "redis", "rediss": "redis", "valkeys": "redis"}  # any other scheme is its own kind
_DEFAULT_SIZES = {"memory": 4 << 30, "file": 32 << 30, "redis": 0, "mooncake": 1 << 30}
_OPTIONS_BY_KIND = {
    "memory": ["size"],
    "file": ["size"],
    "redis": ["ttl", "password_file"],
    "mooncake": ["size", "devices"],
}
_MOONCAKE_MASTER_PORT = 50051


@dataclass(frozen=True)
class KVStoreUrl:
    """One parsed URL of --kv-store."""

    kind: str  # "memory", "file", "redis" or "mooncake"
    name: str  # shown in metrics and warnings: the kind, numbered if it is not the first of that kind
    location: str = field(repr=False)  # a folder, a Redis URL, or a host and port
    size: int  # the capacity in bytes; 0 for Redis, whose server sets it
    compress: bool = False
    timeout: float = 2.0  # in seconds
    ttl: int = 24 * 3600  # the seconds for which Redis keeps a page
    password_file: str = ""  # a path on each node, in place of a password in the URL
    devices: str = ""  # Mooncake's RDMA devices

    @property
    def host_bytes(self) -> int:
        """The bytes of each rank's host memory that the tier takes."""
        return self.size if self.kind in ("memory", "mooncake") else 0


def parse_store_urls(urls: Iterable[str]) -> list[KVStoreUrl]:
    """Returns the tiers in order. A bad URL raises StartupError, which shows no password."""
    tiers = []
    counts = Counter[str]()
    for url in urls:
        try:
            tiers.append(_parse_store_url(url, counts))
        except ValueError as error:
            raise StartupError(f"kv-store cannot be {redact_url(url)!r}: {error}") from None
    return tiers


def absolute_store_url(url: str) -> str:
    """Returns the URL with a file store's folder made absolute, so that every process finds the same one."""
    (tier,) = parse_store_urls([url])
    if tier.kind != "file":
        return url
    _, separator, query = url.partition("?")
    folder = Path(tier.location).expanduser().absolute()
    return f"file://{quote(str(folder))}{separator}{query}"


def _parse_store_url(url: str, counts: Counter[str]) -> KVStoreUrl:
    """Parses one URL, and adds it to `counts`, the number of tiers of each kind so far."""
    address, _, query = url.partition("?")
    scheme, separator, rest = address.partition("://")
    kind = _KIND_BY_SCHEME.get(scheme, scheme)
    if not separator or kind not in _DEFAULT_SIZES:
        raise ValueError("it must begin with memory://, file://, redis://, rediss://, valkey:// or mooncake://")
    options: dict[str, Any] = {"size": _DEFAULT_SIZES[kind]}
    known = [*_OPTIONS_BY_KIND[kind], "compress", "timeout"]
    for option, text in parse_qsl(query, keep_blank_values=True):
        if option not in known:
            hint = "; its cap is the server's maxmemory" if option == "size" else ""
            raise ValueError(f"{kind} takes only the options {', '.join(known)}{hint}")
        options[option] = _OPTION_PARSERS[option](text)
    if "password_file" in options and re.match("[^@:]*:[^@]*@", rest):
        raise ValueError("it takes a password or a password_file, not both")
    counts[kind] += 1
    name = kind if counts[kind] == 1 else f"{kind}-{counts[kind]}"
    return KVStoreUrl(kind, name, _parse_location(kind, address, rest), **options)


def _parse_location(kind: str, address: str, rest: str) -> str:
    """Returns `KVStoreUrl.location`. `address` is the URL without its query, and `rest` is that without its scheme."""
    if kind == "memory":
        if rest:
            raise ValueError("it takes only options, as in memory://?size=8GiB")
        return ""
    if kind == "file":
        if not rest or "\0" in unquote(rest):
            raise ValueError("it must name a folder, as in file:///var/cache/shoal")
        return unquote(re.sub("^localhost/", "/", rest))
    try:
        parts = urlsplit(address)
        port = parts.port
    except ValueError:  # its message may have a part of the password
        raise ValueError("its host or port is malformed; a password must be percent-encoded") from None
    if "#" in address:  # the beginning of a password would be taken for the port
        raise ValueError("it cannot have a #; a password must be percent-encoded")
    if not parts.hostname:
        raise ValueError("it must name a host")
    if kind == "redis":
        if not re.fullmatch(r"/?\d*", parts.path):
            raise ValueError("only a database's number may follow the port")
        return re.sub("^valkey", "redis", address)
    if parts.path.strip("/") or "@" in parts.netloc:
        raise ValueError("it takes only the host and port of Mooncake's master")
    return parts.netloc if port else f"{parts.netloc}:{_MOONCAKE_MASTER_PORT}"


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise ValueError("size must be like 4GiB or 500MB")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))


def _parse_compress(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("compress must be true or false")
    return text.lower() in ("true", "1")


def _parse_password_file(text: str) -> str:
    if not text.startswith("/") or "\0" in text:
        raise ValueError("password_file must be an absolute path")
    return text


def _make_seconds_parser(name: str, minimum: float, maximum: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (re.fullmatch(r"\d*\.?\d+", text) and minimum <= float(text) <= maximum):
            raise ValueError(f"{name} must be from {minimum:g} to {maximum:.0f} seconds")
        return float(text)

    return parse


_OPTION_PARSERS: dict[str, Callable[[str], object]] = {
    "size": _parse_size,
    "compress": _parse_compress,
    "timeout": _make_seconds_parser("timeout", 0.01, 60),
    "ttl": lambda text: int(_make_seconds_parser("ttl", 1, 10**9)(text)),
    "password_file": _parse_password_file,
    "devices": str,
}
