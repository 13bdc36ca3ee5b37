"""The `shoal` command parses its arguments here and runs a subcommand.

Each subcommand imports its implementation only when it runs, so that `shoal --help` loads neither torch nor Ray.
"""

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
from shoal.ops.capacity.options import BenchOptions, add_bench_flags
from shoal.ops.check.gpus import DEFAULT_GPU, GPU_MEMORY_GIB, read_gpu
from shoal.ops.cli import control
from shoal.ops.cli.flags import add_settings_flags
from shoal.ops.eval.flags import add_long_context_flags, add_task_flags
from shoal.ops.simulate.flags import add_simulate_flags


class _ShoalArgumentParser(argparse.ArgumentParser):
    """An argument parser whose errors are one line long, with any credentials redacted."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"shoal: error: {redact_credentials(message)}; see `{self.prog} --help`\n")


def main(arguments: list[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["eval"] and arguments[1:] and arguments[1] not in ("tasks", "long-context", "-h", "--help"):
        arguments.insert(1, "tasks")  # `shoal eval TASK` is short for `shoal eval tasks TASK`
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
    """Prints a progress or error message to standard error, with any credentials redacted."""
    print(f"shoal: {redact_credentials(text)}", file=sys.stderr, flush=True)


def settings_from_flags(flags: dict[str, Any]) -> Settings:
    """Builds the settings of `shoal serve`. Flags override the environment, which overrides the config file."""
    file_settings = read_config_file(flags["config"]) if "config" in flags else {}
    flag_settings = {key: value for key, value in flags.items() if key != "config"}
    return build_settings(file_settings, settings_from_environment() | flag_settings)


def _serve(flags: dict[str, Any]) -> None:
    settings = settings_from_flags(flags)
    from shoal.cluster.launch import serve

    serve(settings, print_message)


def _check(flags: dict[str, Any]) -> None:
    from shoal.ops.check.command import check

    gpu = flags.pop("gpu", None)
    as_json = flags.pop("as_json", False)
    check(lambda: settings_from_flags(flags), gpu, as_json)


def _stop(flags: dict[str, Any]) -> None:
    from shoal.cluster.launch import stop

    stop(flags["ray_address"], flags["port"], print_message)


def _chat(flags: dict[str, Any]) -> None:
    from shoal.ops.cli.chat import chat

    chat(**flags)


def _calibrate(flags: dict[str, Any]) -> None:
    from shoal.ops.cli.calibrate import calibrate

    calibrate(**flags)


def _eval_long_context(flags: dict[str, Any]) -> None:
    from shoal.ops.eval.long_context import LongContextEvalOptions, evaluate_long_context

    options = {field.name: flags.pop(field.name) for field in dataclasses.fields(LongContextEvalOptions)}
    evaluate_long_context(LongContextEvalOptions(**options), flags, print_message)  # the other flags are model settings


def _eval_tasks(flags: dict[str, Any]) -> None:
    from shoal.ops.eval.harness import evaluate_tasks

    evaluate_tasks(print_message, **flags)


def _bench(flags: dict[str, Any]) -> None:
    from shoal.ops.capacity.command import run_benchmark

    run_benchmark(BenchOptions(**flags), print_message)


def _simulate(flags: dict[str, Any]) -> None:
    from shoal.ops.simulate.command import simulate

    simulate(flags, print_message)


def _parser() -> argparse.ArgumentParser:
    parser = _ShoalArgumentParser(prog="shoal", description="An LLM serving fleet on Ray.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("shoal"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_serve_command(commands)
    _add_check_command(commands)
    _add_chat_command(commands)
    _add_calibrate_command(commands)
    _add_measuring_commands(commands)
    _add_fleet_commands(commands)
    return parser


def _add_serve_command(commands: Any) -> None:
    serve = _add_command_with_settings(commands, "serve", "serve models over OpenAI's API")
    serve.set_defaults(command=_serve)


def _add_check_command(commands: Any) -> None:
    check = _add_command_with_settings(commands, "check", "say whether and how `serve` would serve a model")
    check.set_defaults(command=_check)
    gpu_help = f"the GPU to fit it on: {', '.join(GPU_MEMORY_GIB)}, or a size such as 48GiB ({DEFAULT_GPU})"
    check.add_argument("--gpu", type=read_gpu, metavar="NAME", help=gpu_help)
    check.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object for each model")


def _add_command_with_settings(commands: Any, name: str, description: str) -> argparse.ArgumentParser:
    """Adds a subcommand that takes a model and all the flags of a fleet."""
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=description, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    command.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_FIELDS["model"].metadata["description"])
    command.add_argument("--config", type=Path, metavar="FILE", help="a YAML file with any of the flags as keys")
    for title, fields in (("fleet", FLEET_FIELDS), ("model", MODEL_FIELDS)):
        add_settings_flags(command.add_argument_group(title), (field for field in fields if field != "model"))
    return command


def _add_chat_command(commands: Any) -> None:
    chat = commands.add_parser("chat", help="talk to a running server", allow_abbrev=False)
    chat.set_defaults(command=_chat)
    chat.add_argument("message", nargs="?", help="ask this and exit; without it, read one message a line")
    chat.add_argument("--url", default="http://127.0.0.1:8000", help="the server (%(default)s)")
    chat.add_argument("--model", help="default: the server's first model")
    chat.add_argument("--api-key", default=os.environ.get("SHOAL_API_KEY"), help="also $SHOAL_API_KEY")
    chat.add_argument("--system-prompt")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--max-tokens", type=int)


def _add_calibrate_command(commands: Any) -> None:
    calibrate = commands.add_parser(
        "calibrate", help="write a file for --calibration or --sparse-calibration", allow_abbrev=False
    )
    calibrate.set_defaults(command=_calibrate)
    calibrate.add_argument("model", metavar="MODEL", help=MODEL_FIELDS["model"].metadata["description"])
    calibrate.add_argument("--revision", help=MODEL_FIELDS["revision"].metadata["description"])
    calibrate.add_argument("--text", type=Path, required=True, metavar="FILE", help="a sample of typical prompts")
    calibrate.add_argument("--output", type=Path, required=True, metavar="FILE")
    calibrate.add_argument("--max-tokens", type=int, default=16384, metavar="N", help="tokens to use (%(default)s)")
    calibrate.add_argument(
        "--sparse-attention",
        choices=["double"],
        default="",
        help="calibrate this sparse attention method instead of quantization",
    )


def _add_measuring_commands(commands: Any) -> None:
    suites = commands.add_parser("eval", help="measure quality").add_subparsers(required=True, metavar="SUITE")
    tasks_help = "run lm-eval's tasks on a running fleet; `shoal eval TASK` does the same"
    tasks = suites.add_parser("tasks", help=tasks_help, allow_abbrev=False)
    tasks.set_defaults(command=_eval_tasks)
    add_task_flags(tasks)

    long_context = suites.add_parser("long-context", help="compare the long-context methods", allow_abbrev=False)
    long_context.set_defaults(command=_eval_long_context)
    add_long_context_flags(long_context)

    bench = commands.add_parser("bench", help="find the load that a running fleet can take", allow_abbrev=False)
    bench.set_defaults(command=_bench)
    add_bench_flags(bench)

    simulate = commands.add_parser("simulate", help="plan a fleet from a benchmark's results", allow_abbrev=False)
    simulate.set_defaults(command=_simulate)
    add_simulate_flags(simulate)


def _add_fleet_commands(commands: Any) -> None:
    status = _add_admin_command(commands, "status", "show a running fleet")
    status.set_defaults(command=lambda flags: control.print_status(**flags))
    status.add_argument("--json", dest="as_json", action="store_true", help="print all of /admin/status")

    scale = _add_admin_command(commands, "scale", "change a running fleet's size or layout")
    scale.set_defaults(command=lambda flags: control.scale_fleet(**flags))
    scale.add_argument("replicas", nargs="?", type=int, metavar="REPLICAS")
    scale.add_argument("--model", help="needed if there are several")
    for flag in ("--min-replicas", "--max-replicas", "--tensor-parallel-size"):
        scale.add_argument(flag, type=int, metavar="N")
    for flag in ("--prefill-replicas", "--min-prefill-replicas", "--max-prefill-replicas"):
        scale.add_argument(flag, type=int, metavar="N")
    scale.add_argument("--wait", action="store_true", help="return only when the change is complete")

    stop = commands.add_parser("stop", help="drain and remove a detached fleet", allow_abbrev=False)
    stop.set_defaults(command=_stop)
    stop.add_argument("--ray-address", default="auto", help="the fleet's Ray cluster (%(default)s)")
    stop.add_argument("--port", type=int, default=8000, help="the port that it listens on (%(default)s)")


def _add_admin_command(commands: Any, name: str, description: str) -> argparse.ArgumentParser:
    """Adds a subcommand that calls the admin API, with its --url and --admin-key flags."""
    command: argparse.ArgumentParser = commands.add_parser(name, help=description, allow_abbrev=False)
    command.add_argument("--url", default="http://127.0.0.1:8000", help="the server (%(default)s)")
    key = os.environ.get("SHOAL_ADMIN_KEY", os.environ.get("SHOAL_API_KEY"))
    command.add_argument("--admin-key", default=key, help="also $SHOAL_ADMIN_KEY, or else $SHOAL_API_KEY")
    return command
