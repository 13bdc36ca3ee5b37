"""Adapts a conversation to what a chat template can render, so that the template drops nothing."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from shoal.api.errors import ApiError
from shoal.api.inputs.chat_template import ChatTemplate
from shoal.api.parsers.call_syntax import to_json
from shoal.api.parsers.formats import HARMONY_TOOL_CALLS, ToolCallFormat
from shoal.api.protocol.openai import REASONING_FIELDS, ChatMessage, Conversation

Json = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
PROBE_CALL = ("probe_function", {"probe_key": 271828})
NO_THINKING_VARIABLES = {"thinking": False, "thinking_mode": "disabled"}  # Kimi's and MiniMax's `enable_thinking`

_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, answer in this form, with its name and its arguments:
{example}"""


@dataclass(frozen=True)
class TemplateCapabilities:
    """Records how a template handles tools and system messages.

    What it cannot render is written into the messages' text for it.
    """

    shows_tools: bool = False
    shows_results: bool = False
    shows_calls: bool = False
    rendered_probe_call: str = ""  # its rendering of `PROBE_CALL`
    wants_string_arguments: bool = False  # it takes a call's arguments as JSON text
    empty_content: str | None = ""  # the content that it needs in a message with only calls
    one_call_per_message: bool = False
    accepts_bare_tools: bool = False  # it takes a tool that has only a name
    shows_system: bool = False  # it renders a system message in a plain chat
    merges_system_messages: bool = (
        False  # it would drop this chat's later system messages, which therefore join the first
    )
    folds_system_into_user: bool = (
        False  # it would drop this chat's first message, which therefore joins the last user message
    )


def detect_template_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    """Finds a template's capabilities by rendering sample conversations."""
    question = {"role": "user", "content": "a"}
    bare = [{"type": "function", "function": {"name": "probe_text"}}]
    system = {"role": "system", "content": "probe_text"}
    return replace(
        _detect_call_capabilities(template),
        accepts_bare_tools="probe_text" in _try_render(template, [question], bare),
        shows_system="probe_text" in _try_render(template, [system, question], []),
    )


def _try_render(template: ChatTemplate, messages: list[Json], tools: list[Json]) -> str:
    with contextlib.suppress(ApiError):
        return template.render_variables({"messages": messages, "tools": tools, "add_generation_prompt": True})
    return ""


def _detect_call_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    name, arguments = PROBE_CALL
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "f", "description": "probe_text", "parameters": parameters}}]
    question = {"role": "user", "content": "a"}
    result = {"role": "tool", "tool_call_id": "a" * 9, "name": name, "content": "probe_result"}

    def render(*messages: Json) -> str:
        return _try_render(template, list(messages), tools)

    shows_tools = "probe_text" in render(question)
    for as_text, content in itertools.product((False, True), ("", None)):
        function = {"name": name, "arguments": to_json(arguments) if as_text else arguments}
        calls = [{"id": "a" * 9, "type": "function", "function": function}]
        text = render(question, {"role": "assistant", "content": content, "tool_calls": calls}, result)
        if "probe_key" in text and to_json(arguments).replace('"', "'") not in text:
            twice = render(question, {"role": "assistant", "content": content, "tool_calls": calls * 2}, result, result)
            one_call = twice.count("probe_key") < 2
            return TemplateCapabilities(shows_tools, "probe_result" in text, True, text, as_text, content, one_call)
    shows_results = "probe_result" in render(question, {"role": "assistant", "content": "b"}, result)
    return TemplateCapabilities(shows_tools, shows_results, "tool_calls" in template.source)


