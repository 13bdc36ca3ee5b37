"""Chat templates, run in a sandbox with the names that transformers gives them."""

import contextlib
import datetime
import json
import re
import uuid
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoal.api.errors import ApiError
from shoal.api.schemas import IMAGE_MARK, Conversation
from shoal.configs.errors import StartupError
from shoal.models.card import ModelCard
from shoal.models.hub import read_json

_STRAY_TOKEN = uuid.uuid4().hex  # stands for the image token where a message has it as text
_PROBE = {"role": "user", "content": "probe_text"}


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
    def __init__(self, source: str, special_tokens: dict[str, str], image_token: str = "") -> None:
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
        self.source, self._special_tokens, self._image_token = source, special_tokens, image_token
        self._wants_parts, shown = False, ""
        with contextlib.suppress(ApiError):
            shown = self.run({"messages": [_PROBE]})
        self._wants_parts = "probe_text" not in shown

    def render(self, conversation: Conversation, messages: list[dict[str, Any]], names: dict[str, Any]) -> str:
        """`messages` and `names` are the conversation's, as this template takes them."""
        # To continue a message is to cut the text where its content ends, so that place is marked.
        mark = uuid.uuid4().hex if conversation.continue_final_message else ""
        if mark:
            messages[-1]["content"] = (messages[-1]["content"] or "") + mark
        ours = {
            "messages": messages,
            "add_generation_prompt": not mark and conversation.add_generation_prompt is not False,
        }
        tools = {"tools": names["tools"]} if "tools" in names else {}
        text = self.run(names | conversation.chat_template_kwargs | tools | ours)
        if mark not in text:
            raise ApiError("the model's chat template leaves out the final message, so it cannot be continued")
        return text[: text.rindex(mark)]

    def run(self, names: dict[str, Any]) -> str:
        """An image comes as a mark in its message's content, and goes out as one."""
        if token := self._image_token:
            names = names | {"messages": [self._in_parts(message) for message in names["messages"]]}
        try:
            text = self._template.render({"tools": None, "documents": None} | names | self._special_tokens)
        except Exception as error:  # a template is a program, and these messages made it fail
            raise ApiError(f"the model's chat template refused the messages: {error}", param="messages") from None
        return text.replace(token, IMAGE_MARK).replace(_STRAY_TOKEN, token) if token else text

    def _in_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(content := message.get("content"), str):
            return message
        content = content.replace(self._image_token, _STRAY_TOKEN)
        if not (self._wants_parts or IMAGE_MARK in content):
            return message | {"content": content}
        pieces = filter(None, re.split(f"({IMAGE_MARK})", content)) if content else [""]
        parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
        return message | {"content": parts}


def load_template(card: ModelCard, override: str | None, image_token: str = "") -> ChatTemplate | None:
    path = Path(override).expanduser() if override else card.folder / "chat_template.jinja"
    if override or path.exists():
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"cannot read the chat template {path}: {error}") from None
    else:
        names = ["chat_template.json"] * bool(image_token) + ["tokenizer_config.json"]  # the first is a processor's
        files = (read_json(card.folder / name, required=False) for name in names)
        source = next(filter(None, (file.get("chat_template") for file in files)), "")
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), "")
    return ChatTemplate(source, card.special_tokens, image_token) if source else None
