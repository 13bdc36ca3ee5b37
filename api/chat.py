"""Chat templates, run in a sandbox with the names that transformers gives them."""

import datetime
import json
import uuid
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoal.api.errors import ApiError
from shoal.api.schemas import Conversation, Message
from shoal.configs.engine import StartupError
from shoal.models.card import ModelCard
from shoal.models.hub import read_json


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: f"{datetime.datetime.now():{form}}",
        }
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is broken at line {error.lineno}: {error.message}") from None
        self._source, self._special_tokens = source, special_tokens

    def render(self, conversation: Conversation) -> str:
        messages = [self._adapt(message) for message in conversation.messages]
        # To continue a message is to cut the text where its content ends, so that place is marked.
        mark = uuid.uuid4().hex if conversation.continue_final_message else ""
        messages[-1]["content"] += mark
        ours = {
            "messages": messages,
            "add_generation_prompt": not mark and conversation.add_generation_prompt is not False,
        }
        names = {"tools": None, "documents": None} | conversation.chat_template_kwargs | self._special_tokens | ours
        try:
            text = self._template.render(names)
        except Exception as error:  # a template is a program, and these messages made it fail
            raise ApiError(f"the model's chat template refused the messages: {error}", param="messages") from None
        if mark not in text:
            raise ApiError("the model's chat template leaves out the final message, so it cannot be continued")
        return text[: text.rindex(mark)]

    def _adapt(self, message: Message) -> dict[str, Any]:
        """In the form that templates expect, and with nothing that this one would drop."""
        plain: dict[str, Any] = message.model_dump(exclude_none=True) | {"content": message.content or ""}
        if message.role == "developer" and "developer" not in self._source:
            plain["role"] = "system"
        calls = plain.pop("tool_calls", [])
        for call in calls:
            call["function"]["arguments"] = _as_object(call["function"].get("arguments") or {})
        if calls and "tool_calls" in self._source:
            plain["tool_calls"] = calls
        elif calls:
            plain["content"] = "\n".join(filter(None, [plain["content"], *(_to_json(c["function"]) for c in calls)]))
        return plain


def _as_object(arguments: str | dict[str, Any]) -> object:
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        _to_json(parsed).encode()  # an escaped lone surrogate is JSON, but no text
        return parsed
    except (ValueError, RecursionError):
        return arguments  # a model wrote it, and it need not be JSON


def load_template(card: ModelCard, override: str | None) -> ChatTemplate | None:
    path = Path(override).expanduser() if override else card.folder / "chat_template.jinja"
    if override or path.exists():
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"cannot read the chat template {path}: {error}") from None
    else:
        source = read_json(card.folder / "tokenizer_config.json", required=False).get("chat_template") or ""
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), "")
    return ChatTemplate(source, card.special_tokens) if source else None
