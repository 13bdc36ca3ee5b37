"""One model's dialect: its formats, found from its template, and what follows from them for a request."""

import contextlib
from dataclasses import replace
from typing import Any, TypeVar

from shoal.api.errors import ApiError
from shoal.api.inputs.chat_template import ChatTemplate
from shoal.api.parsers.call_syntax import to_json
from shoal.api.parsers.dropped_content import ContentKind, ContentPiece, find_dropped_content, reject_dropped_content
from shoal.api.parsers.formats import (
    HARMONY_REASONING,
    HARMONY_TOOL_CALLS,
    REASONING_ALIASES,
    REASONING_FORMATS,
    TOOL_CALL_ALIASES,
    TOOL_CALL_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)
from shoal.api.parsers.grammar_builder import DSML_TOKEN, LarkGrammarBuilder
from shoal.api.parsers.history import PROBE_CALL, TemplateCapabilities, adapt_conversation, detect_template_capabilities
from shoal.api.parsers.ignored_options import IgnoredOptionLog, find_ignored_options
from shoal.api.parsers.streaming_parser import ParseOptions
from shoal.api.protocol.openai import ChatBody, Conversation
from shoal.api.tokenization.vocabulary import Vocabulary
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings

F = TypeVar("F")

_CHANNEL_MARKS = "<|start|><|channel|><|constrain|><|message|><|end|>"


