"""Chat templates, run in a sandbox with the names that transformers gives them."""

import contextlib
import datetime
import json
import re
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoal.api.errors import ApiError
from shoal.api.protocol.openai import IMAGE_PLACEHOLDER, Conversation
from shoal.api.tokenization.control_tokens import ControlTokenMarker
from shoal.configs.errors import StartupError
from shoal.models.config import ModelConfig
from shoal.models.loading.hub import read_json

_STRAY_TOKEN = uuid.uuid4().hex  # stands for the image token where a message has it as text
_NO_DEFAULT = "{{ raise_exception('it has named templates, and none is named default; start with --chat-template') }}"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Takes the place of Jinja's own filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: dict[str, str],
        image_token: str = "",
        control_tokens: Collection[str] = (),
        tool_use: "ChatTemplate | None" = None,
    ) -> None:
        """`control_tokens` are only text where a message has them. `tool_use` serves the calls that have tools."""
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
        self.source = source
        self.tool_use_template = tool_use or self
        self.variables = jinja2.meta.find_undeclared_variables(sandbox.parse(source))  # those that it reads
        self.source_words = frozenset(re.findall(r"\w+", source))  # among them is each field that it names
        self._special_tokens = special_tokens
        self._image_token = image_token
        control_tokens = set(control_tokens) - {image_token}
        self._marker = ControlTokenMarker(control_tokens) if control_tokens else None
        self._wants_parts = False
        if not self._shows("probe_text"):
            self._wants_parts = bool(image_token) or self._shows([{"type": "text", "text": "probe_text"}])

    def _shows(self, content: object) -> bool:
        with contextlib.suppress(ApiError):
            return "probe_text" in self.render_variables(
                {"messages": [{"role": "user", "content": content}], "tools": []}
            )
        return False

    def render(self, conversation: Conversation, messages: list[dict[str, Any]], names: dict[str, Any]) -> str:
        """`messages` and `names` are the conversation's, as this template takes them."""
        options = conversation.chat_template_kwargs
        content = {key: names[key] for key in ("tools", "documents") if names.get(key)}
        names = names | options | content | {"messages": messages}
        if self._marker:
            names = self._marker.mark(names)
        if not conversation.continue_final_message:
            return self.render_variables(
                names | {"add_generation_prompt": conversation.add_generation_prompt is not False}
            )

        # To continue a message is to cut the text where its content ends, so that place is marked.
        mark = str(uuid.uuid4().int)
        final = names["messages"][-1]
        final["content"] = f"{final['content'] or ''}{mark} "
        text, found, rest = self.render_variables(names | {"add_generation_prompt": False}).rpartition(mark)
        if not found:
            raise ApiError("the model's chat template leaves out the final message, so it cannot be continued")
        # A template that trims the space after the mark would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()

    def render_variables(self, names: dict[str, Any]) -> str:
        """An image comes as a mark in its message's content, and goes out as one."""
        token = self._image_token
        if token or self._wants_parts:
            names = names | {"messages": [self._in_parts(message) for message in names["messages"]]}
        try:
            text = self._template.render({"tools": None, "documents": None} | self._special_tokens | names)
        except Exception as error:  # a template is a program, and these messages made it fail
            raise ApiError(f"the model's chat template refused the messages: {error}", param="messages") from None
        return text.replace(token, IMAGE_PLACEHOLDER).replace(_STRAY_TOKEN, token) if token else text

    def _in_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(content := message.get("content"), str):
            return message
        if self._image_token:
            content = content.replace(self._image_token, _STRAY_TOKEN)
        if not (self._wants_parts or IMAGE_PLACEHOLDER in content):
            return message | {"content": content}
        pieces = filter(None, re.split(f"({IMAGE_PLACEHOLDER})", content)) if content else [""]
        parts = [
            {"type": "image"} if piece == IMAGE_PLACEHOLDER else {"type": "text", "text": piece} for piece in pieces
        ]
        return message | {"content": parts}


def load_chat_template(card: ModelConfig, override: str | None, image_token: str = "") -> ChatTemplate | None:
    sources = {"default": _read_override(override)} if override else _find_sources(card, bool(image_token))

    def compiled(name: str, tool_use: ChatTemplate | None = None) -> ChatTemplate:
        control_tokens = card.loaded_tokenizer.control_tokens.get(name, ())
        source = sources.get(name) or _NO_DEFAULT
        return ChatTemplate(source, card.special_tokens, image_token, control_tokens, tool_use)

    if not any(sources.values()):
        return None
    return compiled("default", compiled("tool_use") if sources.get("tool_use") else None)


def _read_override(name: str) -> str:
    path = Path(name).expanduser()
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"cannot read the chat template {path}: {error}") from None


def _find_sources(card: ModelConfig, sees: bool) -> dict[str, str]:
    """Returns the templates by name. In transformers, a model that `sees` has a processor, whose own comes first."""
    sources = card.loaded_tokenizer.templates
    if sees or not sources:
        for name in ("processor_config.json", "chat_template.json"):
            source = read_json(card.folder / name, required=False).get("chat_template")
            if source and isinstance(source, str):
                return sources | {"default": source}
    return sources
