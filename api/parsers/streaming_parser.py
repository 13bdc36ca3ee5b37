"""The one parser: splits a reply, as it comes, into reasoning, content and calls."""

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
    """What the replies to one prompt may hold."""

    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # the prompt has begun the reasoning
    separate_reasoning: bool = True  # or else the reasoning stays in the content, with its tags
    tool_call_format: ToolCallFormat | None = None
    tools: Mapping[str, FunctionDefinition] = field(default_factory=dict)
    is_grammar_enforced: bool = False  # a grammar makes the calls
    is_call_required: bool = False  # and allows nothing else, so they are passed on before they are whole
    calls_only_at_start: bool = False  # content that has begun holds no call
    stops_after_first_call: bool = False  # the reply ends with its first call
    num_previous_calls: int = 0  # in the conversation
    visible_special_token_ids: frozenset[int] = frozenset()  # special tokens that the reader must see


@dataclass(slots=True)
class ToolCallDelta:
    index: int
    arguments: str = ""
    id: str = ""  # these two only in a call's first part
    name: str = ""


@dataclass(slots=True)
class ParsedDelta:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


def merge_tool_call_deltas(known: list[ToolCallDelta], parts: list[ToolCallDelta]) -> None:
    for part in parts:
        if known and known[-1].index == part.index:
            known[-1].arguments += part.arguments
        else:
            known.append(part)


