"""The `LLM` class runs the engine as a library: batches in this process, with no Ray and no server."""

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
from shoal.api.pooling import replies as pooling_replies
from shoal.api.protocol.openai import MAX_CHOICES, GenerationBody
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.settings import MODEL_FIELDS, build_model_settings
from shoal.engine.engine import Engine
from shoal.models.lora.file import open_adapter, write_adapter
from shoal.models.lora.peft import convert_adapter

ModelSource = str | os.PathLike[str]

_REPLICA_ONLY_SETTINGS = {"max_cpu_loras", "kv_store", "kv_store_write", "kv_transport"}
_LIBRARY_SETTINGS = {setting.name for setting in fields(EngineConfig)} - _REPLICA_ONLY_SETTINGS | {
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "allow_image_host",
    "max_image_bytes",
    "max_image_pixels",
    "max_logprobs",
    "logprobs_mode",
}
_SERVER_SETTINGS = MODEL_FIELDS.keys() - _LIBRARY_SETTINGS
_SERVER_OPTIONS = {"model", "lora_path", "stream", "stream_options", "timeout", "weight_version"}


@dataclass(frozen=True)
class Completion:
    """One generated sequence, with its prompt's tokens and any logprobs that were requested."""

    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    prompt_token_ids: list[int]
    logprobs: list[float] | None  # one for each output token, if requested
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: list[float] | None  # from the prompt's second token on, if requested
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in the format of OpenAI's chat messages


class LLM:
    """A model loaded in this process, for offline batch inference.

    Settings are the model flags of `shoal serve`, and options are the fields of the HTTP routes. `generate` and `chat`
    return `n` completions for each input, in order. Every method raises ValueError for a bad input. A method's
    `adapter` is a LoRA adapter's folder or hub name, and is read at each call.
    """

    def __init__(self, model: ModelSource, **settings: Any) -> None:
        if refused := settings.keys() & _SERVER_SETTINGS:
            raise StartupError(f"{min(refused)} is a setting of the server, not of the library")
        model_settings = build_model_settings(settings | {"model": os.fspath(model)})
        self._engine = Engine(model_settings)
        if cause := self._engine.runner.why_not_deterministic:
            logging.getLogger("shoal").warning("shoal: warning: this model is not deterministic: %s", cause)
        self._frontend = Frontend(model_settings, self._engine.model_config)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: str | list[int] | list[str] | list[list[int]],
        *,
        adapter: ModelSource | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continues one prompt or a list of them, each a text or a list of token ids."""
        is_batch = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
        batch: list[Any] = list(prompts) if is_batch else [prompts]
        processors = [
            self._frontend.prepare_completion(_check_options(options) | {"prompt": [prompt]}) for prompt in batch
        ]
        return self._generate(processors, adapter)

    def chat(
        self,
        messages: list[dict[str, Any]] | list[list[dict[str, Any]]],
        *,
        adapter: ModelSource | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Answers one conversation or a list of them."""
        batch: list[Any] = messages if messages and isinstance(messages[0], list) else [messages]
        processors = [self._frontend.prepare_chat(_check_options(options) | {"messages": chat}) for chat in batch]
        return self._generate(processors, adapter)

    def embed(
        self, inputs: str | list[str] | list[list[int]], *, adapter: ModelSource | None = None, **options: Any
    ) -> list[list[float]]:
        """Returns a vector for each input: an embedding, or a classifier's outputs."""
        content = _check_options(options) | {"encoding_format": "float"}
        batch: list[Any] = [inputs] if isinstance(inputs, str) else inputs
        chunks = (batch[first : first + MAX_CHOICES] for first in range(0, len(batch), MAX_CHOICES))
        replies = [pooling_replies.create_pooling_reply(self._frontend, content | {"input": chunk}) for chunk in chunks]
        self._run_to_completion([reply.output_processor for reply in replies], adapter)
        bodies: list[Any] = [reply.build_materialized_body() for reply in replies]
        return [entry["data"] for body in bodies for entry in body["data"]]

    def score(
        self, query: str, documents: list[str], *, adapter: ModelSource | None = None, **options: Any
    ) -> list[float]:
        """Returns a score for each document, which says how well it answers the query."""
        reply = pooling_replies.create_score_reply(
            self._frontend, _check_options(options) | {"queries": query, "documents": documents}
        )
        self._run_to_completion([reply.output_processor], adapter)
        body: Any = reply.build_materialized_body()
        return [entry["score"] for entry in body["data"]]

    def _generate(self, processors: list[OutputProcessor], source: ModelSource | None) -> list[Completion]:
        self._run_to_completion(processors, source)
        return [
            _build_completion(choice, processor.body)
            for processor in processors
            for choice in processor.choices.values()
        ]

    def _run_to_completion(self, processors: list[OutputProcessor], source: ModelSource | None) -> None:
        """Steps the engine until every request has finished, with the LoRA adapter at `source` if one is given."""
        choices = {request_id: choice for processor in processors for request_id, choice in processor.choices.items()}
        with self._lock:
            adapter = "" if source is None else self._load_adapter(source)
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

    def _load_adapter(self, source: ModelSource) -> str:
        """Puts a LoRA adapter in the engine's first slot, unless it is already there, and returns its id."""
        runner = self._engine.runner
        lora_slots = self._engine.lora_slots
        with tempfile.TemporaryDirectory() as folder:
            try:
                adapter_source = read_lora_source(os.fspath(source), None)
                factors = convert_adapter(*adapter_source, runner.model_config, runner.check_lora_size)
                path = Path(folder, "adapter")
                adapter = write_adapter(factors, path)
            except StartupError as error:
                raise ApiError(str(error)) from None
            if adapter not in lora_slots.slots:
                lora_slots.set_slots({})
                runner.model.lora_bank.set_slot(0, runner.model.lora_bank.pack(open_adapter(path, adapter)))
                lora_slots.set_slots({adapter: 0})
        return adapter


def _check_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options unchanged, after refusing any that only a server supports."""
    if refused := options.keys() & _SERVER_OPTIONS:
        raise ApiError(f"{min(refused)} is an option of the server, not of the library")
    return options


def _build_completion(choice: ChoiceState, body: GenerationBody) -> Completion:
    assert choice.chat_finish_reason and choice.prompt.logprobs is not None
    delta = choice.take_delta()
    has_logprobs = body.get_num_top_logprobs() is not None
    has_prompt_logprobs = body.prompt_logprobs is not None or (has_logprobs and bool(choice.prompt.text_offsets))
    return Completion(
        text=choice.prompt.echo_text + delta.text,
        token_ids=delta.tokens,
        finish_reason=choice.chat_finish_reason,
        prompt_token_ids=choice.prompt.tokens,
        logprobs=[score.logprob for score in delta.logprobs] if has_logprobs else None,
        top_logprobs=[dict(score.alternatives) for score in delta.logprobs] if has_logprobs else None,
        prompt_logprobs=[score.logprob for score in choice.prompt.logprobs] if has_prompt_logprobs else None,
        reasoning=delta.reasoning,
        tool_calls=list(map(format_tool_call, delta.tool_calls)),
    )
