"""Splits a reply, as it is generated, into reasoning, content and tool calls. One parser serves every format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shoal.api.parsers.call_syntax import from_json
from shoal.api.parsers.cursor import (
    WHITESPACE_CHARACTERS,
    MalformedCallError,
    ParseCoroutine,
    TextCursor,
    split_literal,
)
from shoal.api.parsers.formats import HARMONY_REASONING, HARMONY_TOOL_CALLS, ReasoningFormat, ToolCallFormat
from shoal.api.protocol.openai import FunctionDefinition

_MESSAGE_ENDS = ("<|end|>", "<|start|>", "<|channel|>")  # a model may begin its next header without ending a message


@dataclass(frozen=True)
class ParseOptions:
    """Says what the replies to one prompt may hold, and in which formats."""

    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has begun the reasoning
    separate_reasoning: bool = True  # or else the reasoning stays in the content, with its tags
    tool_call_format: ToolCallFormat | None = None
    tools: Mapping[str, FunctionDefinition] = field(default_factory=dict)
    is_grammar_enforced: bool = False  # a grammar constrains the calls
    is_call_required: bool = False  # the grammar allows only calls, so they are streamed before they are whole
    calls_only_at_start: bool = False  # once content has begun, no call can follow
    stops_after_first_call: bool = False  # the reply ends with its first call
    num_previous_calls: int = 0  # the calls already in the conversation
    visible_special_token_ids: frozenset[int] = frozenset()  # special tokens that the parser must see


@dataclass(slots=True)
class ToolCallDelta:
    """A piece of a tool call."""

    index: int  # the call's position in the reply
    arguments: str = ""
    id: str = ""  # `id` and `name` are set only in a call's first piece
    name: str = ""


@dataclass(slots=True)
class ParsedDelta:
    """What the parser found in the latest text."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


def merge_tool_call_deltas(merged: list[ToolCallDelta], parts: list[ToolCallDelta]) -> None:
    """Appends the parts to `merged`, joining those of the same call."""
    for part in parts:
        if merged and merged[-1].index == part.index:
            merged[-1].arguments += part.arguments
        else:
            merged.append(part)


