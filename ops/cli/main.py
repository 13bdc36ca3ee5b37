"""The `shoal` command."""

import argparse
import dataclasses
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from shoal.configs.credentials import redact_credentials
from shoal.configs.errors import ShoalError
from shoal.configs.file import read_config_file
from shoal.configs.settings import FLEET_FIELDS, MODEL_FIELDS, Settings, build_settings, settings_from_environment
from shoal.ops.capacity import options as bench_plan
from shoal.ops.cli import control
from shoal.ops.cli.flags import add_settings_flags
from shoal.ops.eval.flags import add_long_context_flags, add_task_flags
from shoal.ops.simulate import flags as simulation_plan


class _ShoalArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"shoal: error: {redact_credentials(message)}; see `{self.prog} --help`\n")


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["eval"] and arguments[1:] and arguments[1] not in ("tasks", "long-context", "-h", "--help"):
        arguments.insert(1, "tasks")
    parser = _parser()
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:  # a misspelt flag's value may be a key, so only flags are shown
        shown = (word.partition("=")[0] if word.startswith("--") else "..." for word in unknown)
        parser.error(f"unrecognized arguments: {' '.join(shown)}")
    options = vars(parsed)
    try:
        options.pop("command")(options)
    except ShoalError as error:
        print_message(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def print_message(text: str) -> None:
    print(f"shoal: {redact_credentials(text)}", file=sys.stderr, flush=True)


def settings_from_flags(flags: dict[str, Any]) -> Settings:
    """A flag goes before the environment, and that before the config file."""
    file = read_config_file(flags["config"]) if "config" in flags else {}
    return build_settings(
        file, settings_from_environment() | {key: value for key, value in flags.items() if key != "config"}
    )


def _serve(flags: dict[str, Any]) -> None:
    settings = settings_from_flags(flags)
    from shoal.cluster.launch import serve

    serve(settings, print_message)


def _stop(flags: dict[str, Any]) -> None:
    from shoal.cluster.launch import stop

    stop(**flags, say=print_message)


def _chat(flags: dict[str, Any]) -> None:
    from shoal.ops.cli.chat import chat

    chat(**flags)


def _calibrate(flags: dict[str, Any]) -> None:
    from shoal.ops.cli.calibrate import calibrate

    calibrate(**flags)


def _evaluate(flags: dict[str, Any]) -> None:
    from shoal.ops.eval.long_context import LongContextEvalOptions, evaluate_long_context

    evaluate_long_context(
        LongContextEvalOptions(
            **{field.name: flags.pop(field.name) for field in dataclasses.fields(LongContextEvalOptions)}
        ),
        flags,
        print_message,
    )


def _score(flags: dict[str, Any]) -> None:
    from shoal.ops.eval.harness import evaluate_tasks

    evaluate_tasks(print_message, **flags)


def _bench(flags: dict[str, Any]) -> None:
    from shoal.ops.capacity.command import run_benchmark

    run_benchmark(bench_plan.BenchOptions(**flags), print_message)


def _simulate(flags: dict[str, Any]) -> None:
    from shoal.ops.simulate.command import simulate

    simulate(flags, print_message)


def _parser() -> argparse.ArgumentParser:
    parser = _ShoalArgumentParser(prog="shoal", description="An LLM serving fleet on Ray.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("shoal"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve", help="serve models over OpenAI's API", argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    serve.set_defaults(command=_serve)
    serve.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_FIELDS["model"].metadata["description"])
    serve.add_argument("--config", type=Path, metavar="FILE", help="a YAML file with any of the flags as keys")
    for title, fields in (("fleet", FLEET_FIELDS), ("model", MODEL_FIELDS)):
        add_settings_flags(serve.add_argument_group(title), (name for name in fields if name != "model"))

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
    for parent, name, description, add_flags, work in (
        (
            suites,
            "tasks",
            "lm-eval's tasks on a running fleet; `shoal eval TASK` does the same",
            add_task_flags,
            _score,
        ),
        (suites, "long-context", "compare the long-context methods", add_long_context_flags, _evaluate),
        (commands, "bench", "find the load that a running fleet can take", bench_plan.add_bench_flags, _bench),
        (
            commands,
            "simulate",
            "plan a fleet from a benchmark's results",
            simulation_plan.add_simulate_flags,
            _simulate,
        ),
    ):
        add_flags(command := parent.add_parser(name, help=description, allow_abbrev=False))
        command.set_defaults(command=work)

    status = _control_command(commands, "status", "show a running fleet")
    status.set_defaults(command=lambda flags: control.print_status(**flags))
    status.add_argument("--json", dest="as_json", action="store_true", help="print all of /admin/status")

    scale = _control_command(commands, "scale", "change a running fleet's size or layout")
    scale.set_defaults(command=lambda flags: control.scale_fleet(**flags))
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


def _control_command(commands: Any, name: str, description: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=description, allow_abbrev=False)
    command.add_argument("--url", default="http://127.0.0.1:8000", help="the server (%(default)s)")
    key = os.environ.get("SHOAL_ADMIN_KEY", os.environ.get("SHOAL_API_KEY"))
    command.add_argument("--admin-key", default=key, help="also $SHOAL_ADMIN_KEY, or else $SHOAL_API_KEY")
    return command
