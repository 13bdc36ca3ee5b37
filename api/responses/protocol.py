"""The body of a Responses request, and its conversion to a chat."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from shoal.api.errors import ApiError, quote_for_error
from shoal.api.protocol.openai import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatBody,
    FunctionDefinition,
    ModelScopedBody,
    NonNegativeInt64,
    NumTopLogprobs,
    ReasoningEffort,
    StrictSchema,
    reject_unread_content,
)
from shoal.api.serialization.validation import validate_body

Json = dict[str, Any]

# The fields of a chat that mean the same here.
_SHARED_NAMES = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
}
_SHARED_NAMES |= {"repetition_penalty", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"}
_SHARED_NAMES |= {
    "priority",
    "timeout",
    "cache_salt",
    "lora_path",
    "user",
    "chat_template_kwargs",
    "structured_outputs",
}
_SHARED_NAMES |= {"prompt_cache_retention", "weight_version"}
_SHARED_NAMES |= {"logits_processors", "prompt_cache_key", "safety_identifier", "service_tier", "stream_options"}
SHARED_CHAT_FIELDS = {name: ChatBody.model_fields[name] for name in sorted(_SHARED_NAMES)}


class _LenientModel(BaseModel):
    """A schema that ignores unknown fields unless they hold content, since clients send whole output items back."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_content(cls, value: object) -> object:
        reject_unread_content(value, cls.model_fields)
        return value


class InputTextPart(_LenientModel):
    """A text part of an input item."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class InputImagePart(_LenientModel):
    """An image part of an input message."""

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "high", "low"] | None = None


_TEXT_AS_PARTS = BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)
InputTextParts = Annotated[list[InputTextPart], _TEXT_AS_PARTS]


class _InputItemBase(_LenientModel):
    """The field that all input items share."""

    id: str | None = Field(None, max_length=256)


class MessageItem(_InputItemBase):
    """A message in the input."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Annotated[InputTextPart | InputImagePart, Field(discriminator="type")]], _TEXT_AS_PARTS]


class FunctionCallItem(_InputItemBase):
    """An earlier tool call in the input."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutputItem(_InputItemBase):
    """The result of a tool call."""

    type: Literal["function_call_output"]
    call_id: str
    output: InputTextParts


class ReasoningItem(_InputItemBase):
    """The model's earlier reasoning."""

    type: Literal["reasoning"]
    content: InputTextParts | None = None


class ItemReference(_InputItemBase):
    """A reference to a stored item, by its id."""

    type: Literal["item_reference"]
    id: str


def _add_implied_type(item: object) -> object:
    implied = "message" if isinstance(item, dict) and "role" in item else "item_reference"
    return item | {"type": item.get("type") or implied} if isinstance(item, dict) else item


