"""`shoal eval TASK`: lm-eval's tasks, or task files of its format, on a running fleet."""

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

_TIMEOUT_SECONDS = 3600  # of one call, which may queue behind the others
_KEPT = ("results", "groups", "n-shot", "n-samples", "versions", "configs", "samples")


def evaluate_tasks(
    say: Callable[[str], None],
    tasks: list[str],
    url: str,
    model: str | None,
    api_key: str | None,
    tokenizer: str | None,
    concurrency: int,
    output: Path | None,
    **options: Any,
) -> None:
    """`options` are those of lm-eval's `simple_evaluate`."""
    require_extra("eval", "lm_eval", "transformers")
    files = [task for task in tasks if task.lower().endswith((".yaml", ".yml"))]
    if absent := next((file for file in files if not Path(file).is_file()), None):
        raise StartupError(f"there is no task file {absent}")
    make_output_folder(output)
    served = find_served_model(url, model, api_key)
    load_hf_tokenizer(tokenizer := tokenizer or served.tokenizer)
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` reports each load, even of a local file
    import lm_eval
    from lm_eval.utils import make_table

    logging.getLogger("lm_eval").setLevel(logging.WARNING)
    say("loading the tasks")
    manager, loaded = _load(tasks, files)
    lm = _connect(served, tokenizer, api_key, concurrency, options["apply_chat_template"])
    try:
        results = lm_eval.simple_evaluate(lm, tasks=loaded, task_manager=manager, log_samples=bool(output), **options)
    except Exception as error:  # a task's templates and metrics are its author's code
        raise StartupError(f"the evaluation failed: {_cause(error)}") from None
    print(strip_control_characters(make_table(results)))
    if output:
        write_results(output / "eval.json", {"model": served.name} | {k: results[k] for k in _KEPT if k in results})


def _load(tasks: list[str], files: list[str]) -> tuple[Any, list[Any]]:
    from lm_eval.tasks import TaskManager

    # It finds a group, and the group's tasks, only by their names. Listing its own takes seconds.
    groups = {file: name for file in files if (name := _group_in(file))}
    folders = [Path(file).parent for file in groups]
    manager = TaskManager(include_path=folders, include_defaults=bool(groups) or len(files) < len(tasks))
    loaded: list[Any] = []
    for task in tasks:
        if task not in files and task not in manager.all_tasks:
            raise StartupError(f"{task!r} is no .yaml file, and none of the tasks that `lm-eval ls tasks` lists")
        try:
            found = manager.load(groups.get(task, task))
        except Exception as error:
            where = "its paths are relative to the working folder" if task in files else "its data is on Hugging Face"
            raise StartupError(f"cannot load {task} ({where}): {_cause(error)}") from None
        loaded += list(found["groups"].values())[:1] or found["tasks"].values()  # the first group holds any others
    return manager, loaded


def _group_in(file: str) -> str | None:
    try:
        content = yaml.load(read_text_file(Path(file)), yaml.BaseLoader)  # which leaves `!function` alone
    except yaml.YAMLError:
        return None  # lm-eval will say why
    match content:
        case {"group": str(name), "task": list()}:
            return name
    return None


def _connect(served: ServedModelInfo, tokenizer: str, api_key: str | None, concurrency: int, chat: bool) -> Any:
    """With the context, and the special tokens, that lm-eval's own backend for transformers would use."""
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    return LocalCompletionsAPI(
        base_url=f"{served.url}/v1/completions",
        model=served.name,
        tokenizer=tokenizer,
        tokenizer_backend="huggingface",
        add_bos_token=not chat,  # a template has its own
        max_length=served.max_model_len,
        num_concurrent=concurrency,
        timeout=_TIMEOUT_SECONDS,
        header={"Authorization": f"Bearer {api_key or 'none'}"},
    )


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return strip_control_characters(f"{type(error).__name__}: {' '.join(str(error).split())[:600]}")