class ParserConfig:
    def __init__(self, settings: ModelSettings, template: ChatTemplate, words: Vocabulary) -> None:
        self.template, self._words = template, words
        self._unread_log = IgnoredOptionLog(settings.name)
        with_tools = template.tool_use_template
        self.reasoning_format = (
            _find_think(template.source + with_tools.source) or _prefilled(template) or _prefilled(with_tools)
        )
        if settings.reasoning_parser != "auto":
            self.reasoning_format = _named(
                "reasoning", settings.reasoning_parser, REASONING_FORMATS | {"none": None}, REASONING_ALIASES
            )
        self._habits = detect_template_capabilities(template)
        self._habits_with_tools = habits = (
            self._habits if with_tools is template else detect_template_capabilities(with_tools)
        )
        found = _find_calls(habits.rendered_probe_call, with_tools.source)
        # A model that has DSML's token was trained to call in DSML, whichever template it is served with.
        trained = TOOL_CALL_FORMATS["deepseek_v32"] if DSML_TOKEN in words.added_tokens else None
        if settings.tool_call_parser != "auto":
            self.tool_call_format: ToolCallFormat = _named(
                "tool-call", settings.tool_call_parser, TOOL_CALL_FORMATS, TOOL_CALL_ALIASES
            )
        elif found and trained in (None, found):
            self.tool_call_format = found
        elif habits.shows_tools and not trained and (with_tools is not template or not habits.shows_calls):
            self.tool_call_format = TOOL_CALL_FORMATS[
                "hermes"
            ]  # the template has its own way to offer tools, which is kept
        else:  # what it writes could not be read back, so the model is taught a format that can
            self.tool_call_format = trained or TOOL_CALL_FORMATS["hermes"]
            shows_results = habits.shows_results and not habits.shows_calls
            self._habits_with_tools = TemplateCapabilities(
                shows_results=shows_results, shows_system=habits.shows_system
            )
        if self.tool_call_format is HARMONY_TOOL_CALLS and self.reasoning_format is not HARMONY_REASONING:
            raise StartupError("gpt-oss calls are read with its channels, so they need --reasoning-parser gpt_oss")

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt, and notes the conversation's unread options in it. Content that is left out is a 400."""
        has_tools = conversation.offered_tools or conversation.chat_template_kwargs.get("tools")
        template = self.template.tool_use_template if has_tools else self.template
        habits = self._habits_with_tools if has_tools else self._habits
        text, dropped = self._render_checked(conversation, template, habits)
        mended = _mended(habits, dropped)
        if mended != habits:
            with contextlib.suppress(ApiError):  # then what it dropped at first is the better error
                text, dropped = self._render_checked(conversation, template, mended)
        reject_dropped_content(dropped)
        unread = [*find_ignored_options(conversation, template), *(piece.path for piece in dropped)]
        conversation.ignored_options[:] = self._unread_log.report(unread)
        return text

    def _render_checked(
        self, conversation: Conversation, template: ChatTemplate, habits: TemplateCapabilities
    ) -> tuple[str, list[ContentPiece]]:
        """Returns the prompt, and the content that is not in it."""

        def render(one: Conversation) -> str:
            messages, names = adapt_conversation(one, habits, self.tool_call_format, template.source)
            return template.render(one, messages, names)

        return render(conversation), find_dropped_content(conversation, render)

    def build_parse_options(self, body: ChatBody, prompt: str, constrained: bool) -> ParseOptions | None:
        """None if a reply is all content."""
        think, thinking = self._reasoning_at(body, prompt)
        tools = {tool.name: tool for tool in body.callable_functions}
        if not (think or tools):
            return None
        forced = bool(tools) and body.is_call_required
        marks = [think.opening, think.closing] if think else []
        marks += (
            [self.tool_call_format.write([("f", {"a": 1})] * 2), *self.tool_call_format.other_openings] if tools else []
        )
        return ParseOptions(
            reasoning_format=think,
            starts_in_reasoning=thinking,
            separate_reasoning=body.separate_reasoning,
            tool_call_format=self.tool_call_format if tools else None,
            tools=tools,
            is_grammar_enforced=forced or constrained or any(tool.strict for tool in tools.values()),
            is_call_required=forced,
            calls_only_at_start=constrained,
            stops_after_first_call=not body.parallel_tool_calls or body.forced_tool_name is not None,
            num_previous_calls=sum(len(message.tool_calls or ()) for message in body.messages),
            visible_special_token_ids=self._words.find_marker_ids(
                _CHANNEL_MARKS if think is HARMONY_REASONING else "".join(marks)
            ),
        )

    def build_grammar(self, expected: ParseOptions | None, content: dict[str, Any] | None) -> str:
        return build_reply_grammar(
            expected or ParseOptions(), content, LarkGrammarBuilder(self._words.marker_token_ids)
        )

    def _reasoning_at(self, body: ChatBody, prompt: str) -> tuple[ReasoningFormat | None, bool]:
        """The format, if the reply can hold reasoning; and whether it begins inside of that."""
        if not (think := self.reasoning_format):
            return None, False
        tail = prompt.rstrip()
        if body.continue_final_message:
            begun = body.messages[-1].content or ""
            thinking = begun.rfind(think.opening) > begun.rfind(think.closing)
            return (think if thinking or think is HARMONY_REASONING else None), thinking
        return None if tail.endswith(think.closing) and think is not HARMONY_REASONING else think, tail.endswith(
            think.opening
        )


def _mended(habits: TemplateCapabilities, dropped: list[ContentPiece]) -> TemplateCapabilities:
    """Returns habits under which what the template dropped from one conversation is written into its messages."""
    kinds = {piece.kind for piece in dropped}
    return replace(
        habits,
        shows_tools=habits.shows_tools and ContentKind.TOOL not in kinds,
        shows_calls=habits.shows_calls and ContentKind.TOOL_CALL not in kinds,
        shows_results=habits.shows_results and ContentKind.TOOL_RESULT not in kinds,
        joins_systems=habits.shows_system and ContentKind.LATER_SYSTEM in kinds,
        folds_system=habits.shows_system and ContentKind.FIRST_SYSTEM in kinds,
    )


