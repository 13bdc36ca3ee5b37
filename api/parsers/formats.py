"""The formats of tool calls and reasoning, under the names that --tool-call-parser and --reasoning-parser take."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from shoal.api.parsers.call_syntax import (
    CallSyntax,
    JsonObjectSyntax,
    KeyValueSyntax,
    NameThenJsonSyntax,
    TypedKeyValueSyntax,
)
from shoal.api.parsers.cursor import MINIMAX_TOKEN, split_literal
from shoal.api.parsers.gemma4_syntax import Gemma4Syntax
from shoal.api.parsers.grammar_builder import DSML_TOKEN
from shoal.api.parsers.minimax_m3_syntax import MiniMaxM3Syntax


class ParserNames(NamedTuple):
    """The values of --tool-call-parser and --reasoning-parser that a model would be served with."""

    tool_call: str | None = None
    reasoning: str | None = None


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes its tool calls.

    A reply has `opening`, then calls with `separator` between them, then `closing`. Each call is `call_prefix`, a body
    in the `syntax`, and `call_suffix`.
    """

    syntax: CallSyntax
    call_prefix: str = ""
    call_suffix: str = ""
    opening: str = ""
    separator: str | None = ""  # None if a reply has at most one call
    closing: str = ""
    other_openings: tuple[str, ...] = ()  # variants of `opening` that models also write
    short_call_prefix: str = ""  # what is left of `call_prefix` when a model omits its first tag
    short_ids: bool = False  # its templates take only ids of nine letters and digits
    leading_space: str = ""  # what the model writes before `opening`, even with no content before it
    stray_tags: tuple[str, ...] = ()  # tags that models may put around calls or text, and that mean nothing

    @property
    def first_call_prefix(self) -> str:
        """All the text before the first call's body."""
        return self.opening + self.call_prefix

    @property
    def sample(self) -> str:
        """A text that holds every tag of the format."""
        id_tag = self.syntax.id_tag if isinstance(self.syntax, NameThenJsonSyntax) else ""
        return "".join([self.write([("f", {"a": 1, "b": "c"})] * 2), *self.other_openings, *self.stray_tags, id_tag])

    @property
    def triggers(self) -> list[str]:
        """The tags that show a call anywhere in a text."""
        return list(filter(None, map(self.find_trigger, (self.first_call_prefix, *self.other_openings))))

    @property
    def unmarked_prefixes(self) -> list[str]:
        """The ways in which a call begins when it has no trigger."""
        if not self.first_call_prefix:
            return ['{"name"', '{"type"']
        return [start for start in (self.first_call_prefix, *self.other_openings) if not self.find_trigger(start)]

    @staticmethod
    def find_trigger(start: str) -> str:
        """Returns the tag that begins `start`, or "" for a mere bracket, which counts only at either end of a reply."""
        first = "".join(split_literal(start)[:1])
        return first if len(first) > 1 else ""

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Returns (name, arguments) calls as the model would write them."""
        written = (
            self.call_prefix + self.syntax.write(name, arguments) + self.call_suffix for name, arguments in calls
        )
        return self.opening + (self.separator or "").join(written) + self.closing

    def new_call_id(self, name: str, number: int) -> str:
        """Returns an id for a call. `number` is how many calls came before it in the conversation."""
        if isinstance(self.syntax, NameThenJsonSyntax) and self.syntax.has_call_number:
            return f"functions.{name}:{number}"  # the template writes the id where the name goes
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"

    def normalize_call_id(self, call_id: str) -> str:
        """Returns a client's call id, or a hash of it if the template would refuse it."""
        fits = not self.short_ids or (len(call_id) == 9 and call_id.isalnum())
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around a model's reasoning."""

    opening: str
    closing: str
    content_prefix: str = ""  # what comes before the content
    closes_unopened: bool = False  # a reply without reasoning may begin with the closing tag
    answer_tags: tuple[str, ...] = ()  # an opening and a closing tag that the model may put around its content


# Harmony (gpt-oss) has message headers whose parts come in any order, so the parser treats these two specially.
HARMONY_REASONING = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
HARMONY_TOOL_CALLS = ToolCallFormat(
    NameThenJsonSyntax(" <|constrain|>json<|message|>"), "<|channel|>commentary to=functions.", separator=None
)

_HERMES = ToolCallFormat(JsonObjectSyntax(), "<tool_call>\n", "\n</tool_call>", separator="\n")
_JSON_LIST = ToolCallFormat(JsonObjectSyntax(), separator=", ", closing="]")
_PYTHONIC = ToolCallFormat(
    KeyValueSyntax("(", "", "=", "", is_pythonic=True), call_suffix=")", opening="[", separator=", ", closing="]"
)
_DEEPSEEK = ToolCallFormat(
    NameThenJsonSyntax("<｜tool▁sep｜>"),
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
)
_DSML = ToolCallFormat(
    TypedKeyValueSyntax(),
    f'<{DSML_TOKEN}invoke name="',
    f"</{DSML_TOKEN}invoke>",
    opening=f"<{DSML_TOKEN}function_calls>\n",
    separator="\n",
    closing=f"\n</{DSML_TOKEN}function_calls>",
    leading_space="\n\n",
)
_LLAMA4_TAGS = ("<|python_start|>", "<|python_end|>")

