"""A conversation in the form that a template takes, with nothing that this one would drop."""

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

_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, answer in this form, with its name and its arguments:
{example}"""


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a template does with tools. What it does not do is written into the messages for it."""

    shows_tools: bool = False
    shows_results: bool = False
    shows_calls: bool = False
    rendered_probe_call: str = ""  # how it writes the probe
    wants_string_arguments: bool = False  # it wants them as JSON text
    empty_content: str | None = ""  # what it wants as the content of a message with only calls
    one_call_per_message: bool = False  # in a message
    bare_tools: bool = False  # it takes a tool that has only a name
    shows_system: bool = False  # in a plain chat
    joins_systems: bool = False  # it would drop this chat's later system messages, which therefore join the first
    folds_system: bool = False  # it would drop this chat's first message, which therefore joins the last user message


def detect_template_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    question = {"role": "user", "content": "a"}
    bare = [{"type": "function", "function": {"name": "probe_text"}}]
    system = {"role": "system", "content": "probe_text"}
    return replace(
        _find_call_habits(template),
        bare_tools="probe_text" in _try(template, [question], bare),
        shows_system="probe_text" in _try(template, [system, question], []),
    )


def _try(template: ChatTemplate, messages: list[Json], tools: list[Json]) -> str:
    with contextlib.suppress(ApiError):
        return template.render_variables({"messages": messages, "tools": tools, "add_generation_prompt": True})
    return ""


def _find_call_habits(template: ChatTemplate) -> TemplateCapabilities:
    name, arguments = PROBE_CALL
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "f", "description": "probe_text", "parameters": parameters}}]
    question = {"role": "user", "content": "a"}
    result = {"role": "tool", "tool_call_id": "a" * 9, "name": name, "content": "probe_result"}

    def render(*messages: Json) -> str:
        return _try(template, list(messages), tools)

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
    conversation: Conversation, habits: TemplateCapabilities, form: ToolCallFormat, source: str
) -> tuple[list[Json], Json]:
    """The messages, and the template's other names."""
    messages: list[Json] = []
    given = _call_by_call(conversation.messages) if habits.one_call_per_message else conversation.messages
    for before, message in zip([None, *given], given, strict=False):
        plain = _adapt(message, habits, form, source)
        if message.role == "tool" and not habits.shows_results:
            plain = {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
            if before and before.role == "tool":  # such templates want the roles to alternate
                plain["content"] = f"{messages.pop()['content']}\n{plain['content']}"
        messages.append(plain)
    if habits.joins_systems:
        messages = _with_one_system(messages)
    if habits.folds_system:
        messages = _with_system_in_question(messages)

    names: Json = {} if conversation.documents is None else {"documents": conversation.documents}
    if conversation.reasoning_effort:
        names["reasoning_effort"] = conversation.reasoning_effort
        names["enable_thinking"] = conversation.reasoning_effort != "none"
    tools = conversation.offered_tools
    if tools and habits.shows_tools:
        names["tools"] = [entry.to_template_dict(filled=not habits.bare_tools) for entry in tools]
    elif tools:
        listed = "\n".join(to_json(entry.function.to_dict_with_defaults()) for entry in tools)
        text = _INSTRUCTIONS.format(tools=listed, example=form.write([("NAME", {"PARAMETER": "VALUE"})]))
        first = messages[0]
        parts = (first["content"], text) if first["role"] == "system" else (text, first["content"])
        first["content"] = "\n\n".join(filter(None, parts))
    return messages, names


def _with_one_system(messages: list[Json]) -> list[Json]:
    """Returns the messages with all system messages as one, at the start."""
    systems = [message for message in messages if message["role"] in SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
    text = "\n\n".join(message["content"] for message in systems)
    return [systems[0] | {"role": "system", "content": text}, *others]


def _with_system_in_question(messages: list[Json]) -> list[Json]:
    """Returns the messages with the text of the first at the start of the last user message, if there is one."""
    system, *others = messages
    for message in reversed(others):
        if message["role"] == "user":
            message["content"] = f"{system['content']}\n\n{message['content']}"
            return others
    return messages


def _call_by_call(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Each further call of a message becomes a message of its own, just before its result."""
    split: list[ChatMessage] = []
    waiting: dict[object, ChatMessage] = {}
    for message in messages:
        if message.role != "tool":
            split += waiting.values()
            waiting = {}
        elif later := waiting.pop(str(getattr(message, "tool_call_id", None)), None):
            split.append(later)
        for number, call in enumerate((message.tool_calls or [])[1:]):
            waiting[number if not call.id or call.id in waiting else call.id] = ChatMessage(
                role="assistant", tool_calls=[call]
            )
        split.append(
            message.model_copy(update={"tool_calls": message.tool_calls[:1]}) if message.tool_calls else message
        )
    return [*split, *waiting.values()]


def _adapt(message: ChatMessage, habits: TemplateCapabilities, form: ToolCallFormat, source: str) -> Json:
    plain: Json = message.model_dump(exclude_none=True) | {"content": message.content or ""}
    if message.role == "developer" and "developer" not in source:
        plain["role"] = "system"
    if isinstance(plain.get("tool_call_id"), str):
        plain["tool_call_id"] = form.normalize_call_id(plain["tool_call_id"])
    if isinstance(plain.get("refusal"), str):  # a reply has it in place of content
        plain["content"] = "\n".join(filter(None, [plain["content"], plain.pop("refusal")]))
    if reasoning := next(filter(None, map(plain.get, REASONING_FIELDS)), None):
        plain["reasoning_content"] = reasoning
        # gpt-oss's template refuses calls that have both content and `thinking`.
        if not (message.content and message.tool_calls and form is HARMONY_TOOL_CALLS):
            plain.setdefault("thinking", reasoning)
    calls = plain.pop("tool_calls", [])
    for call in calls:
        call["id"] = form.normalize_call_id(call.get("id", ""))
        call["function"]["arguments"] = parse_call_arguments(call["function"].get("arguments") or {})
    if calls and habits.shows_calls:
        plain |= {"tool_calls": calls, "content": plain["content"] or habits.empty_content}
        for function in (call["function"] for call in calls if habits.wants_string_arguments):
            function["arguments"] = to_json(function["arguments"])
    elif calls:
        written = form.write((call["function"]["name"], call["function"]["arguments"]) for call in calls)
        plain["content"] = "\n".join(filter(None, [plain["content"], written]))
    return plain


def parse_call_arguments(arguments: str | Json) -> object:
    try:
        return msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError):
        return arguments  # a model wrote it, and it need not be JSON
