"""The descriptions, by the names of --tool-call-parser and --reasoning-parser."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shoal.api.dialects.bodies import AfterName, Body, InObject, Pairs, TypedPairs
from shoal.api.dialects.cursor import words
from shoal.api.dialects.rules import DSML


@dataclass(frozen=True)
class ToolFormat:
    """`opening`, then calls with `between` between them, then `closing`. A call is `before`, its body and `after`."""

    body: Body
    before: str = ""
    after: str = ""
    opening: str = ""
    between: str | None = ""  # None if a reply has at most one call
    closing: str = ""
    other_openings: tuple[str, ...] = ()  # that models write too
    short_before: str = ""  # what is left of `before` when a model omits its first tag
    short_ids: bool = False  # its templates take only ids of nine letters and digits

    @property
    def start(self) -> str:
        return self.opening + self.before

    @property
    def triggers(self) -> list[str]:
        return list(filter(None, map(self.trigger_of, (self.start, *self.other_openings))))

    @property
    def bare_starts(self) -> list[str]:
        """How a call begins where it has no mark."""
        if not self.start:
            return ['{"name"', '{"type"']
        return [start for start in (self.start, *self.other_openings) if not self.trigger_of(start)]

    @staticmethod
    def trigger_of(start: str) -> str:
        """What shows a call in the middle of a text. A mere bracket counts only at either end of a reply."""
        return first if len(first := "".join(words(start)[:1])) > 1 else ""

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        written = (self.before + self.body.write(name, arguments) + self.after for name, arguments in calls)
        return self.opening + (self.between or "").join(written) + self.closing

    def new_id(self, name: str, number: int) -> str:
        """`number` counts the conversation's calls."""
        if isinstance(self.body, AfterName) and self.body.numbered:  # the template writes it where the name goes
            return f"functions.{name}:{number}"
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"

    def fit_id(self, given: str) -> str:
        fits = not self.short_ids or (len(given) == 9 and given.isalnum())
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]


@dataclass(frozen=True)
class ThinkFormat:
    opening: str
    closing: str
    answer: str = ""  # what comes before the content


# Its messages have headers whose parts come in any order, so the reader has a way of its own for these two.
CHANNELS = ThinkFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
CHANNEL_CALLS = ToolFormat(
    AfterName(" <|constrain|>json<|message|>"), "<|channel|>commentary to=functions.", between=None
)

_HERMES = ToolFormat(InObject(), "<tool_call>\n", "\n</tool_call>", between="\n")
_LISTED = ToolFormat(InObject(), between=", ", closing="]")
_PYTHONIC = ToolFormat(Pairs("(", "", "=", "", python=True), after=")", opening="[", between=", ", closing="]")
_DEEPSEEK = ToolFormat(
    AfterName("<｜tool▁sep｜>"),
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
)

TOOL_FORMATS = {
    "hermes": _HERMES,
    "qwen3_coder": ToolFormat(
        Pairs(">\n", "<parameter=", ">\n", "\n</parameter>\n"),
        "<tool_call>\n<function=",
        "</function>\n</tool_call>",
        between="\n",
        short_before="<function=",
    ),
    "llama3_json": ToolFormat(InObject("parameters"), between="; "),
    "mistral": replace(_LISTED, opening="[TOOL_CALLS][", short_ids=True),
    "mistral_args": ToolFormat(AfterName("[ARGS]"), "[TOOL_CALLS]", short_ids=True),
    "granite": replace(_LISTED, opening="<|tool_call|>[", other_openings=("<tool_call>[", "[")),
    "deepseek_v3": replace(
        _DEEPSEEK,
        body=AfterName("\n```json\n"),
        before=f"{_DEEPSEEK.before}function<｜tool▁sep｜>",
        after=f"\n```{_DEEPSEEK.after}",
        between="\n",
    ),
    "deepseek_v31": _DEEPSEEK,
    "deepseek_v32": ToolFormat(
        TypedPairs(),
        f'<{DSML}invoke name="',
        f"</{DSML}invoke>",
        opening=f"<{DSML}function_calls>\n",
        between="\n",
        closing=f"\n</{DSML}function_calls>",
    ),
    "glm45": ToolFormat(
        Pairs("\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        "<tool_call>",
        "</tool_call>",
        between="\n",
    ),
    "glm47": ToolFormat(Pairs("", "<arg_key>", "</arg_key><arg_value>", "</arg_value>"), "<tool_call>", "</tool_call>"),
    "kimi_k2": ToolFormat(
        AfterName("<|tool_call_argument_begin|>", numbered=True),
        "<|tool_call_begin|>functions.",
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "gpt_oss": CHANNEL_CALLS,
    "pythonic": _PYTHONIC,
    "lfm2": replace(_PYTHONIC, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),
}

THINK_FORMATS = {
    "gpt_oss": CHANNELS,
    "think": ThinkFormat("<think>", "</think>"),
    "mistral": ThinkFormat("[THINK]", "[/THINK]"),
}

# The names that vLLM and SGLang have for these.
TOOL_ALIASES = {"qwen": "hermes", "qwen25": "hermes", "qwen3_xml": "qwen3_coder", "llama3": "llama3_json"}
TOOL_ALIASES |= {"deepseekv3": "deepseek_v3", "deepseekv31": "deepseek_v31", "glm": "glm45", "openai": "gpt_oss"}
TOOL_ALIASES |= {"deepseekv32": "deepseek_v32"}
THINK_ALIASES = dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "qwen3_thinking", "glm45", "kimi_k2"), "think")
THINK_ALIASES |= {"openai_gptoss": "gpt_oss"}
