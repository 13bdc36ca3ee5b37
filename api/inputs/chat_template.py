"""Renders chat templates in a sandbox, with the variables that transformers gives them."""

import contextlib
import datetime
import json
import re
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoal.api.errors import ApiError
from shoal.api.inputs.kimi_tools import kimi_tool_variables
from shoal.api.inputs.template_sources import find_template_sources, read_template_file, read_tokenizer_templates
from shoal.api.protocol.openai import IMAGE_PLACEHOLDER, Conversation
from shoal.api.tokenization.control_tokens import ControlTokenMarker
from shoal.configs.errors import StartupError
from shoal.models.config import ModelConfig
from shoal.models.loading.hub import read_json
from shoal.models.tokenizer import LoadedTokenizer
from shoal.models.tokenizer_conversion import KIMI_TOKENIZER_CLASS

_STRAY_TOKEN = uuid.uuid4().hex  # stands for the image token where a message has it as text
_NO_DEFAULT = "{{ raise_exception('it has named templates, and none is named default; start with --chat-template') }}"


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training, and renders only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    """A compiled Jinja chat template."""

    def __init__(
        self,
        source: str,
        special_tokens: dict[str, str],
        image_token: str = "",
        control_tokens: Collection[str] = (),
        tool_use: "ChatTemplate | None" = None,
        tool_variables: Callable[[Any], dict[str, Any]] | None = None,
    ) -> None:
        """Any of `control_tokens` in a message stays plain text. `tool_use` is the template for chats with tools.

        `tool_variables` turns a chat's tools into variables, where the model's own tokenizer would.
        """
        extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            "raise_exception": _raise_template_error,
            "strftime_now": lambda form: f"{datetime.datetime.now():{form}}",
        }
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is broken at line {error.lineno}: {error.message}") from None
        self.source = source
        self.tool_use_template = tool_use or self
        self.variables = jinja2.meta.find_undeclared_variables(sandbox.parse(source))  # the variables that it reads
        self.source_words = frozenset(re.findall(r"\w+", source))  # includes every message field that it names
        self._special_tokens = special_tokens
        self._image_token = image_token
        self._tool_variables = tool_variables
        control_tokens = set(control_tokens) - {image_token}
        self._marker = ControlTokenMarker(control_tokens) if control_tokens else None
        self._wants_parts = False  # whether it takes a message's content only as a list of parts
        if not self._renders_content("probe_text"):
            self._wants_parts = bool(image_token) or self._renders_content([{"type": "text", "text": "probe_text"}])

    def _renders_content(self, content: object) -> bool:
        with contextlib.suppress(ApiError):
            return "probe_text" in self.render_variables(
                {"messages": [{"role": "user", "content": content}], "tools": []}
            )
        return False

    def render(self, conversation: Conversation, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """Returns a conversation's prompt. `messages` and `variables` come from `adapt_conversation`."""
        options = conversation.chat_template_kwargs
        content = {key: variables[key] for key in ("tools", "documents") if variables.get(key)}
        variables = variables | options | content | {"messages": messages}
        if self._marker:
            variables = self._marker.mark(variables)
        if not conversation.continue_final_message:
            add_generation_prompt = conversation.add_generation_prompt is not False
            return self.render_variables(variables | {"add_generation_prompt": add_generation_prompt})

        # To continue a message is to cut the text where its content ends, so that place is marked.
        mark = str(uuid.uuid4().int)
        final = variables["messages"][-1]
        final["content"] = f"{final['content'] or ''}{mark} "
        text, found, rest = self.render_variables(variables | {"add_generation_prompt": False}).rpartition(mark)
        if not found:
            raise ApiError("the model's chat template leaves out the final message, so it cannot be continued")
        # A template that trims the space after the mark would have trimmed the message's own.
        return text if rest.startswith(" ") else text.rstrip()

    def render_variables(self, variables: dict[str, Any]) -> str:
        """Runs the template on these variables.

        Each image is an `IMAGE_PLACEHOLDER`, in the messages and the result.
        """
        token = self._image_token
        if token or self._wants_parts:
            variables = variables | {"messages": [self._split_into_parts(message) for message in variables["messages"]]}
        if self._tool_variables and variables.get("tools"):
            variables = variables | self._tool_variables(variables["tools"])
        try:
            text = self._template.render({"tools": None, "documents": None} | self._special_tokens | variables)
        except Exception as error:  # a template is a program, and these messages made it fail
            raise ApiError(f"the model's chat template refused the messages: {error}", param="messages") from None
        return text.replace(token, IMAGE_PLACEHOLDER).replace(_STRAY_TOKEN, token) if token else text

    def _split_into_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns the message with its content as a list of parts, if it has images or the template needs that."""
        content = message.get("content")
        if not isinstance(content, str):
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


def load_chat_template(model_config: ModelConfig, override: str | None, image_token: str = "") -> ChatTemplate | None:
    """Returns the template in the file `override`, or else the model's, or None if it has none."""
    return read_chat_template(model_config.folder, model_config.loaded_tokenizer, override, image_token)


def read_chat_template(
    folder: Path, tokenizer: LoadedTokenizer | None, override: str | None, image_token: str = ""
) -> ChatTemplate | None:
    """Does as `load_chat_template` for a folder. Without its tokenizer, the result serves only to detect formats."""
    if override:
        sources = {"default": read_template_file(Path(override).expanduser())}
    else:
        from_tokenizer = tokenizer.templates if tokenizer else read_tokenizer_templates(folder)
        sources = find_template_sources(folder, from_tokenizer, has_vision=bool(image_token))
    if not any(sources.values()):
        return None
    special_tokens = tokenizer.special_tokens if tokenizer else {"bos_token": "", "eos_token": ""}
    tokenizer_class = read_json(folder / "tokenizer_config.json", required=False).get("tokenizer_class")
    tool_variables = kimi_tool_variables if tokenizer_class == KIMI_TOKENIZER_CLASS else None

    def compile_template(name: str, tool_use: ChatTemplate | None = None) -> ChatTemplate:
        control_tokens = tokenizer.control_tokens.get(name, ()) if tokenizer else ()
        source = sources.get(name) or _NO_DEFAULT
        return ChatTemplate(source, special_tokens, image_token, control_tokens, tool_use, tool_variables)

    return compile_template("default", compile_template("tool_use") if sources.get("tool_use") else None)
