"""The `shoal` command."""

import argparse
import dataclasses
import os
import sys
import typing
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from shoal.configs.engine import StartupError
from shoal.configs.file import read_config
from shoal.configs.settings import FLEET_FIELDS, MODEL_FIELDS, Settings, build_settings

_FROM_ENVIRONMENT = {"api_key": "SHOAL_API_KEY", "admin_key": "SHOAL_ADMIN_KEY"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"shoal: error: {message}; see `{self.prog} --help`\n")


def main(arguments: list[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("command")(options)
    except StartupError as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def say(text: str) -> None:
    print(f"shoal: {text}", file=sys.stderr, flush=True)


def settings_from(flags: dict[str, Any]) -> Settings:
    """A flag goes before the environment, and that before the config file."""
    file = read_config(flags["config"]) if "config" in flags else {}
    environment = {key: os.environ[name] for key, name in _FROM_ENVIRONMENT.items() if name in os.environ}
    return build_settings(file, environment | {key: value for key, value in flags.items() if key != "config"})


def _serve(flags: dict[str, Any]) -> None:
    settings = settings_from(flags)
    from shoal.cluster.launch import serve

    serve(settings, say)


def _chat(flags: dict[str, Any]) -> None:
    from shoal.ops.chat import chat

    chat(**flags)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shoal", description="An LLM serving fleet on Ray.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("shoal"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve", help="serve models over OpenAI's API", argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    serve.set_defaults(command=_serve)
    serve.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_FIELDS["model"].metadata["description"])
    serve.add_argument("--config", type=Path, metavar="FILE", help="a YAML file with any of the flags as keys")
    for title, fields in (("fleet", FLEET_FIELDS), ("model", MODEL_FIELDS)):
        group = serve.add_argument_group(title)
        for field in fields.values():
            if field.name != "model":
                group.add_argument(f"--{field.name.replace('_', '-')}", **_flag(field))

    chat = commands.add_parser("chat", help="talk to a running server", allow_abbrev=False)
    chat.set_defaults(command=_chat)
    chat.add_argument("message", nargs="?", help="ask this and exit; without it, read one message a line")
    chat.add_argument("--url", default="http://127.0.0.1:8000", help="the server (%(default)s)")
    chat.add_argument("--model", help="default: the server's first")
    chat.add_argument("--api-key", default=os.environ.get("SHOAL_API_KEY"), help="also $SHOAL_API_KEY")
    chat.add_argument("--system-prompt")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--max-tokens", type=int)
    return parser


def _flag(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Values stay text here: the settings check them, with the same messages as for a config file."""
    description = field.metadata["description"]
    if field.type in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction, "help": description}
    choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else None
    return {
        "metavar": "|".join(choices) if choices else field.name.rpartition("_")[2].upper(),
        "help": description if field.default is None else f"{description} ({field.default})",
    }
