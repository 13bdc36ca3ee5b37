"""Applies a model's chat template, and its reasoning and tool-call formats, to each request."""

import contextlib
from dataclasses import replace
from typing import Any

from shoal.api.errors import ApiError
from shoal.api.inputs.chat_template import ChatTemplate
from shoal.api.parsers.detection import choose_formats
from shoal.api.parsers.dropped_content import ContentKind, ContentPiece, find_dropped_content, reject_dropped_content
from shoal.api.parsers.formats import (
    HARMONY_REASONING,
    ReasoningFormat,
    ToolCallFormat,
)
from shoal.api.parsers.grammar_builder import LarkGrammarBuilder
from shoal.api.parsers.history import TemplateCapabilities, adapt_conversation
from shoal.api.parsers.ignored_options import IgnoredOptionLog, find_ignored_options
from shoal.api.parsers.streaming_parser import ParseOptions
from shoal.api.protocol.openai import ChatBody, Conversation
from shoal.api.tokenization.vocabulary import Vocabulary
from shoal.configs.settings import ModelSettings

_HARMONY_TAGS = "<|start|><|channel|><|constrain|><|message|><|end|>"


class ParserConfig:
    """One model's chat template and output formats.

    It renders prompts, and says how replies are parsed and constrained.
    """

    def __init__(self, settings: ModelSettings, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self.template = template
        self._vocabulary = vocabulary
        self._ignored_option_log = IgnoredOptionLog(settings.name)
        formats = choose_formats(settings, template, vocabulary.added_tokens)
        self.reasoning_format = formats.reasoning
        self.tool_call_format = formats.tool_calls
        self._capabilities = formats.capabilities
        self._tool_capabilities = formats.tool_capabilities

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt, and sets the conversation's `ignored_options`.

        Content that the template drops is a 400.
        """
        has_tools = conversation.offered_tools or conversation.chat_template_kwargs.get("tools")
        template = self.template.tool_use_template if has_tools else self.template
        capabilities = self._tool_capabilities if has_tools else self._capabilities
        text, dropped = self._render_checked(conversation, template, capabilities)
        adjusted = _work_around_drops(capabilities, dropped)
        if adjusted != capabilities:
            with contextlib.suppress(ApiError):  # then what it dropped at first is the better error
                text, dropped = self._render_checked(conversation, template, adjusted)
        reject_dropped_content(dropped)
        ignored = [*find_ignored_options(conversation, template), *(piece.path for piece in dropped)]
        conversation.ignored_options[:] = self._ignored_option_log.report(ignored)
        return text

    def _render_checked(
        self, conversation: Conversation, template: ChatTemplate, capabilities: TemplateCapabilities
    ) -> tuple[str, list[ContentPiece]]:
        """Returns the prompt, and the content that is not in it."""

        def render(variant: Conversation) -> str:
            messages, variables = adapt_conversation(variant, capabilities, self.tool_call_format, template.source)
            return template.render(variant, messages, variables)

        return render(conversation), find_dropped_content(conversation, render)

    def build_parse_options(self, body: ChatBody, prompt: str, constrained: bool) -> ParseOptions | None:
        """Returns how to parse the replies to a prompt, or None if they are plain content.

        `constrained` says that the content has a grammar.
        """
        reasoning, in_reasoning = self._get_reasoning_state(body, prompt)
        tools = {tool.name: tool for tool in body.callable_functions}
        if not (reasoning or tools):
            return None
        forced = bool(tools) and body.is_call_required
        marks = [reasoning.opening, reasoning.closing, *reasoning.answer_tags] if reasoning else []
        if tools:
            marks.append(self.tool_call_format.sample)
        return ParseOptions(
            reasoning_format=reasoning,
            starts_in_reasoning=in_reasoning,
            separate_reasoning=body.separate_reasoning,
            tool_call_format=self.tool_call_format if tools else None,
            tools=tools,
            is_grammar_enforced=forced or constrained or any(tool.strict for tool in tools.values()),
            is_call_required=forced,
            calls_only_at_start=constrained,
            stops_after_first_call=not body.parallel_tool_calls or body.forced_tool_name is not None,
            num_previous_calls=sum(len(message.tool_calls or ()) for message in body.messages),
            visible_special_token_ids=self._vocabulary.find_marker_ids(
                _HARMONY_TAGS if reasoning is HARMONY_REASONING else "".join(marks)
            ),
        )

    def build_grammar(self, parse_options: ParseOptions | None, content: dict[str, Any] | None) -> str:
        """Returns the grammar of a whole reply, given that of its content, or "" if the reply is unconstrained."""
        return build_reply_grammar(
            parse_options or ParseOptions(), content, LarkGrammarBuilder(self._vocabulary.marker_token_ids)
        )

    def _get_reasoning_state(self, body: ChatBody, prompt: str) -> tuple[ReasoningFormat | None, bool]:
        """Returns the reasoning format if the reply can hold reasoning, and whether the reply begins inside it."""
        reasoning = self.reasoning_format
        if not reasoning:
            return None, False
        if body.continue_final_message:
            begun = body.messages[-1].content or ""
            in_reasoning = begun.rfind(reasoning.opening) > begun.rfind(reasoning.closing)
            may_reason = in_reasoning
        else:
            tail = prompt.rstrip()
            in_reasoning = tail.endswith(reasoning.opening.rstrip())
            may_reason = not tail.endswith(reasoning.closing)
        if may_reason or reasoning is HARMONY_REASONING:
            return reasoning, in_reasoning
        return None, in_reasoning


def _work_around_drops(capabilities: TemplateCapabilities, dropped: list[ContentPiece]) -> TemplateCapabilities:
    """Returns capabilities under which what the template dropped from one conversation is written into its messages."""
    kinds = {piece.kind for piece in dropped}
    return replace(
        capabilities,
        shows_tools=capabilities.shows_tools and ContentKind.TOOL not in kinds,
        shows_calls=capabilities.shows_calls and ContentKind.TOOL_CALL not in kinds,
        shows_results=capabilities.shows_results and ContentKind.TOOL_RESULT not in kinds,
        merges_system_messages=capabilities.shows_system and ContentKind.LATER_SYSTEM in kinds,
        folds_system_into_user=capabilities.shows_system and ContentKind.FIRST_SYSTEM in kinds,
    )


def build_reply_grammar(
    parse_options: ParseOptions, content: dict[str, Any] | None, builder: LarkGrammarBuilder
) -> str:
    """Returns the grammar of a reply's reasoning, tool calls and content, or "" if the reply is unconstrained."""
    reasoning = parse_options.reasoning_format
    call_format = parse_options.tool_call_format
    if not (content or (call_format and parse_options.is_grammar_enforced)):
        return ""
    content_prefix = builder.literal(reasoning.content_prefix) if reasoning else ""
    answers: list[str] = []  # the alternatives for what follows the reasoning
    unclosed: list[str] = []  # the ways for calls to follow reasoning that has no closing tag
    if call_format:
        calls = _build_calls_rule(parse_options, call_format, builder)
        starts = (call_format.first_call_prefix, *call_format.other_openings)
        triggers = {start: call_format.find_trigger(start) for start in starts}
        if reasoning and reasoning is not HARMONY_REASONING:
            for start, trigger in triggers.items():
                if trigger:
                    unclosed.append(f"{builder.text_until(trigger)} {builder.literal(start[len(trigger) :])} {calls}")
        if parse_options.is_call_required:
            before = _optional_literals(builder, (call_format.leading_space, *call_format.stray_tags))
            after = _optional_literals(builder, call_format.stray_tags)
            answers.append(f"{before} {builder.literal(call_format.first_call_prefix)} {calls} {after}")
        elif content or content_prefix:
            answers.append(f"{builder.literal(call_format.first_call_prefix)} {calls}")
            text = builder.text_not_starting_with([])
        else:
            # Where a bracket is all that shows a call, other replies may not begin with one.
            reserved = [start[:1] or "{" for start, trigger in triggers.items() if not trigger]
            text = builder.text_not_starting_with(
                [*reserved, reasoning.opening] if reasoning and reserved else reserved
            )
            for start, trigger in triggers.items():
                preamble = builder.text_until(trigger, text) if trigger else ""
                answers.append(f"{preamble} {builder.literal(start[len(trigger) :])} {calls}")
        if not (parse_options.is_call_required or content):
            answers.append(f"{content_prefix} {text}?")
    if content and not parse_options.is_call_required:
        answers.append(f"{content_prefix} {builder.add_subgrammar(content)}")
    answer = builder.add_rule(" | ".join(answers))
    if not reasoning:
        return builder.build(answer)
    closed = builder.text_until(reasoning.closing) + ("" if content_prefix else r" /\n{1,2}/?")
    reasoned = " | ".join([f"{closed} {answer}", *unclosed])
    if parse_options.starts_in_reasoning:
        return builder.build(reasoned)
    unopened = _optional_literals(builder, (reasoning.closing,)) if reasoning.closes_unopened else ""
    return builder.build(f"{builder.literal(reasoning.opening)} ({reasoned}) | {unopened} {answer}")


def _optional_literals(builder: LarkGrammarBuilder, texts: tuple[str, ...]) -> str:
    return " ".join(f"({builder.literal(text)})?" for text in texts if text)


def _build_calls_rule(parse_options: ParseOptions, call_format: ToolCallFormat, builder: LarkGrammarBuilder) -> str:
    """Returns the expression for a reply's calls, from the first call's body to the format's closing."""
    tools = parse_options.tools.values()
    body = builder.add_rule(" | ".join(call_format.syntax.build_rule(builder, tool) for tool in tools))
    call = builder.add_rule(f"{body} {builder.literal(call_format.call_suffix)}")
    further_calls = ""
    if not (parse_options.stops_after_first_call or call_format.separator is None):
        further_calls = f" ({builder.literal(call_format.separator + call_format.call_prefix)} {call})*"
    if call_format.separator == "\n" and not call_format.closing:  # Nemotron 3 ends its last call with one too
        return rf'{call}{further_calls} "\n"?'
    return f"{call}{further_calls} {builder.literal(call_format.closing)}"
