"""Kinds of flag that several commands have."""

import argparse
import dataclasses
import math
import os
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shoal.configs.settings import FLEET_FIELDS, MODEL_FIELDS

T = TypeVar("T")


def _checked(kind: Callable[[str], T], holds: Callable[[T], bool], wanted: str) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return read


positive_float = _checked(float, lambda value: 0 < value < math.inf, "a number above 0")
non_negative_float = _checked(float, lambda value: 0 <= value < math.inf, "a number of 0 or more")
positive_fraction = _checked(float, lambda value: 0 < value <= 1, "a share above 0 and up to 1")


def int_in_range(least: int, most: int = 10_000_000) -> Callable[[str], int]:
    return _checked(int, lambda value: least <= value <= most, f"a whole number from {least} to {most:,}")


def comma_separated(read: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [read(part.strip()) for part in text.split(",")]


def add_server_flags(command: argparse.ArgumentParser, admin: bool = False) -> None:
    add = command.add_argument_group("server").add_argument
    add("--url", default="http://127.0.0.1:8000", help="(%(default)s)")
    add("--model", help="or an adapter; default: the server's first")
    add("--api-key", default=os.environ.get("SHOAL_API_KEY"), help="also $SHOAL_API_KEY")
    if admin:
        add("--admin-key", default=os.environ.get("SHOAL_ADMIN_KEY"), help="to fit a cost model; also $SHOAL_ADMIN_KEY")
    add("--tokenizer", metavar="MODEL", help="a hub name or a folder, if the server's is not to be found here")


def add_slo_flags(group: Any, default: tuple[float, float, float] | None) -> None:
    flags = (
        ("--slo-ttft", positive_float, "S", "seconds that a call may take to its first token"),
        ("--slo-tpot", positive_float, "S", "and between tokens, on average"),
        ("--slo-share", positive_fraction, "SHARE", "of the calls, that must be within both"),
    )
    for (name, kind, metavar, text), value in zip(flags, default or (None,) * 3, strict=True):
        usual = f" ({value:g})" if value else "; default: as in the benchmark"
        group.add_argument(name, type=kind, default=value, metavar=metavar, help=text + usual)


def add_settings_flags(group: Any, names: Iterable[str]) -> None:
    for name in names:
        field = MODEL_FIELDS.get(name) or FLEET_FIELDS[name]
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **_flag(field))


def _flag(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Values stay text here: the settings check them, with the same messages as for a config file."""
    description = field.metadata["description"]
    if field.type in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction, "help": description}
    if field.type == tuple[str, ...]:
        several = {"action": "extend", "nargs": "+"} if "lora" in field.name else {"action": "append"}  # as in vLLM
        return several | {"metavar": field.metadata["title"], "help": description}
    choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else None
    return {
        "metavar": "|".join(choices) if choices else field.name.rpartition("_")[2].upper(),
        "help": description if field.default in (None, ()) else f"{description} ({field.default})",
    }
