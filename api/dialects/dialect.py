"""One model's dialect: its formats, found from its template, and what follows from them for a request."""

import contextlib
from dataclasses import replace
from typing import Any, TypeVar

from shoal.api.chat import ChatTemplate
from shoal.api.dialects.bodies import to_json
from shoal.api.dialects.dropped import Kind, Piece, find_dropped, refuse_dropped
from shoal.api.dialects.formats import (
    CHANNEL_CALLS,
    CHANNELS,
    THINK_ALIASES,
    THINK_FORMATS,
    TOOL_ALIASES,
    TOOL_FORMATS,
    ThinkFormat,
    ToolFormat,
)
from shoal.api.dialects.history import PROBE, Habits, adapt, find_habits
from shoal.api.dialects.reader import Expectation
from shoal.api.dialects.rules import DSML, Rules
from shoal.api.dialects.unread import UnreadLog, find_unread
from shoal.api.errors import ApiError
from shoal.api.schemas import ChatBody, Conversation
from shoal.api.vocabulary import Vocabulary
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings

F = TypeVar("F")

_CHANNEL_MARKS = "<|start|><|channel|><|constrain|><|message|><|end|>"


class Dialect:
    def __init__(self, settings: ModelSettings, template: ChatTemplate, words: Vocabulary) -> None:
        self.template, self._words = template, words
        self._unread_log = UnreadLog(settings.name)
        with_tools = template.with_tools
        self.think = _find_think(template.source + with_tools.source) or _prefilled(template) or _prefilled(with_tools)
        if settings.reasoning_parser != "auto":
            self.think = _named("reasoning", settings.reasoning_parser, THINK_FORMATS | {"none": None}, THINK_ALIASES)
        self._habits = find_habits(template)
        self._habits_with_tools = habits = self._habits if with_tools is template else find_habits(with_tools)
        found = _find_calls(habits.sample, with_tools.source)
        # A model that has DSML's token was trained to call in DSML, whichever template it is served with.
        trained = TOOL_FORMATS["deepseek_v32"] if DSML in words.added else None
        if settings.tool_call_parser != "auto":
            self.calls: ToolFormat = _named("tool-call", settings.tool_call_parser, TOOL_FORMATS, TOOL_ALIASES)
        elif found and trained in (None, found):
            self.calls = found
        elif habits.shows_tools and not trained and (with_tools is not template or not habits.shows_calls):
            self.calls = TOOL_FORMATS["hermes"]  # the template has its own way to offer tools, which is kept
        else:  # what it writes could not be read back, so the model is taught a format that can
            self.calls = trained or TOOL_FORMATS["hermes"]
            shows_results = habits.shows_results and not habits.shows_calls
            self._habits_with_tools = Habits(shows_results=shows_results, shows_system=habits.shows_system)
        if self.calls is CHANNEL_CALLS and self.think is not CHANNELS:
            raise StartupError("gpt-oss calls are read with its channels, so they need --reasoning-parser gpt_oss")

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt, and notes the conversation's unread options in it. Content that is left out is a 400."""
        has_tools = conversation.shown_entries or conversation.chat_template_kwargs.get("tools")
        template = self.template.with_tools if has_tools else self.template
        habits = self._habits_with_tools if has_tools else self._habits
        text, dropped = self._render_checked(conversation, template, habits)
        mended = _mended(habits, dropped)
        if mended != habits:
            with contextlib.suppress(ApiError):  # then what it dropped at first is the better error
                text, dropped = self._render_checked(conversation, template, mended)
        refuse_dropped(dropped)
        unread = [*find_unread(conversation, template), *(piece.name for piece in dropped)]
        conversation.unread[:] = self._unread_log.report(unread)
        return text

    def _render_checked(
        self, conversation: Conversation, template: ChatTemplate, habits: Habits
    ) -> tuple[str, list[Piece]]:
        """Returns the prompt, and the content that is not in it."""

        def render(one: Conversation) -> str:
            messages, names = adapt(one, habits, self.calls, template.source)
            return template.render(one, messages, names)

        return render(conversation), find_dropped(conversation, render)

    def expect(self, body: ChatBody, prompt: str, constrained: bool) -> Expectation | None:
        """None if a reply is all content."""
        think, thinking = self._reasoning_at(body, prompt)
        tools = {tool.name: tool for tool in body.callable_tools}
        if not (think or tools):
            return None
        forced = bool(tools) and body.must_call
        marks = [think.opening, think.closing] if think else []
        marks += [self.calls.write([("f", {"a": 1})] * 2), *self.calls.other_openings] if tools else []
        return Expectation(
            think=think,
            thinking=thinking,
            separate=body.separate_reasoning,
            calls=self.calls if tools else None,
            tools=tools,
            exact=forced or constrained or any(tool.strict for tool in tools.values()),
            forced=forced,
            leading=constrained,
            single=not body.parallel_tool_calls or body.named_tool is not None,
            calls_before=sum(len(message.tool_calls or ()) for message in body.messages),
            shown=self._words.markers_in(_CHANNEL_MARKS if think is CHANNELS else "".join(marks)),
        )

    def grammar(self, expected: Expectation | None, content: dict[str, Any] | None) -> str:
        return write_grammar(expected or Expectation(), content, Rules(self._words.markers))

    def _reasoning_at(self, body: ChatBody, prompt: str) -> tuple[ThinkFormat | None, bool]:
        """The format, if the reply can hold reasoning; and whether it begins inside of that."""
        if not (think := self.think):
            return None, False
        tail = prompt.rstrip()
        if body.continue_final_message:
            begun = body.messages[-1].content or ""
            thinking = begun.rfind(think.opening) > begun.rfind(think.closing)
            return (think if thinking or think is CHANNELS else None), thinking
        return None if tail.endswith(think.closing) and think is not CHANNELS else think, tail.endswith(think.opening)


