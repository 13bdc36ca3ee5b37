"""The one parser: splits a reply, as it comes, into reasoning, content and calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shoal.api.dialects.bodies import from_json
from shoal.api.dialects.cursor import SPACE, Cursor, Malformed, Reading, words
from shoal.api.dialects.formats import CHANNEL_CALLS, CHANNELS, ThinkFormat, ToolFormat
from shoal.api.schemas import Tool

_MESSAGE_ENDS = ("<|end|>", "<|start|>", "<|channel|>")  # a model may begin its next header without ending a message


@dataclass(frozen=True)
class Expectation:
    """What the replies to one prompt may hold."""

    think: ThinkFormat | None = None
    thinking: bool = False  # the prompt has begun the reasoning
    separate: bool = True  # or else the reasoning stays in the content, with its tags
    calls: ToolFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    exact: bool = False  # a grammar makes the calls
    forced: bool = False  # and allows nothing else, so they are passed on before they are whole
    leading: bool = False  # content that has begun holds no call
    single: bool = False  # the reply ends with its first call
    calls_before: int = 0  # in the conversation
    shown: frozenset[int] = frozenset()  # special tokens that the reader must see


@dataclass(slots=True)
class CallPart:
    index: int
    arguments: str = ""
    id: str = ""  # these two only in a call's first part
    name: str = ""


@dataclass(slots=True)
class Said:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


def add_calls(known: list[CallPart], parts: list[CallPart]) -> None:
    for part in parts:
        if known and known[-1].index == part.index:
            known[-1].arguments += part.arguments
        else:
            known.append(part)


class Reader:
    def __init__(self, expected: Expectation, cursor: Cursor | None = None) -> None:
        self.calls = 0
        self._last_call_end = 0  # in the text
        self.is_reasoning = False
        self.finished = False  # nothing more is wanted of the model
        self.exact, self._expected = expected.exact, expected
        self._cursor, self._said = cursor or Cursor(), Said()
        self._name, self._arguments = "", list[str]()  # of the call that is being read
        self._space, self._has_content = "", False  # white space is held back, since a call may follow
        self._reading = self._read_channels() if expected.think is CHANNELS else self._read()

    def feed(self, text: str, last: bool = False) -> Said:
        self._cursor.text += text
        self._cursor.ended = last
        next(self._reading, None)
        if last and not self.calls:
            self._said.content += self._space
        said, self._said = self._said, Said()
        return said

    # As a `Draft`

    def begin(self, name: str) -> Tool:
        if name not in self._expected.tools:
            raise Malformed
        self._name = name
        if self._expected.forced:
            self._announce()
        return self._expected.tools[name]

    def add(self, arguments: str) -> None:
        if not self._expected.forced:
            self._arguments.append(arguments)
        elif arguments:
            add_calls(self._said.calls, [CallPart(self.calls - 1, arguments)])

    # The text

    def _read(self) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        if (think := expected.think) and ((yield from cursor.take(think.opening)) or expected.thinking):
            self._tag(cursor.text[: cursor.at])
            if (yield from self._read_reasoning(think.closing)):
                yield from self._read_answer([think.closing])
                return
            start = cursor.at
            yield from cursor.take(think.closing)
            yield from cursor.skip("\n")
            self._tag(cursor.text[start : cursor.at])
        yield from self._read_answer([])

    def _read_answer(self, tags: list[str]) -> Reading[None]:
        """Reads content and calls. `tags` are the reasoning's, if they may yet come."""
        cursor, form = self._cursor, self._expected.calls
        if not form:
            yield from cursor.until([], self._say)
            return
        yield from self._read_calls(form)
        marks = [] if self._expected.leading and not self.calls else [*self._call_marks(), *tags]
        while not self.finished and (mark := (yield from cursor.until(marks, self._say))):
            start = cursor.at
            if mark in form.bare_starts and not (yield from self._try_calls(form, mark)):
                self._say(cursor.text[start : cursor.at])
            elif mark not in tags:
                cursor.at = start
                yield from self._read_calls(form)
            if cursor.at == start:
                cursor.at += len(mark)
                (self._tag if mark in tags else self._say)(mark)

    def _read_reasoning(self, closing: str) -> Reading[bool]:
        """Reads up to the closing tag, or up to the calls that the model makes without it. Returns whether it did so.

        A call that is followed by the closing tag and an answer was only a draft. So the text from the first whole
        call on is held back until that is known.
        """
        cursor, form = self._cursor, self._expected.calls
        marks = [closing, *self._call_marks()]
        first_call: int | None = None

        def think(text: str) -> None:
            if first_call is None:
                self._think(text)

        self.is_reasoning = True
        while (mark := (yield from cursor.until(marks, think))) not in ("", closing):
            assert form
            start = cursor.at
            self.is_reasoning = False
            is_call = yield from self._try_calls(form, mark)
            self.is_reasoning = True
            if not is_call:  # the attempt may have run into the closing tag
                closed_at = cursor.text.find(closing, start, cursor.at)
                cursor.at = max(start + len(mark), cursor.at - len(closing) if closed_at < 0 else closed_at)
                think(cursor.text[start : cursor.at])
            elif first_call is None:
                first_call = start
        self.is_reasoning = False
        if first_call is None:
            return False
        end = cursor.at
        yield from cursor.take(closing)
        # A grammar has made only the calls that it let the reply end with.
        if (yield from cursor.at_end()) and not (mark and self.exact):
            cursor.at = first_call
            return True
        self._think(cursor.text[first_call:end])
        cursor.at = end
        return False

    def _call_marks(self) -> list[str]:
        """Returns what may begin a call in the middle of a text. A grammar enforces only those with triggers."""
        form = self._expected.calls
        if not form:
            return []
        if self.exact:
            return form.triggers
        return list(filter(None, [*form.triggers, *form.bare_starts, form.short_before]))

    def _try_calls(self, form: ToolFormat, mark: str) -> Reading[bool]:
        """Returns whether whole calls begin here, and moves past them, or to where they prove malformed.

        It passes nothing on. Calls that begin with a mere bracket count only if they end the reply.
        """
        cursor = self._cursor
        trial = Reader(replace(self._expected, forced=False, single=False), cursor)
        yield from trial._read_calls(form)
        if not trial.calls:
            return False
        counts = True
        if mark in form.bare_starts:
            if think := self._expected.think:
                yield from cursor.take(think.closing)
            counts = yield from cursor.at_end()
        cursor.at = trial._last_call_end
        return counts

    def _read_calls(self, form: ToolFormat) -> Reading[None]:
        """What turns out to be no call is content."""
        cursor, start = self._cursor, self._cursor.at
        try:
            for opening in (form.opening, *(() if self._expected.leading else form.other_openings)):
                if (yield from cursor.take(opening)):
                    break
            else:
                return
            while True:
                if self.exact or not form.short_before or not (yield from cursor.take(form.short_before)):
                    yield from cursor.expect(form.before)
                yield from form.body.read(cursor, self)
                yield from self._read_call_end(form)
                self._close()
                start = cursor.at
                if self.finished or (form.closing and (yield from cursor.take(form.closing))):
                    return
                if not (form.closing or words(form.between or "")) or not (yield from cursor.take(form.between or "")):
                    return
                start = cursor.at
        except Malformed:
            self._give_up(start)

    def _read_call_end(self, form: ToolFormat) -> Reading[None]:
        """Models sometimes omit a call's last tag. The call is good if it is known to be whole without that."""
        cursor = self._cursor
        if (yield from cursor.take(form.after)) or (yield from cursor.take(words(form.after)[0])):
            return
        if not form.body.ends_itself:
            raise Malformed
        start = cursor.at
        following = [form.before, form.closing, self._expected.think.closing if self._expected.think else ""]
        for mark in filter(None, following):
            if (yield from cursor.take(mark)):
                cursor.at = start
                return
        if not (yield from cursor.at_end()):
            raise Malformed

    def _read_channels(self) -> Reading[None]:
        """Messages, each a header and a body."""
        cursor = self._cursor
        in_analysis = self._expected.thinking
        while not self.finished and (yield from cursor.peek()):
            start, header = cursor.at, list[str]()
            if in_analysis:
                header.append("<|channel|>analysis")
                in_analysis = False
            elif (yield from self._at_header()):
                yield from cursor.until(["<|message|>"], header.append)
                yield from cursor.take("<|message|>")
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", "".join(header))
            if recipient and recipient[1] != "assistant":
                try:
                    self.begin(recipient[1])
                    yield from cursor.skip()
                    yield from cursor.value(self.add)
                    self._close()
                except Malformed:
                    self._give_up(start)
            if "<|channel|>analysis" in "".join(header) and not recipient:
                self.is_reasoning = True
                yield from cursor.until(_MESSAGE_ENDS, self._think)
                self.is_reasoning = False
            elif not self.finished:
                yield from cursor.until(_MESSAGE_ENDS, self._say)
            yield from cursor.take("<|end|>")

    def _at_header(self) -> Reading[bool]:
        for beginning in ("<|start|>", "<|channel|>", "to="):
            start = self._cursor.at
            if (yield from self._cursor.take(beginning)):
                self._cursor.at = start
                return True
        return False

    def _announce(self) -> None:
        form, number = self._expected.calls or CHANNEL_CALLS, self._expected.calls_before + self.calls
        self._said.calls.append(CallPart(self.calls, "", form.new_id(self._name, number), self._name))
        self.calls += 1

    def _close(self) -> None:
        if not self._expected.forced:
            if not isinstance(from_json(arguments := "".join(self._arguments)), dict):
                raise Malformed
            self._announce()
            self._said.calls[-1].arguments = arguments
        self._name, self._arguments, self.finished = "", [], self._expected.single
        self._last_call_end = self._cursor.at

    def _give_up(self, start: int) -> None:
        if not (self._expected.forced and self._name):  # that one has been passed on, and was cut short
            self._say(self._cursor.text[start : self._cursor.at])
        self._name, self._arguments = "", []

    def _tag(self, text: str) -> None:
        if not self._expected.separate:
            self._say(text)

    def _think(self, text: str) -> None:
        if self._expected.separate:
            self._said.reasoning += text
        else:
            self._say(text)

    def _say(self, text: str) -> None:
        solid = text.rstrip(SPACE) if self._expected.calls else text
        if solid:
            whole = self._space + solid
            self._said.content += whole.lstrip(SPACE) if self.calls and not self._has_content else whole
            self._space, self._has_content = "", True
        self._space += text[len(solid) :]
