"""Argument types and groups of flags that several commands share."""

import argparse
import dataclasses
import math
import os
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shoal.configs.settings import FLEET_FIELDS, MODEL_FIELDS

T = TypeVar("T")


def _validated_type(parse: Callable[[str], T], is_valid: Callable[[T], bool], expectation: str) -> Callable[[str], T]:
    """Returns an argparse type that parses a value and rejects it unless `is_valid` accepts it."""

    def read(text: str) -> T:
        try:
            value = parse(text)
            if is_valid(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {expectation}")

    return read


positive_float = _validated_type(float, lambda value: 0 < value < math.inf, "a number above 0")
non_negative_float = _validated_type(float, lambda value: 0 <= value < math.inf, "a number of 0 or more")
positive_fraction = _validated_type(float, lambda value: 0 < value <= 1, "a share above 0 and up to 1")


def int_in_range(minimum: int, maximum: int = 10_000_000) -> Callable[[str], int]:
    """Returns an argparse type for an integer between the two bounds, inclusive."""
    return _validated_type(
        int, lambda value: minimum <= value <= maximum, f"a whole number from {minimum} to {maximum:,}"
    )


def comma_separated(read: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Returns an argparse type for a comma-separated list, whose items `read` parses."""
    return lambda text: [read(part.strip()) for part in text.split(",")]


def add_server_flags(command: argparse.ArgumentParser, admin: bool = False) -> None:
    """Adds the flags that choose a running server and a model on it. `admin` adds --admin-key."""
    add = command.add_argument_group("server").add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server (%(default)s)")
    add("--model", help="a model or LoRA adapter; default: the server's first model")
    add("--api-key", default=os.environ.get("SHOAL_API_KEY"), help="also $SHOAL_API_KEY")
    if admin:
        add("--admin-key", default=os.environ.get("SHOAL_ADMIN_KEY"), help="to fit a cost model; also $SHOAL_ADMIN_KEY")
    add("--tokenizer", metavar="MODEL", help="a hub name or a folder, if the server's tokenizer cannot be loaded here")


def add_slo_flags(group: Any, default: tuple[float, float, float] | None) -> None:
    """Adds the latency target's flags. `default` is (TTFT, TPOT, share), or None to use a benchmark's values."""
    flags = (
        ("--slo-ttft", positive_float, "S", "the longest time to first token (TTFT), in seconds"),
        ("--slo-tpot", positive_float, "S", "the longest mean time per output token (TPOT), in seconds"),
        ("--slo-share", positive_fraction, "SHARE", "the share of requests that must meet both limits"),
    )
    for (name, parse, metavar, text), value in zip(flags, default or (None,) * 3, strict=True):
        default_help = f" ({value:g})" if value else "; default: as in the benchmark"
        group.add_argument(name, type=parse, default=value, metavar=metavar, help=text + default_help)


def add_settings_flags(group: Any, names: Iterable[str]) -> None:
    """Adds a flag for each named model or fleet setting. A flag that is not given is left out of the result."""
    for name in names:
        field = MODEL_FIELDS.get(name) or FLEET_FIELDS[name]
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **_argparse_options(field))


def _argparse_options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns the `add_argument` options for a setting.

    Values stay text here: the settings check them, with the same messages as for a config file.
    """
    description = field.metadata["description"]
    if field.type in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction, "help": description}
    if field.type == tuple[str, ...]:
        repeatable = {"action": "extend", "nargs": "+"} if "lora" in field.name else {"action": "append"}  # as in vLLM
        return repeatable | {"metavar": field.metadata["title"], "help": description}
    choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else None
    metavar = "|".join(choices) if choices else field.name.rpartition("_")[2].upper()
    if field.default not in (None, ()):
        description = f"{description} ({field.default})"
    return {"metavar": metavar, "help": description}