class StreamingParser:
    """Parses one choice's text. The result does not depend on how the text is cut into chunks."""

    def __init__(self, options: ParseOptions, cursor: TextCursor | None = None) -> None:
        self.num_tool_calls = 0
        self._last_call_end = 0  # a position in the text
        self.is_reasoning = False
        self.is_finished = False  # if so, generation can stop
        self.is_grammar_enforced = options.is_grammar_enforced
        self._options = options
        self._cursor = cursor or TextCursor()
        self._delta = ParsedDelta()
        self._name = ""  # the call that is being read
        self._arguments: list[str] = []
        self._held_space = ""  # trailing white space is held back, since a call may follow
        self._has_content = False
        is_harmony = options.reasoning_format is HARMONY_REASONING
        self._coroutine = self._read_harmony_messages() if is_harmony else self._read_reply()

    def feed(self, text: str, last: bool = False) -> ParsedDelta:
        """Takes more of the reply's text, and returns what can now be told apart."""
        self._cursor.text += text
        self._cursor.is_complete = last
        next(self._coroutine, None)
        if last and not self.num_tool_calls:
            self._delta.content += self._held_space
        delta = self._delta
        self._delta = ParsedDelta()
        return delta

    # The `ToolCallSink` interface

    def begin_call(self, name: str) -> FunctionDefinition:
        """Starts a call and returns its tool. Raises MalformedCallError if there is no such tool."""
        if name not in self._options.tools:
            raise MalformedCallError
        self._name = name
        if self._options.is_call_required:
            self._emit_call_start()
        return self._options.tools[name]

    def add_arguments(self, arguments: str) -> None:
        """Receives the next piece of the call's arguments."""
        if not self._options.is_call_required:
            self._arguments.append(arguments)
        elif arguments:
            merge_tool_call_deltas(self._delta.tool_calls, [ToolCallDelta(self.num_tool_calls - 1, arguments)])

    # Reading the text

    def _read_reply(self) -> ParseCoroutine[None]:
        cursor = self._cursor
        options = self._options
        reasoning = options.reasoning_format
        if reasoning and ((yield from cursor.accept(reasoning.opening)) or options.starts_in_reasoning):
            if reasoning.opening.endswith("\n"):
                yield from cursor.skip("\n")
            self._emit_reasoning_tag(cursor.text[: cursor.position])
            if (yield from self._read_reasoning(reasoning.closing)):
                yield from self._read_answer([reasoning.closing])
                return
            start = cursor.position
            yield from cursor.accept(reasoning.closing)
            yield from cursor.skip("\n")
            self._emit_reasoning_tag(cursor.text[start : cursor.position])
        elif reasoning and reasoning.closes_unopened and (yield from cursor.accept(reasoning.closing)):
            yield from cursor.skip("\n")
            self._emit_reasoning_tag(cursor.text[: cursor.position])
        yield from self._read_answer((yield from self._read_answer_opening()))

    def _read_answer_opening(self) -> ParseCoroutine[list[str]]:
        """Moves past the tag that some models put before their content, and returns the one that will close it."""
        cursor = self._cursor
        reasoning = self._options.reasoning_format
        if not (reasoning and reasoning.answer_tags) or self.is_grammar_enforced:
            return []
        opening, closing = reasoning.answer_tags
        start = cursor.position
        if not (yield from cursor.accept(opening)):
            return []
        self._emit_reasoning_tag(cursor.text[start : cursor.position])
        return [closing]

    def _read_answer(self, tags: list[str]) -> ParseCoroutine[None]:
        """Reads content and calls. `tags` are the reasoning's, if they may yet come."""
        cursor = self._cursor
        call_format = self._options.tool_call_format
        if not call_format:
            while tag := (yield from cursor.read_until(tags, self._emit_content)):
                cursor.position += len(tag)
                self._emit_reasoning_tag(tag)
            return
        yield from self._read_calls(call_format)
        marks = [] if self._options.calls_only_at_start and not self.num_tool_calls else [*self._call_marks(), *tags]
        stray_tags = self._stray_tags()
        while not self.is_finished:
            mark = yield from cursor.read_until([*marks, *stray_tags], self._emit_content)
            if not mark:
                break
            if mark in stray_tags:
                cursor.position += len(mark)
                continue
            start = cursor.position
            if mark in call_format.unmarked_prefixes and not (yield from self._try_calls(call_format, mark)):
                self._emit_content(cursor.text[start : cursor.position])
            elif mark not in tags:
                cursor.position = start
                yield from self._read_calls(call_format)
            if cursor.position == start:
                cursor.position += len(mark)
                if mark in tags:
                    self._emit_reasoning_tag(mark)
                else:
                    self._emit_content(mark)

    def _read_reasoning(self, closing: str) -> ParseCoroutine[bool]:
        """Reads up to the closing tag, or up to the calls that the model makes without it. Returns whether it did so.

        A call that is followed by the closing tag and an answer was only a draft. So the text from the first whole
        call on is held back until that is known.
        """
        cursor = self._cursor
        call_format = self._options.tool_call_format
        marks = [closing, *self._call_marks()]
        first_call: int | None = None

        def emit_unless_held(text: str) -> None:
            if first_call is None:
                self._emit_reasoning(text)

        self.is_reasoning = True
        while (mark := (yield from cursor.read_until(marks, emit_unless_held))) not in ("", closing):
            assert call_format
            start = cursor.position
            self.is_reasoning = False
            is_call = yield from self._try_calls(call_format, mark)
            self.is_reasoning = True
            if not is_call:  # the attempt may have run into the closing tag
                closed_at = cursor.text.find(closing, start, cursor.position)
                cursor.position = max(start + len(mark), cursor.position - len(closing) if closed_at < 0 else closed_at)
                emit_unless_held(cursor.text[start : cursor.position])
            elif first_call is None:
                first_call = start
        self.is_reasoning = False
        if first_call is None:
            return False
        end = cursor.position
        yield from cursor.accept(closing)
        # A grammar has made only the calls that it let the reply end with.
        if (yield from cursor.is_at_end()) and not (mark and self.is_grammar_enforced):
            cursor.position = first_call
            return True
        self._emit_reasoning(cursor.text[first_call:end])
        cursor.position = end
        return False

    def _call_marks(self) -> list[str]:
        """Returns what may begin a call in the middle of a text. A grammar enforces only those with triggers."""
        call_format = self._options.tool_call_format
        if not call_format:
            return []
        if self.is_grammar_enforced:
            return call_format.triggers
        return list(
            filter(None, [*call_format.triggers, *call_format.unmarked_prefixes, call_format.short_call_prefix])
        )

    def _stray_tags(self) -> tuple[str, ...]:
        """Returns the tags that are dropped wherever they stand outside a call."""
        call_format = self._options.tool_call_format
        # Under a grammar that allows text too, what follows such a tag is unconstrained, and so is no call.
        is_text = self.is_grammar_enforced and not self._options.is_call_required
        return call_format.stray_tags if call_format and not is_text else ()

    def _skip_stray_tags(self) -> ParseCoroutine[None]:
        for tag in self._stray_tags():
            yield from self._cursor.accept(tag)

    def _try_calls(self, call_format: ToolCallFormat, mark: str) -> ParseCoroutine[bool]:
        """Returns whether whole calls begin here, and moves past them, or to where they prove malformed.

        It passes nothing on. Calls that begin with a mere bracket count only if they end the reply.
        """
        cursor = self._cursor
        trial = StreamingParser(replace(self._options, is_call_required=False, stops_after_first_call=False), cursor)
        yield from trial._read_calls(call_format)
        if not trial.num_tool_calls:
            return False
        counts = True
        if mark in call_format.unmarked_prefixes:
            if reasoning := self._options.reasoning_format:
                yield from cursor.accept(reasoning.closing)
            yield from self._skip_stray_tags()
            counts = yield from cursor.is_at_end()
        cursor.position = trial._last_call_end
        return counts

    def _read_calls(self, call_format: ToolCallFormat) -> ParseCoroutine[None]:
        """Reads the calls that begin here, if any. What turns out not to be a call is emitted as content."""
        cursor = self._cursor
        yield from self._skip_stray_tags()
        start = self._cursor.position
        try:
            other_openings = () if self._options.calls_only_at_start else call_format.other_openings
            for opening in (call_format.opening, *other_openings):
                if (yield from cursor.accept(opening)):
                    break
            else:
                return
            while True:
                allows_short_prefix = call_format.short_call_prefix and not self.is_grammar_enforced
                if not (allows_short_prefix and (yield from cursor.accept(call_format.short_call_prefix))):
                    yield from cursor.expect(call_format.call_prefix)
                yield from call_format.syntax.read(cursor, self)
                yield from self._read_call_end(call_format)
                self._finish_call()
                start = cursor.position
                if self.is_finished or (call_format.closing and (yield from cursor.accept(call_format.closing))):
                    return
                if not (yield from self._read_separator(call_format)):
                    return
                start = cursor.position
        except MalformedCallError:
            self._abandon_call(start)

    def _read_separator(self, call_format: ToolCallFormat) -> ParseCoroutine[bool]:
        """Moves past what stands between two calls of one list, and returns whether another call follows."""
        cursor = self._cursor
        separator = call_format.separator or ""
        is_list = call_format.closing or split_literal(separator)
        if is_list and (yield from cursor.accept(separator)):
            return True
        if call_format.first_call_prefix:
            return False
        # Bare JSON objects come with or without a semicolon between them.
        start = cursor.position
        yield from cursor.accept(";")
        next_call = cursor.position
        for prefix in call_format.unmarked_prefixes:
            if (yield from cursor.accept(prefix)):
                cursor.position = next_call
                return True
        cursor.position = start
        return False

    def _read_call_end(self, call_format: ToolCallFormat) -> ParseCoroutine[None]:
        """Reads a call's suffix. Models sometimes omit it, which is accepted if the call is known to be whole."""
        cursor = self._cursor
        if (yield from cursor.accept(call_format.call_suffix)):
            return
        if (yield from cursor.accept(split_literal(call_format.call_suffix)[0])):
            return
        if not call_format.syntax.is_self_delimiting:
            raise MalformedCallError
        start = cursor.position
        following = [
            call_format.call_prefix,
            call_format.closing,
            self._options.reasoning_format.closing if self._options.reasoning_format else "",
        ]
        for mark in filter(None, following):
            if (yield from cursor.accept(mark)):
                cursor.position = start
                return
        if not (yield from cursor.is_at_end()):
            raise MalformedCallError

    def _read_harmony_messages(self) -> ParseCoroutine[None]:
        """Reads a Harmony reply: a series of messages, each with a header and a body."""
        cursor = self._cursor
        in_analysis = self._options.starts_in_reasoning
        while not self.is_finished and (yield from cursor.peek()):
            start = cursor.position
            header = list[str]()
            if in_analysis:
                header.append("<|channel|>analysis")
                in_analysis = False
            elif (yield from self._at_header()):
                yield from cursor.read_until(["<|message|>"], header.append)
                yield from cursor.accept("<|message|>")
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", "".join(header))
            if recipient and recipient[1] != "assistant":
                try:
                    self.begin_call(recipient[1])
                    yield from cursor.skip()
                    yield from cursor.read_value(self.add_arguments)
                    self._finish_call()
                except MalformedCallError:
                    self._abandon_call(start)
            if "<|channel|>analysis" in "".join(header) and not recipient:
                self.is_reasoning = True
                yield from cursor.read_until(_MESSAGE_ENDS, self._emit_reasoning)
                self.is_reasoning = False
            elif not self.is_finished:
                yield from cursor.read_until(_MESSAGE_ENDS, self._emit_content)
            yield from cursor.accept("<|end|>")

    def _at_header(self) -> ParseCoroutine[bool]:
        for beginning in ("<|start|>", "<|channel|>", "to="):
            start = self._cursor.position
            if (yield from self._cursor.accept(beginning)):
                self._cursor.position = start
                return True
        return False

    def _emit_call_start(self) -> None:
        call_format = self._options.tool_call_format or HARMONY_TOOL_CALLS
        number = self._options.num_previous_calls + self.num_tool_calls
        self._delta.tool_calls.append(
            ToolCallDelta(self.num_tool_calls, "", call_format.new_call_id(self._name, number), self._name)
        )
        self.num_tool_calls += 1

    def _finish_call(self) -> None:
        """Ends the call that is being read, and emits it unless it has been streamed already."""
        if not self._options.is_call_required:
            arguments = "".join(self._arguments)
            if not isinstance(from_json(arguments), dict):
                raise MalformedCallError
            self._emit_call_start()
            self._delta.tool_calls[-1].arguments = arguments
        self._name = ""
        self._arguments = []
        self.is_finished = self._options.stops_after_first_call
        self._last_call_end = self._cursor.position

    def _abandon_call(self, start: int) -> None:
        """Emits a malformed call's text, from `start` on, as content."""
        if not (self._options.is_call_required and self._name):  # such a call was streamed, and was only cut short
            self._emit_content(self._cursor.text[start : self._cursor.position])
        self._name = ""
        self._arguments = []

    def _emit_reasoning_tag(self, text: str) -> None:
        if not self._options.separate_reasoning:
            self._emit_content(text)

    def _emit_reasoning(self, text: str) -> None:
        if self._options.separate_reasoning:
            self._delta.reasoning += text
        else:
            self._emit_content(text)

    def _emit_content(self, text: str) -> None:
        trimmed = text.rstrip(WHITESPACE_CHARACTERS) if self._options.tool_call_format else text
        if trimmed:
            whole = self._held_space + trimmed
            if self.num_tool_calls and not self._has_content:
                whole = whole.lstrip(WHITESPACE_CHARACTERS)
            self._delta.content += whole
            self._held_space = ""
            self._has_content = True
        self._held_space += text[len(trimmed) :]