TOOL_CALL_FORMATS = {
    "hermes": _HERMES,
    "qwen3_coder": ToolCallFormat(
        KeyValueSyntax(">\n", "<parameter=", ">\n", "\n</parameter>\n"),
        "<tool_call>\n<function=",
        "</function>\n</tool_call>",
        separator="\n",
        short_call_prefix="<function=",
    ),
    "llama3_json": ToolCallFormat(JsonObjectSyntax("parameters"), separator="; "),
    "llama4_json": ToolCallFormat(JsonObjectSyntax("parameters"), stray_tags=_LLAMA4_TAGS),
    "mistral": replace(_JSON_LIST, opening="[TOOL_CALLS][", short_ids=True),
    "mistral_args": ToolCallFormat(NameThenJsonSyntax("[ARGS]", id_tag="[CALL_ID]"), "[TOOL_CALLS]", short_ids=True),
    "granite": replace(_JSON_LIST, opening="<|tool_call|>[", other_openings=("<tool_call>[", "[")),
    "deepseek_v3": replace(
        _DEEPSEEK,
        syntax=NameThenJsonSyntax("\n```json\n"),
        call_prefix=f"{_DEEPSEEK.call_prefix}function<｜tool▁sep｜>",
        call_suffix=f"\n```{_DEEPSEEK.call_suffix}",
        separator="\n",
    ),
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": _DSML,
    "deepseek_v4": replace(_DSML, opening=f"<{DSML_TOKEN}tool_calls>\n", closing=f"\n</{DSML_TOKEN}tool_calls>"),
    "gemma4": ToolCallFormat(Gemma4Syntax(), "<|tool_call>call:", "<tool_call|>"),
    "glm45": ToolCallFormat(
        KeyValueSyntax("\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        "<tool_call>",
        "</tool_call>",
        separator="\n",
    ),
    "glm47": ToolCallFormat(
        KeyValueSyntax("", "<arg_key>", "</arg_key><arg_value>", "</arg_value>"), "<tool_call>", "</tool_call>"
    ),
    "kimi_k2": ToolCallFormat(
        NameThenJsonSyntax("<|tool_call_argument_begin|>", has_call_number=True),
        "<|tool_call_begin|>functions.",
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "minimax_m2": ToolCallFormat(
        KeyValueSyntax('">\n', '<parameter name="', '">', "</parameter>\n"),
        '<invoke name="',
        "</invoke>",
        opening="<minimax:tool_call>\n",
        separator="\n",
        closing="\n</minimax:tool_call>",
        leading_space="\n",
    ),
    "minimax_m3": ToolCallFormat(
        MiniMaxM3Syntax(),
        f'{MINIMAX_TOKEN}<invoke name="',
        opening=f"{MINIMAX_TOKEN}<tool_call>\n",
        separator="\n",
        closing=f"\n{MINIMAX_TOKEN}</tool_call>",
    ),
    "gpt_oss": HARMONY_TOOL_CALLS,
    "pythonic": _PYTHONIC,
    "llama4_pythonic": replace(_PYTHONIC, stray_tags=_LLAMA4_TAGS),
    "lfm2": replace(_PYTHONIC, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),
}

REASONING_FORMATS = {
    "gpt_oss": HARMONY_REASONING,
    "think": ReasoningFormat("<think>", "</think>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "minimax_m3": ReasoningFormat("<mm:think>", "</mm:think>", closes_unopened=True),
    "glm41v": ReasoningFormat("<think>", "</think>", answer_tags=("<answer>", "</answer>")),
}

# The names that vLLM and SGLang have for these.
TOOL_CALL_ALIASES = {"qwen": "hermes", "qwen25": "hermes", "qwen3_xml": "qwen3_coder", "llama3": "llama3_json"}
TOOL_CALL_ALIASES |= {"deepseekv3": "deepseek_v3", "deepseekv31": "deepseek_v31", "glm": "glm45", "openai": "gpt_oss"}
TOOL_CALL_ALIASES |= {"deepseekv32": "deepseek_v32", "deepseekv4": "deepseek_v4", "qwen4": "qwen3_coder"}
TOOL_CALL_ALIASES |= {"qwen3_json": "hermes"}
REASONING_ALIASES = dict.fromkeys(
    ("deepseek_r1", "deepseek_v3", "qwen3", "qwen3_thinking", "glm45", "kimi_k2"), "think"
)
REASONING_ALIASES |= dict.fromkeys(
    ("deepseek_v4", "glm47", "minimax", "minimax_m2", "nemotron_3", "nemotron_v3", "qwen4"), "think"
)
REASONING_ALIASES |= {"openai_gptoss": "gpt_oss"}
