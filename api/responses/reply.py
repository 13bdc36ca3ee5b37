"""Builds a response and its stream events. A whole response is built by the same events, taken once at the end."""

import copy
import itertools
import time

from shoal.api.errors import ApiError
from shoal.api.outputs.output_processor import ChoiceState, OutputProcessor
from shoal.api.outputs.packed_logprobs import PackedLogprobs
from shoal.api.outputs.replies import Json, Reply, format_token_logprobs
from shoal.api.responses.protocol import ResponsesBody
from shoal.api.serialization.json_writer import LazyArray, with_long_texts

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_TEXT_KINDS = {"message": "output_text", "reasoning": "reasoning_text"}


def make_item_id(prefix: str, response_id: str, number: int) -> str:
    """Returns the id of a response's item, from which `get_response_id` can recover the response's."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{number}"


def get_response_id(item: str) -> str:
    """Returns the id of the response that an item is stored with."""
    return f"resp_{item.partition('_')[2].partition('_')[0]}"


class ResponsesReply(Reply):
    """The reply of `/v1/responses`. `response` is the response object so far."""

    has_named_events = True

    def __init__(self, processor: OutputProcessor, body: ResponsesBody, response_id: str) -> None:
        self.output_processor = processor
        (self._choice,) = processor.choices.values()
        sampling = self._choice.request.sampling
        self._output: list[Json] = []
        self._open_item: Json | None = None  # the output item that is being written
        self._events: list[Json] = []
        self._sequence_numbers = itertools.count()
        self._tokens: list[int] = []  # the messages' tokens, if logprobs were asked for
        self._packed_logprobs = PackedLogprobs()
        self._num_logprobs_sent = 0  # the text of later tokens has not been released yet
        self._item_logprobs_start = 0  # where the open item's logprobs begin
        echoed = with_long_texts(body.model_dump(exclude={"input", "include", "stream", "text"}))
        self.response: Json = echoed | {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": body.model or processor.model_name,
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": LazyArray(lambda: echoed["tools"]) if echoed["tools"] else [],  # they can be most of a large body
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def build_body(self) -> Json:
        self.finalize()
        return self.response

    def finalize(self) -> None:
        """Brings `response` up to date once the choice has finished, if no stream has done so."""
        if self.response["status"] == "in_progress":
            self.take_chunks(self._choice)

    def take_chunks(self, choice: ChoiceState) -> list[Json]:
        delta = choice.take_delta()
        if delta.is_first:
            for kind in ("response.created", "response.in_progress"):
                self._emit(kind, response=self.response | {"output": []})
        if delta.logprobs:
            shown = [index not in delta.non_content_indices for index in range(len(delta.logprobs))]
            self._tokens += itertools.compress(delta.tokens, shown)
            self._packed_logprobs.extend(delta.logprobs, shown)
        if delta.reasoning:
            self._add_text("reasoning", delta.reasoning)
        if delta.text or (choice.finish_reason and not (self._output or delta.tool_calls)):
            self._add_text("message", delta.text)
        for part in delta.tool_calls:
            if part.id:
                self._begin_item({"type": "function_call", "call_id": part.id, "name": part.name, "arguments": ""})
            if part.arguments and self._open_item:
                self._open_item["arguments"] += part.arguments
                self._emit_for_item("response.function_call_arguments.delta", delta=part.arguments)
        if choice.finish_reason:
            self._finish(choice)
        events = self._events
        self._events = []
        return events

    def build_final_chunks(self) -> list[Json]:
        self._emit(f"response.{self.response['status']}", response=self.response)
        return self._events

    def build_error_chunk(self, error: ApiError) -> Json:
        self._add_item_logprobs()
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self.build_final_chunks()[-1]

    def _add_text(self, kind: str, text: str) -> None:
        """Appends text to the open "message" or "reasoning" item, and begins one if another kind is open."""
        is_message = kind == "message"
        name = _TEXT_KINDS[kind]
        if not self._open_item or self._open_item["type"] != kind:
            kind_fields: Json = {"role": "assistant"} if is_message else {"summary": []}
            item = self._begin_item({"type": kind, "content": []} | kind_fields)
            item["content"].append(
                {"type": name, "text": ""} | ({"annotations": [], "logprobs": []} if is_message else {})
            )
            self._emit_for_item("response.content_part.added", content_index=0, part=copy.deepcopy(item["content"][0]))
            self._item_logprobs_start = self._num_logprobs_sent
        self._output[-1]["content"][0]["text"] += text
        logprob_fields = (
            {"logprobs": self._format_logprobs(self._num_logprobs_sent, len(self._tokens))} if is_message else {}
        )
        self._emit_for_item(f"response.{name}.delta", content_index=0, delta=text, **logprob_fields)
        self._num_logprobs_sent = len(self._tokens)

    def _format_logprobs(self, start: int, end: int) -> object:
        if start >= end:
            return []
        vocabulary = self.output_processor.vocabulary
        return format_token_logprobs(vocabulary, self._tokens[start:end], self._packed_logprobs[start:end])

    def _add_item_logprobs(self) -> None:
        """Gives the open item the logprobs of all its text, if it is a message."""
        if self._open_item and self._open_item["type"] == "message":
            self._open_item["content"][0]["logprobs"] = self._format_logprobs(
                self._item_logprobs_start, self._num_logprobs_sent
            )

    def _begin_item(self, item: Json) -> Json:
        self._end_item("completed")
        name = make_item_id(_ID_PREFIXES[item["type"]], self.response["id"], len(self._output))
        self._open_item = item = item | {"id": name, "status": "in_progress"}
        self._output.append(item)
        self._emit("response.output_item.added", output_index=len(self._output) - 1, item=copy.deepcopy(item))
        return item

    def _end_item(self, status: str) -> None:
        if not (item := self._open_item):
            return
        if item["type"] == "function_call":
            self._emit_for_item("response.function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            self._add_item_logprobs()
            part = item["content"][0]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit_for_item(f"response.{part['type']}.done", content_index=0, **fields)
            self._emit_for_item("response.content_part.done", content_index=0, part=part)
        item["status"] = status
        self._open_item = None
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, choice: ChoiceState) -> None:
        status = "completed" if choice.finish_reason == "stop" else "incomplete"
        self._end_item(status)
        prompt = len(choice.prompt.tokens)
        cached = choice.prefill_result.cached_tokens if choice.prefill_result else 0
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if choice.finish_reason == "length" else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": choice.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens},
                "total_tokens": prompt + choice.num_output_tokens,
            },
        }

    def _emit_for_item(self, kind: str, **fields: object) -> None:
        self._emit(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append({"type": kind, "sequence_number": next(self._sequence_numbers), **fields})
