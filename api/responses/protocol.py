"""A request, and the chat that it stands for."""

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

# Those of a chat's fields that mean the same here.
_SHARED = {"temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias"}
_SHARED |= {"repetition_penalty", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"}
_SHARED |= {"priority", "timeout", "cache_salt", "lora_path", "user", "chat_template_kwargs", "structured_outputs"}
_SHARED |= {"prompt_cache_retention"}
_SHARED |= {"logits_processors", "prompt_cache_key", "safety_identifier", "service_tier", "stream_options"}
SHARED_CHAT_FIELDS = {name: ChatBody.model_fields[name] for name in sorted(_SHARED)}


class _LenientModel(BaseModel):
    """Clients send whole output items back, so other fields are passed over, unless they hold content."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_content(cls, value: object) -> object:
        reject_unread_content(value, cls.model_fields)
        return value


class InputTextPart(_LenientModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class InputImagePart(_LenientModel):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "high", "low"] | None = None


_LISTED = BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)
InputTextParts = Annotated[list[InputTextPart], _LISTED]


class _InputItemBase(_LenientModel):
    id: str | None = Field(None, max_length=256)


class MessageItem(_InputItemBase):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Annotated[InputTextPart | InputImagePart, Field(discriminator="type")]], _LISTED]


class FunctionCallItem(_InputItemBase):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutputItem(_InputItemBase):
    type: Literal["function_call_output"]
    call_id: str
    output: InputTextParts


class ReasoningItem(_InputItemBase):
    type: Literal["reasoning"]
    content: InputTextParts | None = None


class ItemReference(_InputItemBase):
    type: Literal["item_reference"]
    id: str


def _typed(item: object) -> object:
    implied = "message" if isinstance(item, dict) and "role" in item else "item_reference"
    return item | {"type": item.get("type") or implied} if isinstance(item, dict) else item


InputItem = Annotated[
    MessageItem | FunctionCallItem | FunctionCallOutputItem | ReasoningItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
InputItems = Annotated[
    list[InputItem],
    Field(max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
]


class ResponsesFunctionTool(FunctionDefinition):
    type: Literal["function"]


class ResponsesToolChoice(StrictSchema):
    type: Literal["function"]
    name: str


class ResponsesAllowedTools(StrictSchema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ResponsesToolChoice]


class ResponsesTextFormat(StrictSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    given: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponsesTextOptions(StrictSchema):
    format: ResponsesTextFormat = ResponsesTextFormat()
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class ResponsesReasoningOptions(StrictSchema):
    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # a hint: the reasoning comes whole


def _only_functions(tools: object) -> object:
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and tool.get("type") != "function":
            raise ValueError(f"a tool of type {quote_for_error(tool.get('type'))} is not supported; only functions are")
    return tools


class ResponsesBody(ModelScopedBody):
    input: InputItems = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: NonNegativeInt64 | None = None
    tools: Annotated[
        list[ResponsesFunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(_only_functions)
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
    max_tool_calls: NonNegativeInt64 | None = None  # of built-in tools, and there are none
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"


class _InputItemList(BaseModel):
    items: list[InputItem]


def parse_responses_body(content: Json) -> tuple[ResponsesBody, Json]:
    """With the fields that go to the chat as they are."""
    shared = {key: value for key, value in content.items() if key in SHARED_CHAT_FIELDS}
    return validate_body(ResponsesBody, {key: value for key, value in content.items() if key not in shared}), shared


def to_chat_body(body: ResponsesBody, items: list[Json]) -> Json:
    """`items` are the whole conversation, with no references."""
    if not items:
        raise ApiError("input is empty", param="input")
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice: Any = body.tool_choice
    if isinstance(choice, ResponsesToolChoice):
        choice = {"function": {"name": choice.name}}
    elif isinstance(choice, ResponsesAllowedTools):
        allowed = [{"function": {"name": tool.name}} for tool in choice.tools]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
    form = body.text.format
    if form.type == "json_schema" and form.given is None:
        raise ApiError("text.format of type json_schema needs a schema", param="text.format")
    return body.model_dump(include={"model", "stream", "parallel_tool_calls", "top_logprobs"}) | {
        "messages": system + _messages(validate_body(_InputItemList, {"items": items}).items),
        "max_tokens": body.max_output_tokens,
        "tools": [{"function": tool.model_dump(exclude={"type"}, exclude_unset=True)} for tool in body.tools],
        "tool_choice": choice,
        "response_format": {"type": form.type, "json_schema": {"schema": form.given or {}}},
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
    }


def _messages(items: list[InputItem]) -> list[Json]:
    """An assistant's reasoning, text and calls are one message."""
    messages: list[Json] = []
    names: dict[str, str] = {}

    def assistant(*unset: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in unset):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if isinstance(item, ReasoningItem):
            assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = _text(item.content or [])
        elif isinstance(item, FunctionCallItem):
            names[item.call_id] = item.name
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            assistant().setdefault("tool_calls", []).append(call)
        elif isinstance(item, FunctionCallOutputItem):
            if item.call_id not in names:
                raise ApiError(
                    f"no function_call before its output has the call_id {quote_for_error(item.call_id)}", param="input"
                )
            about = {"tool_call_id": item.call_id, "name": names[item.call_id]}
            messages.append({"role": "tool", "content": _text(item.output)} | about)
        elif isinstance(item, MessageItem) and item.role == "assistant":
            assistant("content")["content"] = list(map(_as_chat_part, item.content))
        elif isinstance(item, MessageItem):
            messages.append({"role": item.role, "content": list(map(_as_chat_part, item.content))})
    return messages


def _as_chat_part(part: InputTextPart | InputImagePart) -> object:
    if isinstance(part, InputTextPart):
        return part.text
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}


def _text(parts: list[InputTextPart]) -> str:
    return "\n".join(part.text for part in parts)


def to_stored_item(item: InputItem, fallback_id: str) -> Json:
    """As /input_items lists it."""
    stored: Json = item.model_dump(exclude_none=True) | {"id": item.id or fallback_id}
    if isinstance(item, MessageItem):
        said = item.role == "assistant"
        kind: Json = {"type": "output_text", "annotations": []} if said else {"type": "input_text"}
        stored |= {
            "content": [part | kind if "text" in part else part for part in stored["content"]],
            "status": "completed",
        }
    elif isinstance(item, FunctionCallOutputItem):
        stored["output"] = _text(item.output)
    elif isinstance(item, ReasoningItem):
        stored["summary"] = []
    return stored
