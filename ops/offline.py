"""The engine as a library: batches in this process, with no Ray and no server."""

import logging
import os
import tempfile
import threading
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from shoal.actors.lora.sources import read_lora_source
from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.outputs.output_processor import ChoiceState, OutputProcessor
from shoal.api.outputs.replies import format_tool_call
from shoal.api.pooling import replies as vectors
from shoal.api.protocol.openai import MAX_CHOICES, GenerationBody
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.settings import MODEL_FIELDS, build_model_settings
from shoal.engine.engine import Engine
from shoal.models.lora.file import open_adapter, write_adapter
from shoal.models.lora.peft import convert_adapter

ModelSource = str | os.PathLike[str]

_FOR_REPLICAS = {"max_cpu_loras", "kv_store", "kv_store_write", "kv_transport"}
_OWN_SETTINGS = {one.name for one in fields(EngineConfig)} - _FOR_REPLICAS | {
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "allow_image_host",
    "max_image_bytes",
    "max_image_pixels",
}
_SERVER_SETTINGS = MODEL_FIELDS.keys() - _OWN_SETTINGS
_SERVER_OPTIONS = {"model", "lora_path", "stream", "stream_options", "timeout"}


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    prompt_token_ids: list[int]
    logprobs: list[float] | None  # of each output token, if asked for
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: list[float] | None  # from the prompt's second token on, if asked for
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as a message has them


class LLM:
    """Settings are the model flags of `shoal serve`, and options are the fields of the HTTP routes.

    `generate` and `chat` give `n` completions for each input, in order. Every method raises ValueError for a bad
    input. Its `adapter` is a folder or a hub name, and is read at each call.
    """

    def __init__(self, model: ModelSource, **settings: Any) -> None:
        if refused := settings.keys() & _SERVER_SETTINGS:
            raise StartupError(f"{min(refused)} is a setting of the server, not of the library")
        checked = build_model_settings(settings | {"model": os.fspath(model)})
        self._engine = Engine(checked)
        if cause := self._engine.runner.why_not_deterministic:
            logging.getLogger("shoal").warning("shoal: warning: this model is not deterministic: %s", cause)
        self._frontend = Frontend(checked, self._engine.model_config)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: str | list[int] | list[str] | list[list[int]],
        *,
        adapter: ModelSource | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continues one prompt or a list of them, each a text or a list of token ids."""
        many = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
        batch: list[Any] = list(prompts) if many else [prompts]
        return self._run(
            [self._frontend.prepare_completion(_checked(options) | {"prompt": [one]}) for one in batch], adapter
        )

    def chat(
        self,
        messages: list[dict[str, Any]] | list[list[dict[str, Any]]],
        *,
        adapter: ModelSource | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Answers one conversation or a list of them."""
        batch: list[Any] = messages if messages and isinstance(messages[0], list) else [messages]
        return self._run([self._frontend.prepare_chat(_checked(options) | {"messages": one}) for one in batch], adapter)

    def embed(
        self, inputs: str | list[str] | list[list[int]], *, adapter: ModelSource | None = None, **options: Any
    ) -> list[list[float]]:
        """A vector for each input: an embedding, or a classifier's numbers."""
        content = _checked(options) | {"encoding_format": "float"}
        batch: list[Any] = [inputs] if isinstance(inputs, str) else inputs
        lots = (batch[first : first + MAX_CHOICES] for first in range(0, len(batch), MAX_CHOICES))
        replies = [vectors.create_pooling_reply(self._frontend, content | {"input": lot}) for lot in lots]
        self._finish([reply.output_processor for reply in replies], adapter)
        wholes: list[Any] = [reply.build_materialized_body() for reply in replies]
        return [entry["data"] for whole in wholes for entry in whole["data"]]

    def score(
        self, query: str, documents: list[str], *, adapter: ModelSource | None = None, **options: Any
    ) -> list[float]:
        """How well each document answers the query."""
        reply = vectors.create_score_reply(
            self._frontend, _checked(options) | {"queries": query, "documents": documents}
        )
        self._finish([reply.output_processor], adapter)
        whole: Any = reply.build_materialized_body()
        return [entry["score"] for entry in whole["data"]]

    def _run(self, jobs: list[OutputProcessor], source: ModelSource | None) -> list[Completion]:
        self._finish(jobs, source)
        return [_completion(choice, job.body) for job in jobs for choice in job.choices.values()]

    def _finish(self, jobs: list[OutputProcessor], source: ModelSource | None) -> None:
        choices = {request_id: choice for job in jobs for request_id, choice in job.choices.items()}
        with self._lock:
            adapter = "" if source is None else self._seat(source)
            try:
                for choice in choices.values():
                    self._engine.add_request(replace(choice.request, adapter=adapter))
                while self._engine.has_work:
                    for output in self._engine.step():
                        if not choices[output.id].finish_reason:  # a step may go past a stop string
                            choices[output.id].process_output(output)
                        if choices[output.id].finish_reason:
                            self._engine.abort_request(output.id)
            except BaseException:  # Ctrl-C can land anywhere, even between indexing a page and writing it
                self._engine.reset()
                raise

    def _seat(self, source: ModelSource) -> str:
        """Gives its id."""
        runner, lodging = self._engine.runner, self._engine.lora_slots
        with tempfile.TemporaryDirectory() as folder:
            try:
                factors = convert_adapter(
                    *read_lora_source(os.fspath(source), None), runner.model_config, runner.check_lora_size
                )
                adapter = write_adapter(factors, path := Path(folder, "adapter"))
            except StartupError as error:
                raise ApiError(str(error)) from None
            if adapter not in lodging.slots:
                lodging.set_slots({})
                runner.model.lora_bank.set_slot(0, runner.model.lora_bank.pack(open_adapter(path, adapter)))
                lodging.set_slots({adapter: 0})
        return adapter


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if refused := options.keys() & _SERVER_OPTIONS:
        raise ApiError(f"{min(refused)} is an option of the server, not of the library")
    return options


def _completion(choice: ChoiceState, body: GenerationBody) -> Completion:
    assert choice.chat_finish_reason and choice.prompt.logprobs is not None
    delta, scored = choice.take_delta(), body.get_num_top_logprobs() is not None
    prompt_scored = body.prompt_logprobs is not None or (scored and bool(choice.prompt.text_offsets))
    return Completion(
        text=choice.prompt.echo_text + delta.text,
        token_ids=delta.tokens,
        finish_reason=choice.chat_finish_reason,
        prompt_token_ids=choice.prompt.tokens,
        logprobs=[score.logprob for score in delta.logprobs] if scored else None,
        top_logprobs=[dict(score.top_logprobs) for score in delta.logprobs] if scored else None,
        prompt_logprobs=[score.logprob for score in choice.prompt.logprobs] if prompt_scored else None,
        reasoning=delta.reasoning,
        tool_calls=list(map(format_tool_call, delta.tool_calls)),
    )