InputItem = Annotated[
    MessageItem | FunctionCallItem | FunctionCallOutputItem | ReasoningItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_add_implied_type),
]
InputItems = Annotated[
    list[InputItem],
    Field(max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
]


class ResponsesFunctionTool(FunctionDefinition):
    """A function that the model may call."""

    type: Literal["function"]


class ResponsesToolChoice(StrictSchema):
    """A `tool_choice` that names one function."""

    type: Literal["function"]
    name: str


class ResponsesAllowedTools(StrictSchema):
    """A `tool_choice` that limits the calls to some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ResponsesToolChoice]


class ResponsesTextFormat(StrictSchema):
    """The `text.format` field, which is a chat's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    given: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponsesTextOptions(StrictSchema):
    """The `text` field."""

    format: ResponsesTextFormat = ResponsesTextFormat()
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class ResponsesReasoningOptions(StrictSchema):
    """The `reasoning` field."""

    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # has no effect: the reasoning is returned whole


def _check_only_functions(tools: object) -> object:
    if not isinstance(tools, list):
        return tools
    for tool in tools:
        if isinstance(tool, dict) and tool.get("type") != "function":
            raise ValueError(f"a tool of type {quote_for_error(tool.get('type'))} is not supported; only functions are")
    return tools


class ResponsesBody(ModelScopedBody):
    """The body of `/v1/responses`, without the fields that it shares with a chat."""

    input: InputItems = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: NonNegativeInt64 | None = None
    tools: Annotated[
        list[ResponsesFunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(_check_only_functions)
    ] = Field([])
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice | ResponsesAllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: ResponsesTextOptions = ResponsesTextOptions()
    reasoning: ResponsesReasoningOptions = ResponsesReasoningOptions()
    top_logprobs: NumTopLogprobs = 0
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field([])
    stream: bool = False
    store: bool = True
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    max_tool_calls: NonNegativeInt64 | None = None  # limits built-in tools, of which there are none
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"


class _InputItemList(BaseModel):
    """Validates a whole conversation's items."""

    items: list[InputItem]


def parse_responses_body(content: Json) -> tuple[ResponsesBody, Json]:
    """Returns the validated body, and the fields that go to the chat as they are."""
    shared = {key: value for key, value in content.items() if key in SHARED_CHAT_FIELDS}
    return validate_body(ResponsesBody, {key: value for key, value in content.items() if key not in shared}), shared


def to_chat_body(body: ResponsesBody, items: list[Json]) -> Json:
    """Returns the equivalent chat body. `items` are the whole conversation, with references resolved."""
    if not items:
        raise ApiError("input is empty", param="input")
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice: Any = body.tool_choice
    if isinstance(choice, ResponsesToolChoice):
        choice = {"function": {"name": choice.name}}
    elif isinstance(choice, ResponsesAllowedTools):
        allowed = [{"function": {"name": tool.name}} for tool in choice.tools]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
    text_format = body.text.format
    if text_format.type == "json_schema" and text_format.given is None:
        raise ApiError("text.format of type json_schema needs a schema", param="text.format")
    return body.model_dump(include={"model", "stream", "parallel_tool_calls", "top_logprobs"}) | {
        "messages": system + _to_chat_messages(validate_body(_InputItemList, {"items": items}).items),
        "max_tokens": body.max_output_tokens,
        "tools": [{"function": tool.model_dump(exclude={"type"}, exclude_unset=True)} for tool in body.tools],
        "tool_choice": choice,
        "response_format": {"type": text_format.type, "json_schema": {"schema": text_format.given or {}}},
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
    }


def _to_chat_messages(items: list[InputItem]) -> list[Json]:
    """Converts items to chat messages. An assistant's adjacent reasoning, text and calls become one message."""
    messages: list[Json] = []
    names: dict[str, str] = {}

    def assistant_message(*unset: str) -> Json:
        """Returns the last message if it is the assistant's and has none of those fields, or else starts one."""
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in unset):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if isinstance(item, ReasoningItem):
            assistant_message("reasoning_content", "content", "tool_calls")["reasoning_content"] = _join_text(
                item.content or []
            )
        elif isinstance(item, FunctionCallItem):
            names[item.call_id] = item.name
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            assistant_message().setdefault("tool_calls", []).append(call)
        elif isinstance(item, FunctionCallOutputItem):
            if item.call_id not in names:
                raise ApiError(
                    f"no function_call before its output has the call_id {quote_for_error(item.call_id)}", param="input"
                )
            call_fields = {"tool_call_id": item.call_id, "name": names[item.call_id]}
            messages.append({"role": "tool", "content": _join_text(item.output)} | call_fields)
        elif isinstance(item, MessageItem) and item.role == "assistant":
            assistant_message("content")["content"] = list(map(_as_chat_part, item.content))
        elif isinstance(item, MessageItem):
            messages.append({"role": item.role, "content": list(map(_as_chat_part, item.content))})
    return messages


def _as_chat_part(part: InputTextPart | InputImagePart) -> object:
    if isinstance(part, InputTextPart):
        return part.text
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}


def _join_text(parts: list[InputTextPart]) -> str:
    return "\n".join(part.text for part in parts)


def to_stored_item(item: InputItem, fallback_id: str) -> Json:
    """Returns an input item as it is stored, and as `/input_items` lists it."""
    stored: Json = item.model_dump(exclude_none=True) | {"id": item.id or fallback_id}
    if isinstance(item, MessageItem):
        is_assistant = item.role == "assistant"
        kind: Json = {"type": "output_text", "annotations": []} if is_assistant else {"type": "input_text"}
        stored |= {
            "content": [part | kind if "text" in part else part for part in stored["content"]],
            "status": "completed",
        }
    elif isinstance(item, FunctionCallOutputItem):
        stored["output"] = _join_text(item.output)
    elif isinstance(item, ReasoningItem):
        stored["summary"] = []
    return stored