class StreamingParser:
    def __init__(self, expected: ParseOptions, cursor: TextCursor | None = None) -> None:
        self.num_tool_calls = 0
        self._last_call_end = 0  # in the text
        self.is_reasoning = False
        self.is_finished = False  # nothing more is wanted of the model
        self.is_grammar_enforced, self._expected = expected.is_grammar_enforced, expected
        self._cursor, self._said = cursor or TextCursor(), ParsedDelta()
        self._name, self._arguments = "", list[str]()  # of the call that is being read
        self._space, self._has_content = "", False  # white space is held back, since a call may follow
        self._reading = self._read_channels() if expected.reasoning_format is HARMONY_REASONING else self._read()

    def feed(self, text: str, last: bool = False) -> ParsedDelta:
        self._cursor.text += text
        self._cursor.is_complete = last
        next(self._reading, None)
        if last and not self.num_tool_calls:
            self._said.content += self._space
        said, self._said = self._said, ParsedDelta()
        return said

    # As a `Draft`

    def begin_call(self, name: str) -> FunctionDefinition:
        if name not in self._expected.tools:
            raise MalformedCallError
        self._name = name
        if self._expected.is_call_required:
            self._announce()
        return self._expected.tools[name]

    def add_arguments(self, arguments: str) -> None:
        if not self._expected.is_call_required:
            self._arguments.append(arguments)
        elif arguments:
            merge_tool_call_deltas(self._said.tool_calls, [ToolCallDelta(self.num_tool_calls - 1, arguments)])

    # The text

    def _read(self) -> ParseCoroutine[None]:
        cursor, expected = self._cursor, self._expected
        if (think := expected.reasoning_format) and (
            (yield from cursor.accept(think.opening)) or expected.starts_in_reasoning
        ):
            self._tag(cursor.text[: cursor.position])
            if (yield from self._read_reasoning(think.closing)):
                yield from self._read_answer([think.closing])
                return
            start = cursor.position
            yield from cursor.accept(think.closing)
            yield from cursor.skip("\n")
            self._tag(cursor.text[start : cursor.position])
        yield from self._read_answer([])

    def _read_answer(self, tags: list[str]) -> ParseCoroutine[None]:
        """Reads content and calls. `tags` are the reasoning's, if they may yet come."""
        cursor, form = self._cursor, self._expected.tool_call_format
        if not form:
            yield from cursor.read_until([], self._say)
            return
        yield from self._read_calls(form)
        marks = [] if self._expected.calls_only_at_start and not self.num_tool_calls else [*self._call_marks(), *tags]
        while not self.is_finished and (mark := (yield from cursor.read_until(marks, self._say))):
            start = cursor.position
            if mark in form.unmarked_prefixes and not (yield from self._try_calls(form, mark)):
                self._say(cursor.text[start : cursor.position])
            elif mark not in tags:
                cursor.position = start
                yield from self._read_calls(form)
            if cursor.position == start:
                cursor.position += len(mark)
                (self._tag if mark in tags else self._say)(mark)

    def _read_reasoning(self, closing: str) -> ParseCoroutine[bool]:
        """Reads up to the closing tag, or up to the calls that the model makes without it. Returns whether it did so.

        A call that is followed by the closing tag and an answer was only a draft. So the text from the first whole
        call on is held back until that is known.
        """
        cursor, form = self._cursor, self._expected.tool_call_format
        marks = [closing, *self._call_marks()]
        first_call: int | None = None

        def think(text: str) -> None:
            if first_call is None:
                self._think(text)

        self.is_reasoning = True
        while (mark := (yield from cursor.read_until(marks, think))) not in ("", closing):
            assert form
            start = cursor.position
            self.is_reasoning = False
            is_call = yield from self._try_calls(form, mark)
            self.is_reasoning = True
            if not is_call:  # the attempt may have run into the closing tag
                closed_at = cursor.text.find(closing, start, cursor.position)
                cursor.position = max(start + len(mark), cursor.position - len(closing) if closed_at < 0 else closed_at)
                think(cursor.text[start : cursor.position])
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
        self._think(cursor.text[first_call:end])
        cursor.position = end
        return False

    def _call_marks(self) -> list[str]:
        """Returns what may begin a call in the middle of a text. A grammar enforces only those with triggers."""
        form = self._expected.tool_call_format
        if not form:
            return []
        if self.is_grammar_enforced:
            return form.triggers
        return list(filter(None, [*form.triggers, *form.unmarked_prefixes, form.short_call_prefix]))

    def _try_calls(self, form: ToolCallFormat, mark: str) -> ParseCoroutine[bool]:
        """Returns whether whole calls begin here, and moves past them, or to where they prove malformed.

        It passes nothing on. Calls that begin with a mere bracket count only if they end the reply.
        """
        cursor = self._cursor
        trial = StreamingParser(replace(self._expected, is_call_required=False, stops_after_first_call=False), cursor)
        yield from trial._read_calls(form)
        if not trial.num_tool_calls:
            return False
        counts = True
        if mark in form.unmarked_prefixes:
            if think := self._expected.reasoning_format:
                yield from cursor.accept(think.closing)
            counts = yield from cursor.is_at_end()
        cursor.position = trial._last_call_end
        return counts

    def _read_calls(self, form: ToolCallFormat) -> ParseCoroutine[None]:
        """What turns out to be no call is content."""
        cursor, start = self._cursor, self._cursor.position
        try:
            for opening in (form.opening, *(() if self._expected.calls_only_at_start else form.other_openings)):
                if (yield from cursor.accept(opening)):
                    break
            else:
                return
            while True:
                if (
                    self.is_grammar_enforced
                    or not form.short_call_prefix
                    or not (yield from cursor.accept(form.short_call_prefix))
                ):
                    yield from cursor.expect(form.call_prefix)
                yield from form.syntax.read(cursor, self)
                yield from self._read_call_end(form)
                self._close()
                start = cursor.position
                if self.is_finished or (form.closing and (yield from cursor.accept(form.closing))):
                    return
                if not (form.closing or split_literal(form.separator or "")) or not (
                    yield from cursor.accept(form.separator or "")
                ):
                    return
                start = cursor.position
        except MalformedCallError:
            self._give_up(start)

    def _read_call_end(self, form: ToolCallFormat) -> ParseCoroutine[None]:
        """Models sometimes omit a call's last tag. The call is good if it is known to be whole without that."""
        cursor = self._cursor
        if (yield from cursor.accept(form.call_suffix)) or (
            yield from cursor.accept(split_literal(form.call_suffix)[0])
        ):
            return
        if not form.syntax.is_self_delimiting:
            raise MalformedCallError
        start = cursor.position
        following = [
            form.call_prefix,
            form.closing,
            self._expected.reasoning_format.closing if self._expected.reasoning_format else "",
        ]
        for mark in filter(None, following):
            if (yield from cursor.accept(mark)):
                cursor.position = start
                return
        if not (yield from cursor.is_at_end()):
            raise MalformedCallError

    def _read_channels(self) -> ParseCoroutine[None]:
        """Messages, each a header and a body."""
        cursor = self._cursor
        in_analysis = self._expected.starts_in_reasoning
        while not self.is_finished and (yield from cursor.peek()):
            start, header = cursor.position, list[str]()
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
                    self._close()
                except MalformedCallError:
                    self._give_up(start)
            if "<|channel|>analysis" in "".join(header) and not recipient:
                self.is_reasoning = True
                yield from cursor.read_until(_MESSAGE_ENDS, self._think)
                self.is_reasoning = False
            elif not self.is_finished:
                yield from cursor.read_until(_MESSAGE_ENDS, self._say)
            yield from cursor.accept("<|end|>")

    def _at_header(self) -> ParseCoroutine[bool]:
        for beginning in ("<|start|>", "<|channel|>", "to="):
            start = self._cursor.position
            if (yield from self._cursor.accept(beginning)):
                self._cursor.position = start
                return True
        return False

    def _announce(self) -> None:
        form, number = (
            self._expected.tool_call_format or HARMONY_TOOL_CALLS,
            self._expected.num_previous_calls + self.num_tool_calls,
        )
        self._said.tool_calls.append(
            ToolCallDelta(self.num_tool_calls, "", form.new_call_id(self._name, number), self._name)
        )
        self.num_tool_calls += 1

    def _close(self) -> None:
        if not self._expected.is_call_required:
            if not isinstance(from_json(arguments := "".join(self._arguments)), dict):
                raise MalformedCallError
            self._announce()
            self._said.tool_calls[-1].arguments = arguments
        self._name, self._arguments, self.is_finished = "", [], self._expected.stops_after_first_call
        self._last_call_end = self._cursor.position

    def _give_up(self, start: int) -> None:
        if not (self._expected.is_call_required and self._name):  # that one has been passed on, and was cut short
            self._say(self._cursor.text[start : self._cursor.position])
        self._name, self._arguments = "", []

    def _tag(self, text: str) -> None:
        if not self._expected.separate_reasoning:
            self._say(text)

    def _think(self, text: str) -> None:
        if self._expected.separate_reasoning:
            self._said.reasoning += text
        else:
            self._say(text)

    def _say(self, text: str) -> None:
        solid = text.rstrip(WHITESPACE_CHARACTERS) if self._expected.tool_call_format else text
        if solid:
            whole = self._space + solid
            self._said.content += (
                whole.lstrip(WHITESPACE_CHARACTERS) if self.num_tool_calls and not self._has_content else whole
            )
            self._space, self._has_content = "", True
        self._space += text[len(solid) :]
