"""A response, and the events that build it. The whole one is those events, taken once at the end."""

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
    return f"{prefix}_{response_id.removeprefix('resp_')}_{number}"


def get_response_id(item: str) -> str:
    """The id of the response that an item is stored with."""
    return f"resp_{item.partition('_')[2].partition('_')[0]}"


class ResponsesReply(Reply):
    has_named_events = True

    def __init__(self, job: OutputProcessor, body: ResponsesBody, response_id: str) -> None:
        self.output_processor = job
        (self._choice,) = job.choices.values()
        sampling = self._choice.request.sampling
        self._output: list[Json] = []
        self._open: Json | None = None
        self._events: list[Json] = []
        self._numbers = itertools.count()
        self._tokens: list[int] = []  # those of the messages, if they have logprobs
        self._scores = PackedLogprobs()
        self._scores_sent = 0  # the text of the tokens after these has not come yet
        self._item_scores = 0  # where those of the open item begin
        echoed = with_long_texts(body.model_dump(exclude={"input", "include", "stream", "text"}))
        self.response: Json = echoed | {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": body.model or job.model_name,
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
        """For when the choice has finished."""
        if self.response["status"] == "in_progress":
            self.take_chunks(self._choice)

    def take_chunks(self, choice: ChoiceState) -> list[Json]:
        delta = choice.take_delta()
        for kind in ("response.created", "response.in_progress") if delta.is_first else ():
            self._emit(kind, response=self.response | {"output": []})
        if delta.logprobs:
            shown = [place not in delta.non_content_indices for place in range(len(delta.logprobs))]
            self._tokens += itertools.compress(delta.tokens, shown)
            self._scores.extend(delta.logprobs, shown)
        if delta.reasoning:
            self._add_text("reasoning", delta.reasoning)
        if delta.text or (choice.finish_reason and not (self._output or delta.tool_calls)):
            self._add_text("message", delta.text)
        for part in delta.tool_calls:
            if part.id:
                self._begin({"type": "function_call", "call_id": part.id, "name": part.name, "arguments": ""})
            if part.arguments and self._open:
                self._open["arguments"] += part.arguments
                self._emit_for_item("response.function_call_arguments.delta", delta=part.arguments)
        if choice.finish_reason:
            self._finish(choice)
        events, self._events = self._events, []
        return events

    def build_final_chunks(self) -> list[Json]:
        self._emit(f"response.{self.response['status']}", response=self.response)
        return self._events

    def build_error_chunk(self, error: ApiError) -> Json:
        self._add_item_logprobs()
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self.build_final_chunks()[-1]

    def _add_text(self, kind: str, text: str) -> None:
        said, name = kind == "message", _TEXT_KINDS[kind]
        if not self._open or self._open["type"] != kind:
            own: Json = {"role": "assistant"} if said else {"summary": []}
            item = self._begin({"type": kind, "content": []} | own)
            item["content"].append({"type": name, "text": ""} | ({"annotations": [], "logprobs": []} if said else {}))
            self._emit_for_item("response.content_part.added", content_index=0, part=copy.deepcopy(item["content"][0]))
            self._item_scores = self._scores_sent
        self._output[-1]["content"][0]["text"] += text
        scores = {"logprobs": self._logprobs(self._scores_sent, len(self._tokens))} if said else {}
        self._emit_for_item(f"response.{name}.delta", content_index=0, delta=text, **scores)
        self._scores_sent = len(self._tokens)

    def _logprobs(self, start: int, end: int) -> object:
        return (
            format_token_logprobs(self.output_processor.vocabulary, self._tokens[start:end], self._scores[start:end])
            if start < end
            else []
        )

    def _add_item_logprobs(self) -> None:
        """Gives the open item the logprobs of all its text, if it is a message."""
        if self._open and self._open["type"] == "message":
            self._open["content"][0]["logprobs"] = self._logprobs(self._item_scores, self._scores_sent)

    def _begin(self, item: Json) -> Json:
        self._end("completed")
        name = make_item_id(_ID_PREFIXES[item["type"]], self.response["id"], len(self._output))
        self._open = item = item | {"id": name, "status": "in_progress"}
        self._output.append(item)
        self._emit("response.output_item.added", output_index=len(self._output) - 1, item=copy.deepcopy(item))
        return item

    def _end(self, status: str) -> None:
        if not (item := self._open):
            return
        if item["type"] == "function_call":
            self._emit_for_item("response.function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            self._add_item_logprobs()
            part = item["content"][0]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit_for_item(f"response.{part['type']}.done", content_index=0, **fields)
            self._emit_for_item("response.content_part.done", content_index=0, part=part)
        item["status"], self._open = status, None
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, choice: ChoiceState) -> None:
        self._end(status := "completed" if choice.finish_reason == "stop" else "incomplete")
        prompt, cached = len(choice.prompt.tokens), choice.start_info.cached_tokens if choice.start_info else 0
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
        self._events.append({"type": kind, "sequence_number": next(self._numbers), **fields})
