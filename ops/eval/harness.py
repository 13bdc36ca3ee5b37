"""`shoal eval TASK` runs lm-eval's tasks, or task files in its format, on a running fleet."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from shoal.configs.errors import StartupError
from shoal.ops.http_client import strip_control_characters
from shoal.ops.results import make_output_folder, require_extra, write_results
from shoal.ops.served_model import ServedModelInfo, find_served_model, load_hf_tokenizer
from shoal.ops.text_files import read_text_file

_TIMEOUT_SECONDS = 3600  # for one request, which may queue behind the others
_SAVED_RESULT_KEYS = ("results", "groups", "n-shot", "n-samples", "versions", "configs", "samples")


def evaluate_tasks(
    print_message: Callable[[str], None],
    tasks: list[str],
    url: str,
    model: str | None,
    api_key: str | None,
    tokenizer: str | None,
    concurrency: int,
    output: Path | None,
    **options: Any,
) -> None:
    """Runs the tasks and prints their scores. `options` are passed to lm-eval's `simple_evaluate`."""
    require_extra("eval", "lm_eval", "transformers")
    task_files = [task for task in tasks if task.lower().endswith((".yaml", ".yml"))]
    for file in task_files:
        if not Path(file).is_file():
            raise StartupError(f"there is no task file {file}")
    make_output_folder(output)
    served = find_served_model(url, model, api_key)
    tokenizer = tokenizer or served.tokenizer
    load_hf_tokenizer(tokenizer)  # so that a missing tokenizer fails early, with a clear message
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` reports each load, even of a local file
    import lm_eval
    from lm_eval.utils import make_table

    logging.getLogger("lm_eval").setLevel(logging.WARNING)
    print_message("loading the tasks")
    manager, loaded = _load_tasks(tasks, task_files)
    lm = _create_lm(served, tokenizer, api_key, concurrency, options["apply_chat_template"])
    try:
        results = lm_eval.simple_evaluate(lm, tasks=loaded, task_manager=manager, log_samples=bool(output), **options)
    except Exception as error:  # a task's templates and metrics are its author's code
        raise StartupError(f"the evaluation failed: {_describe_root_cause(error)}") from None
    print(strip_control_characters(make_table(results)))
    if output:
        saved = {key: results[key] for key in _SAVED_RESULT_KEYS if key in results}
        write_results(output / "eval.json", {"model": served.name} | saved)


def _load_tasks(tasks: list[str], task_files: list[str]) -> tuple[Any, list[Any]]:
    """Returns lm-eval's task manager, and the loaded tasks and groups. `task_files` are the tasks that are files."""
    from lm_eval.tasks import TaskManager

    # lm-eval finds a group, and the group's tasks, only by name. Listing its built-in tasks takes seconds.
    groups = {}
    for file in task_files:
        if name := _read_group_name(file):
            groups[file] = name
    folders = [Path(file).parent for file in groups]
    manager = TaskManager(include_path=folders, include_defaults=bool(groups) or len(task_files) < len(tasks))
    loaded: list[Any] = []
    for task in tasks:
        if task not in task_files and task not in manager.all_tasks:
            raise StartupError(f"{task!r} is no .yaml file, and none of the tasks that `lm-eval ls tasks` lists")
        try:
            found = manager.load(groups.get(task, task))
        except Exception as error:
            hint = (
                "its paths are relative to the working folder" if task in task_files else "its data is on Hugging Face"
            )
            raise StartupError(f"cannot load {task} ({hint}): {_describe_root_cause(error)}") from None
        loaded += list(found["groups"].values())[:1] or found["tasks"].values()  # the first group holds any others
    return manager, loaded


def _read_group_name(file: str) -> str | None:
    """Returns the name of the group that a task file defines, or None if it defines no group."""
    try:
        content = yaml.load(read_text_file(Path(file)), yaml.BaseLoader)  # which leaves `!function` alone
    except yaml.YAMLError:
        return None  # lm-eval will say why
    match content:
        case {"group": str(name), "task": list()}:
            return name
    return None


def _create_lm(served: ServedModelInfo, tokenizer: str, api_key: str | None, concurrency: int, chat: bool) -> Any:
    """Returns lm-eval's client for the served model.

    It uses the context length and special tokens that lm-eval's transformers backend would.
    """
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    return LocalCompletionsAPI(
        base_url=f"{served.url}/v1/completions",
        model=served.name,
        tokenizer=tokenizer,
        tokenizer_backend="huggingface",
        add_bos_token=not chat,  # a chat template adds the BOS token itself
        max_length=served.max_model_len,
        num_concurrent=concurrency,
        timeout=_TIMEOUT_SECONDS,
        header={"Authorization": f"Bearer {api_key or 'none'}"},
    )


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return strip_control_characters(f"{type(error).__name__}: {' '.join(str(error).split())[:600]}")