def _mended(habits: Habits, dropped: list[Piece]) -> Habits:
    """Returns habits under which what the template dropped from one conversation is written into its messages."""
    kinds = {piece.kind for piece in dropped}
    return replace(
        habits,
        shows_tools=habits.shows_tools and Kind.TOOL not in kinds,
        shows_calls=habits.shows_calls and Kind.CALL not in kinds,
        shows_results=habits.shows_results and Kind.RESULT not in kinds,
        joins_systems=habits.shows_system and Kind.LATER_SYSTEM in kinds,
        folds_system=habits.shows_system and Kind.FIRST_SYSTEM in kinds,
    )


def write_grammar(expected: Expectation, content: dict[str, Any] | None, rules: Rules) -> str:
    """Nothing, if the reply is free."""
    think, form = expected.think, expected.calls
    if not (content or (form and expected.exact)):
        return ""
    options, answer = [], rules.literal(think.answer) if think else ""
    unclosed = []  # the ways for calls to follow reasoning that has no closing tag
    if form:
        bodies = rules.rule(" | ".join(form.body.rule(rules, tool) for tool in expected.tools.values()))
        rest = rules.rule(f"{bodies} {rules.literal(form.after)}")
        if not (expected.single or form.between is None):
            rest += f" ({rules.literal(form.between + form.before)} {rest})*"
        rest += f" {rules.literal(form.closing)}"
        if think and think is not CHANNELS:
            for start in (form.start, *form.other_openings):
                if mark := form.trigger_of(start):
                    unclosed.append(f"{rules.until(mark)} {rules.literal(start[len(mark) :])} {rest}")
        if expected.forced or content or answer:
            options.append(f"{rules.literal(form.start)} {rest}")
            text = rules.text([])
        else:
            marks = {start: form.trigger_of(start) for start in (form.start, *form.other_openings)}
            # Where a bracket is all that shows a call, other replies may not begin with one.
            taken = [start[:1] or "{" for start, mark in marks.items() if not mark]
            text = rules.text([*taken, think.opening] if think and taken else taken)
            for start, mark in marks.items():
                options.append(f"{rules.until(mark, text) if mark else ''} {rules.literal(start[len(mark) :])} {rest}")
        if not (expected.forced or content):
            options.append(f"{answer} {text}?")
    if content and not expected.forced:
        options.append(f"{answer} {rules.embed(content)}")
    reply = rules.rule(" | ".join(options))
    if not think:
        return rules.finish(reply)
    closed = rules.until(think.closing) + ("" if answer else r" /\n{1,2}/?")
    reasoned = " | ".join([f"{closed} {reply}", *unclosed])
    return rules.finish(reasoned if expected.thinking else f"{rules.literal(think.opening)} ({reasoned}) | {reply}")


def _named(what: str, name: str, formats: dict[str, F], aliases: dict[str, str]) -> F:
    key = aliases.get(name.replace("-", "_"), name.replace("-", "_"))
    if key not in formats:
        raise StartupError(f"{what}-parser cannot be {name!r}; it can be auto, {', '.join(formats)}")
    return formats[key]


def _find_think(source: str) -> ThinkFormat | None:
    if "<|channel|>" in source and "<|message|>" in source:
        return CHANNELS
    return next((form for form in THINK_FORMATS.values() if form.closing in source), None)


def _prefilled(template: ChatTemplate) -> ThinkFormat | None:
    with contextlib.suppress(ApiError):
        prompt = template.run({"messages": [{"role": "user", "content": "a"}], "add_generation_prompt": True})
        return next((form for form in THINK_FORMATS.values() if prompt.rstrip().endswith(form.opening)), None)
    return None


def _find_calls(sample: str, source: str) -> ToolFormat | None:
    """By how the template writes a call; or, if it writes none that way, by a mark that only one format has."""
    if _find_think(source) is CHANNELS:
        return CHANNEL_CALLS
    for squeeze in (str, lambda text: "".join(text.split())):
        heads = {
            form: squeeze(form.write([PROBE]).partition(to_json(PROBE[1]["probe_key"]))[0])
            for form in TOOL_FORMATS.values()
        }
        if matching := [form for form, head in heads.items() if head in squeeze(sample)]:
            return max(matching, key=lambda form: len(heads[form]))
    marked = ("kimi_k2",) if sample else ("kimi_k2", "deepseek_v32", "granite", "lfm2", "mistral", "hermes")
    return next((TOOL_FORMATS[name] for name in marked if TOOL_FORMATS[name].triggers[0] in source), None)
