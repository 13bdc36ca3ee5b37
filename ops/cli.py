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
from shoal.configs.settings import FLEET_FIELDS, MODEL_FIELDS, Settings, build_settings, from_environment
from shoal.ops import control

# The settings that `shoal eval` takes.
_EVALUATED = (
    *("revision", "dtype", "quantization", "calibration", "kv_cache_dtype", "device", "max_model_len", "chat_template"),
    *("kv_cache_memory_bytes", "max_num_batched_tokens", "cpu_threads", "rerope_window"),
    *(name for name in MODEL_FIELDS if name.startswith("sparse_") and name != "sparse_attention"),
)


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
    return build_settings(file, from_environment() | {key: value for key, value in flags.items() if key != "config"})


def _serve(flags: dict[str, Any]) -> None:
    settings = settings_from(flags)
    from shoal.cluster.launch import serve

    serve(settings, say)


def _stop(flags: dict[str, Any]) -> None:
    from shoal.cluster.launch import stop

    stop(**flags, say=say)


def _chat(flags: dict[str, Any]) -> None:
    from shoal.ops.chat import chat

    chat(**flags)


def _calibrate(flags: dict[str, Any]) -> None:
    from shoal.ops.calibrate import calibrate

    calibrate(**flags)


def _evaluate(flags: dict[str, Any]) -> None:
    from shoal.ops.eval.long_context import Plan, evaluate

    evaluate(Plan(**{field.name: flags.pop(field.name) for field in dataclasses.fields(Plan)}), flags, say)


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

    calibrate = commands.add_parser(
        "calibrate", help="write a file for --calibration or --sparse-calibration", allow_abbrev=False
    )
    calibrate.set_defaults(command=_calibrate)
    calibrate.add_argument("model", metavar="MODEL", help=MODEL_FIELDS["model"].metadata["description"])
    calibrate.add_argument("--revision", help=MODEL_FIELDS["revision"].metadata["description"])
    calibrate.add_argument("--text", type=Path, required=True, metavar="FILE", help="like what it will be asked")
    calibrate.add_argument("--output", type=Path, required=True, metavar="FILE")
    calibrate.add_argument("--max-tokens", type=int, default=16384, metavar="N", help="of the text (%(default)s)")
    calibrate.add_argument("--sparse-attention", choices=["double"], default="", help="for that, not for quantizing")

    suites = commands.add_parser("eval", help="measure quality").add_subparsers(required=True, metavar="SUITE")
    _long_context(suites.add_parser("long-context", help="compare the long-context methods", allow_abbrev=False))

    status = _control_command(commands, "status", "show a running fleet")
    status.set_defaults(command=lambda flags: control.status(**flags))
    status.add_argument("--json", dest="as_json", action="store_true", help="print all of /admin/status")

    scale = _control_command(commands, "scale", "change a running fleet's size or layout")
    scale.set_defaults(command=lambda flags: control.scale(**flags))
    scale.add_argument("replicas", nargs="?", type=int, metavar="REPLICAS")
    scale.add_argument("--model", help="needed if there are several")
    for flag in ("--min-replicas", "--max-replicas", "--tensor-parallel-size"):
        scale.add_argument(flag, type=int, metavar="N")
    for flag in ("--prefill-replicas", "--min-prefill-replicas", "--max-prefill-replicas"):
        scale.add_argument(flag, type=int, metavar="N")
    scale.add_argument("--wait", action="store_true", help="return when the fleet is as asked")

    stop = commands.add_parser("stop", help="drain and remove a detached fleet", allow_abbrev=False)
    stop.set_defaults(command=_stop)
    stop.add_argument("--ray-address", default="auto", help="its cluster (%(default)s)")
    stop.add_argument("--port", type=int, default=8000, help="the port that it listens on (%(default)s)")
    return parser


def _long_context(command: argparse.ArgumentParser) -> None:
    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",")]

    def numbers(text: str) -> list[int]:
        return list(map(int, text.split(",")))

    command.set_defaults(command=_evaluate)
    command.add_argument("model", metavar="MODEL", help=MODEL_FIELDS["model"].metadata["description"])
    methods = "of esa, gsa, hash, kvstar, double, blend, reuse and rerope; default: all that the other flags allow"
    command.add_argument("--methods", type=names, metavar="A,B", help=methods)
    tasks = "of needle, multi-needle, multi-document and perplexity; default: the first three"
    command.add_argument("--tasks", type=names, metavar="A,B", help=tasks)
    command.add_argument("--lengths", type=numbers, default="4000", metavar="N,N", help="in tokens (%(default)s)")
    command.add_argument("--samples", type=int, default=20, metavar="N", help="for each task and length (%(default)s)")
    command.add_argument("--seed", type=int, default=0, metavar="N")
    command.add_argument("--text", type=Path, metavar="FILE", help="the filler, and the text for perplexity")
    command.add_argument("--longbench", type=Path, action="append", default=[], metavar="FILE", help="a task more")
    command.add_argument("--blend-recompute", type=float, default=0.2, metavar="SHARE", help="(%(default)s)")
    command.add_argument("--output", type=Path, metavar="FOLDER", help="for the results and their plot")
    group = command.add_argument_group("model")
    for name in _EVALUATED:
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **_flag(MODEL_FIELDS[name]))


def _control_command(commands: Any, name: str, description: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=description, allow_abbrev=False)
    command.add_argument("--url", default="http://127.0.0.1:8000", help="the server (%(default)s)")
    key = os.environ.get("SHOAL_ADMIN_KEY", os.environ.get("SHOAL_API_KEY"))
    command.add_argument("--admin-key", default=key, help="also $SHOAL_ADMIN_KEY, or else $SHOAL_API_KEY")
    return command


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
