"""Finds the content of a conversation that a chat template leaves out.

A template is a program, and may pass over anything for any reason. So it is run on a copy of the conversation in which
each piece of content has a number, and a piece has reached the prompt if its number has.
"""

import enum
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal.api.errors import ApiError
from shoal.api.parsers.history import SYSTEM_ROLES, parse_call_arguments
from shoal.api.protocol.openai import CONTENT_FIELDS, IMAGE_PLACEHOLDER, ChatMessage, ChatTool, Conversation, ToolCall

# A label is all digits, which no change of case and no escaping alters.
_LABEL_PREFIX = str(10**17 + secrets.randbelow(10**17))
_LABEL = re.compile(rf"{_LABEL_PREFIX}\d{{8}}")
_DOCUMENT_TEXT_KEYS = {"text", "content", "contents", "snippet"}
TEMPLATE_CONTENT_KEYS = ("documents", "tools")  # the keys of `chat_template_kwargs` that are no options


class ContentKind(enum.Enum):
    """What a piece of content is, which decides what is done if the template drops it."""

    TOOL = enum.auto()
    TOOL_CALL = enum.auto()
    TOOL_RESULT = enum.auto()
    FIRST_SYSTEM = enum.auto()
    LATER_SYSTEM = enum.auto()
    # Templates leave these out on purpose: an assistant's words beside its calls, and a document's title or id.
    OPTIONAL = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class ContentPiece:
    """One labelled piece of a conversation's content."""

    kind: ContentKind
    path: str  # its place in the request body
    description: str = ""  # added to the path in an error message


def find_dropped_content(conversation: Conversation, render: Callable[[Conversation], str]) -> list[ContentPiece]:
    """Returns the pieces that are not in the prompt.

    A template may object to a label, as in a tool's name that it checks. It is then asked about the rest.
    """
    for labels_calls in (True, False):
        labeller = _ContentLabeller(labels_calls)
        try:
            text = render(labeller.label_conversation(conversation))
        except ApiError:
            continue
        shown = set(_LABEL.findall(text))
        return [piece for label, piece in labeller.pieces.items() if label not in shown]
    return []


def reject_dropped_content(dropped: list[ContentPiece]) -> None:
    """Raises ApiError if any dropped piece is not optional."""
    for piece in dropped:
        if piece.kind is not ContentKind.OPTIONAL:
            raise ApiError(
                f"{piece.path}{piece.description} cannot reach the model, since its chat template leaves that out; "
                "move it into a message that the template shows, or remove it",
                param=piece.path,
            )