def build_reply_grammar(expected: ParseOptions, content: dict[str, Any] | None, rules: LarkGrammarBuilder) -> str:
    """Nothing, if the reply is free."""
    think, form = expected.reasoning_format, expected.tool_call_format
    if not (content or (form and expected.is_grammar_enforced)):
        return ""
    options, answer = [], rules.literal(think.content_prefix) if think else ""
    unclosed = []  # the ways for calls to follow reasoning that has no closing tag
    if form:
        bodies = rules.add_rule(" | ".join(form.syntax.build_rule(rules, tool) for tool in expected.tools.values()))
        rest = rules.add_rule(f"{bodies} {rules.literal(form.call_suffix)}")
        if not (expected.stops_after_first_call or form.separator is None):
            rest += f" ({rules.literal(form.separator + form.call_prefix)} {rest})*"
        rest += f" {rules.literal(form.closing)}"
        if think and think is not HARMONY_REASONING:
            for start in (form.first_call_prefix, *form.other_openings):
                if mark := form.find_trigger(start):
                    unclosed.append(f"{rules.text_until(mark)} {rules.literal(start[len(mark) :])} {rest}")
        if expected.is_call_required or content or answer:
            options.append(f"{rules.literal(form.first_call_prefix)} {rest}")
            text = rules.text_not_starting_with([])
        else:
            marks = {start: form.find_trigger(start) for start in (form.first_call_prefix, *form.other_openings)}
            # Where a bracket is all that shows a call, other replies may not begin with one.
            taken = [start[:1] or "{" for start, mark in marks.items() if not mark]
            text = rules.text_not_starting_with([*taken, think.opening] if think and taken else taken)
            for start, mark in marks.items():
                options.append(
                    f"{rules.text_until(mark, text) if mark else ''} {rules.literal(start[len(mark) :])} {rest}"
                )
        if not (expected.is_call_required or content):
            options.append(f"{answer} {text}?")
    if content and not expected.is_call_required:
        options.append(f"{answer} {rules.add_subgrammar(content)}")
    reply = rules.add_rule(" | ".join(options))
    if not think:
        return rules.build(reply)
    closed = rules.text_until(think.closing) + ("" if answer else r" /\n{1,2}/?")
    reasoned = " | ".join([f"{closed} {reply}", *unclosed])
    return rules.build(
        reasoned if expected.starts_in_reasoning else f"{rules.literal(think.opening)} ({reasoned}) | {reply}"
    )


def _named(what: str, name: str, formats: dict[str, F], aliases: dict[str, str]) -> F:
    key = aliases.get(name.replace("-", "_"), name.replace("-", "_"))
    if key not in formats:
        raise StartupError(f"{what}-parser cannot be {name!r}; it can be auto, {', '.join(formats)}")
    return formats[key]


def _find_think(source: str) -> ReasoningFormat | None:
    if "<|channel|>" in source and "<|message|>" in source:
        return HARMONY_REASONING
    return next((form for form in REASONING_FORMATS.values() if form.closing in source), None)


def _prefilled(template: ChatTemplate) -> ReasoningFormat | None:
    with contextlib.suppress(ApiError):
        prompt = template.render_variables(
            {"messages": [{"role": "user", "content": "a"}], "add_generation_prompt": True}
        )
        return next((form for form in REASONING_FORMATS.values() if prompt.rstrip().endswith(form.opening)), None)
    return None


def _find_calls(sample: str, source: str) -> ToolCallFormat | None:
    """By how the template writes a call; or, if it writes none that way, by a mark that only one format has."""
    if _find_think(source) is HARMONY_REASONING:
        return HARMONY_TOOL_CALLS
    for squeeze in (str, lambda text: "".join(text.split())):
        heads = {
            form: squeeze(form.write([PROBE_CALL]).partition(to_json(PROBE_CALL[1]["probe_key"]))[0])
            for form in TOOL_CALL_FORMATS.values()
        }
        if matching := [form for form, head in heads.items() if head in squeeze(sample)]:
            return max(matching, key=lambda form: len(heads[form]))
    marked = ("kimi_k2",) if sample else ("kimi_k2", "deepseek_v32", "granite", "lfm2", "mistral", "hermes")
    return next((TOOL_CALL_FORMATS[name] for name in marked if TOOL_CALL_FORMATS[name].triggers[0] in source), None)
