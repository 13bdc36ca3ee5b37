"""The URLs of --kv-store, each of which names one tier."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from shoal.configs.credentials import redact_url
from shoal.configs.errors import StartupError

_KINDS = {"valkey": "redis", "rediss": "redis", "valkeys": "redis"}  # by their other schemes
_SIZES = {"memory": 4 << 30, "file": 32 << 30, "redis": 0, "mooncake": 1 << 30}
_OWN_OPTIONS = {
    "memory": ["size"],
    "file": ["size"],
    "redis": ["ttl", "password_file"],
    "mooncake": ["size", "devices"],
}
_MASTER_PORT = 50051


@dataclass(frozen=True)
class KVStoreUrl:
    kind: str
    name: str  # in metrics and warnings: its kind, and a number if it is not the first of that
    location: str = field(repr=False)  # a folder, a Redis URL, or a host and port
    size: int
    compress: bool = False
    timeout: float = 2.0
    ttl: int = 24 * 3600
    password_file: str = ""  # on each node, in place of a password in the URL
    devices: str = ""  # for RDMA

    @property
    def host_bytes(self) -> int:
        """That it takes of each rank's memory."""
        return self.size if self.kind in ("memory", "mooncake") else 0


def parse_store_urls(urls: Iterable[str]) -> list[KVStoreUrl]:
    tiers, counts = [], Counter[str]()
    for url in urls:
        try:
            tiers.append(_read(url, counts))
        except ValueError as error:
            raise StartupError(f"kv-store cannot be {redact_url(url)!r}: {error}") from None
    return tiers


def absolute_store_url(url: str) -> str:
    """With its folder as every process will find it."""
    (tier,), (_, mark, options) = parse_store_urls([url]), url.partition("?")
    return (
        f"file://{quote(str(Path(tier.location).expanduser().absolute()))}{mark}{options}"
        if tier.kind == "file"
        else url
    )


def _read(url: str, counts: Counter[str]) -> KVStoreUrl:
    address, _, query = url.partition("?")
    scheme, mark, rest = address.partition("://")
    if not mark or (kind := _KINDS.get(scheme, scheme)) not in _SIZES:
        raise ValueError("it must begin with memory://, file://, redis://, rediss://, valkey:// or mooncake://")
    options: dict[str, Any] = {"size": _SIZES[kind]}
    for option, text in parse_qsl(query, keep_blank_values=True):
        if option not in (known := [*_OWN_OPTIONS[kind], "compress", "timeout"]):
            hint = "; its cap is the server's maxmemory" * (option == "size")
            raise ValueError(f"{kind} takes only the options {', '.join(known)}{hint}")
        options[option] = _OPTIONS[option](text)
    if "password_file" in options and re.match("[^@:]*:[^@]*@", rest):
        raise ValueError("it takes a password or a password_file, not both")
    counts[kind] += 1
    name = kind if counts[kind] == 1 else f"{kind}-{counts[kind]}"
    return KVStoreUrl(kind, name, _location(kind, address, rest), **options)


def _location(kind: str, address: str, rest: str) -> str:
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
    return parts.netloc if port else f"{parts.netloc}:{_MASTER_PORT}"


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise ValueError("size must be like 4GiB or 500MB")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("compress must be true or false")
    return text.lower() in ("true", "1")


def _absolute(text: str) -> str:
    if not text.startswith("/") or "\0" in text:
        raise ValueError("password_file must be an absolute path")
    return text


def _seconds(name: str, least: float, most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        if not (re.fullmatch(r"\d*\.?\d+", text) and least <= float(text) <= most):
            raise ValueError(f"{name} must be from {least:g} to {most:.0f} seconds")
        return float(text)

    return read


_OPTIONS: dict[str, Callable[[str], object]] = {
    "size": _size,
    "compress": _switch,
    "timeout": _seconds("timeout", 0.01, 60),
    "ttl": lambda text: int(_seconds("ttl", 1, 10**9)(text)),
    "password_file": _absolute,
    "devices": str,
}