class _ContentLabeller:
    """Makes labelled copies, and keeps which piece each label stands for."""

    def __init__(self, labels_calls: bool) -> None:
        """Tools and tool calls get labels only with `labels_calls`."""
        self.pieces: dict[str, ContentPiece] = {}
        self._labels_calls = labels_calls

    def label_conversation(self, conversation: Conversation) -> Conversation:
        """Returns a copy of the conversation with a label in each piece of content."""
        options = dict(conversation.chat_template_kwargs)
        if options.get("documents"):
            options["documents"] = self._label_documents(options["documents"], "chat_template_kwargs.documents")
        if isinstance(options.get("tools"), list) and self._labels_calls:
            options["tools"] = [self._label_raw_tool(tool, number) for number, tool in enumerate(options["tools"])]
        changes = {
            "messages": [self._label_message(message, number) for number, message in enumerate(conversation.messages)],
            "documents": conversation.documents and self._label_documents(conversation.documents, "documents"),
            "tools": [self._label_tool(entry, number) for number, entry in enumerate(conversation.offered_tools)],
            "chat_template_kwargs": options,
        }
        return conversation.model_copy(update=changes)

    def _new_label(self, kind: ContentKind, name: str, description: str = "") -> str:
        label = f"{_LABEL_PREFIX}{len(self.pieces):08}"
        self.pieces[label] = ContentPiece(kind, name, description)
        return label

    def _label_tool(self, entry: ChatTool, number: int) -> ChatTool:
        if not self._labels_calls:
            return entry
        name = entry.function.name + self._new_label(ContentKind.TOOL, f"tools.{number}")
        return entry.model_copy(update={"function": entry.function.model_copy(update={"name": name})})

    def _label_raw_tool(self, tool: object, number: int) -> object:
        """Labels the name of a tool in `chat_template_kwargs`, which no schema has read."""
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
            return tool | {"function": self._label_raw_tool(tool["function"], number)}
        if isinstance(tool, dict) and isinstance(tool.get("name"), str):
            return tool | {
                "name": tool["name"] + self._new_label(ContentKind.OTHER, f"chat_template_kwargs.tools.{number}")
            }
        return self._label_document(tool, "chat_template_kwargs.tools", number)

    def _label_message(self, message: ChatMessage, number: int) -> ChatMessage:
        path = f"messages.{number}"
        changes: dict[str, Any] = {}
        content = message.content or ""
        if content.replace(IMAGE_PLACEHOLDER, "").strip():
            changes["content"] = self._label_content(message, number)
        if message.tool_calls and self._labels_calls:
            changes["tool_calls"] = [self._label_call(call, f"{path}.tool_calls") for call in message.tool_calls]
        for key, value in (message.model_extra or {}).items():
            repeats_a_call = key == "function_call" and message.tool_calls  # some clients send both forms
            if value and key in CONTENT_FIELDS and not repeats_a_call:
                changes[key] = _with_label(value, self._new_label(ContentKind.OTHER, f"{path}.{key}"))
        return message.model_copy(update=changes)

    def _label_content(self, message: ChatMessage, number: int) -> str:
        path = f"messages.{number}"
        if message.role == "assistant":  # its own text may hold reasoning, which templates cut out
            if message.tool_calls:
                return self._new_label(ContentKind.OPTIONAL, "messages.content")
            return self._new_label(ContentKind.OTHER, path, " (assistant)")
        kind = ContentKind.TOOL_RESULT if message.role == "tool" else ContentKind.OTHER
        if message.role in SYSTEM_ROLES:
            kind = ContentKind.LATER_SYSTEM if number else ContentKind.FIRST_SYSTEM
        return f"{message.content}{self._new_label(kind, path, f' ({message.role})')}"

    def _label_call(self, call: ToolCall, path: str) -> ToolCall:
        """Labels a call's name and its arguments, since some templates write the call's id in place of its name."""
        label = self._new_label(ContentKind.TOOL_CALL, path)
        given = parse_call_arguments(call.function.arguments or {})
        arguments = dict.fromkeys([*given, label] if isinstance(given, dict) else [label], label)
        function = call.function.model_copy(update={"name": call.function.name + label, "arguments": arguments})
        return call.model_copy(update={"function": function})

    def _label_documents(self, documents: object, path: str) -> object:
        if not isinstance(documents, list):
            return _with_label(documents, self._new_label(ContentKind.OTHER, path))
        return [self._label_document(document, path, number) for number, document in enumerate(documents)]

    def _label_document(self, document: object, path: str, number: int) -> object:
        """Labels each field of a document.

        Only its text must be shown: a field with a known name, or else the longest.
        """
        if not _longest_text(document):
            return document
        if not isinstance(document, dict):
            return _with_label(document, self._new_label(ContentKind.OTHER, f"{path}.{number}"))
        lengths = {key: _longest_text(value) for key, value in document.items()}
        lengths = {key: length for key, length in lengths.items() if length}
        texts = lengths.keys() & _DOCUMENT_TEXT_KEYS or {max(lengths, key=lengths.__getitem__)}
        labelled = dict(document)
        for key in lengths:
            if key in texts:
                label = self._new_label(ContentKind.OTHER, f"{path}.{number}", f" ({key[:60]!r})")
            else:
                label = self._new_label(ContentKind.OPTIONAL, f"{path}.{key}")
            labelled[key] = _with_label(document[key], label)
        return labelled


def _longest_text(value: object) -> int:
    """Returns the length of the longest string in a JSON value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return max(map(_longest_text, value), default=0)
    return len(value) if isinstance(value, str) else 0


def _with_label(value: object, label: str) -> object:
    """Returns a JSON value with the label after each of its strings."""
    if isinstance(value, dict):
        return {key: _with_label(item, label) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_label(item, label) for item in value]
    return value + label if isinstance(value, str) else value