def adapt_conversation(
    conversation: Conversation, capabilities: TemplateCapabilities, call_format: ToolCallFormat, source: str
) -> tuple[list[Json], Json]:
    """Returns the messages for a template, and its other variables. `source` is the template's text."""
    messages: list[Json] = []
    given = _split_parallel_calls(conversation.messages) if capabilities.one_call_per_message else conversation.messages
    for previous, message in zip([None, *given], given, strict=False):
        adapted = _adapt_message(message, capabilities, call_format, source)
        if message.role == "tool" and not capabilities.shows_results:
            adapted = {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
            if previous and previous.role == "tool":  # such templates want the roles to alternate
                adapted["content"] = f"{messages.pop()['content']}\n{adapted['content']}"
        messages.append(adapted)
    if capabilities.merges_system_messages:
        messages = _merge_system_messages(messages)
    if capabilities.folds_system_into_user:
        messages = _fold_system_into_user(messages)

    variables: Json = {} if conversation.documents is None else {"documents": conversation.documents}
    if conversation.reasoning_effort:
        variables["reasoning_effort"] = conversation.reasoning_effort
        variables["enable_thinking"] = conversation.reasoning_effort != "none"
    if conversation.reasoning_effort == "none":
        variables |= NO_THINKING_VARIABLES
    tools = conversation.offered_tools
    if tools and capabilities.shows_tools:
        variables["tools"] = [entry.to_template_dict(filled=not capabilities.accepts_bare_tools) for entry in tools]
    elif tools:
        listed = "\n".join(to_json(entry.function.to_dict_with_defaults()) for entry in tools)
        text = _TOOL_INSTRUCTIONS.format(tools=listed, example=call_format.write([("NAME", {"PARAMETER": "VALUE"})]))
        first = messages[0]
        parts = (first["content"], text) if first["role"] == "system" else (text, first["content"])
        first["content"] = "\n\n".join(filter(None, parts))
    return messages, variables


def _merge_system_messages(messages: list[Json]) -> list[Json]:
    """Returns the messages with all system messages as one, at the start."""
    systems = [message for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    text = "\n\n".join(message["content"] for message in systems)
    return [systems[0] | {"role": "system", "content": text}, *others]


def _fold_system_into_user(messages: list[Json]) -> list[Json]:
    """Returns the messages with the text of the first at the start of the last user message, if there is one."""
    system, *others = messages
    for message in reversed(others):
        if message["role"] == "user":
            message["content"] = f"{system['content']}\n\n{message['content']}"
            return others
    return messages


def _split_parallel_calls(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Makes each further call of a message a message of its own, just before its result."""
    split: list[ChatMessage] = []
    waiting: dict[object, ChatMessage] = {}
    for message in messages:
        if message.role != "tool":
            split += waiting.values()
            waiting = {}
        elif later := waiting.pop(str(getattr(message, "tool_call_id", None)), None):
            split.append(later)
        for number, call in enumerate((message.tool_calls or [])[1:]):
            key = number if not call.id or call.id in waiting else call.id
            waiting[key] = ChatMessage(role="assistant", tool_calls=[call])
        if message.tool_calls:
            split.append(message.model_copy(update={"tool_calls": message.tool_calls[:1]}))
        else:
            split.append(message)
    return [*split, *waiting.values()]


def _adapt_message(
    message: ChatMessage, capabilities: TemplateCapabilities, call_format: ToolCallFormat, source: str
) -> Json:
    adapted: Json = message.model_dump(exclude_none=True) | {"content": message.content or ""}
    if message.role == "developer" and "developer" not in source:
        adapted["role"] = "system"
    if isinstance(adapted.get("tool_call_id"), str):
        adapted["tool_call_id"] = call_format.normalize_call_id(adapted["tool_call_id"])
    if isinstance(adapted.get("refusal"), str):  # a reply has it in place of content
        adapted["content"] = "\n".join(filter(None, [adapted["content"], adapted.pop("refusal")]))
    if reasoning := next(filter(None, map(adapted.get, REASONING_FIELDS)), None):
        adapted["reasoning_content"] = reasoning
        # gpt-oss's template refuses calls that have both content and `thinking`.
        if not (message.content and message.tool_calls and call_format is HARMONY_TOOL_CALLS):
            adapted.setdefault("thinking", reasoning)
    calls = adapted.pop("tool_calls", [])
    for call in calls:
        call["id"] = call_format.normalize_call_id(call.get("id", ""))
        call["function"]["arguments"] = parse_call_arguments(call["function"].get("arguments") or {})
    if calls and capabilities.shows_calls:
        adapted |= {"tool_calls": calls, "content": adapted["content"] or capabilities.empty_content}
        if capabilities.wants_string_arguments:
            for call in calls:
                call["function"]["arguments"] = to_json(call["function"]["arguments"])
    elif calls:
        written = call_format.write((call["function"]["name"], call["function"]["arguments"]) for call in calls)
        adapted["content"] = "\n".join(filter(None, [adapted["content"], written]))
    return adapted


def parse_call_arguments(arguments: str | Json) -> object:
    """Returns a call's arguments decoded, or unchanged if they are not JSON text."""
    try:
        return msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError):
        return arguments  # a model wrote it, and it need not be JSON
