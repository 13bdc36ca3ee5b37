"""A question over a long text, and the ways that an answer is scored, each from 0 to 1."""

import difflib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

_WORD = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")  # Chinese goes by characters

AnswerScorer = Callable[[str, str], float]  # of a reply, against one right answer


@dataclass(frozen=True)
class EvalSample:
    prompt: str
    answers: tuple[str, ...]
    scorer: AnswerScorer
    max_tokens: int
    documents: tuple[str, ...] = ()  # within the prompt
    reply_prefix: str = ""  # that the reply is made to begin with

    def score(self, reply: str) -> float:
        return max(self.scorer(reply, answer) for answer in self.answers)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _harmonic(common: int, ours: int, theirs: int) -> float:
    return 2 * common / (ours + theirs) if common else 0.0


def contains_answer(reply: str, answer: str) -> float:
    """As whole words."""
    return float(f" {' '.join(_words(answer))} " in f" {' '.join(_words(reply))} ")


def word_f1(reply: str, answer: str) -> float:
    ours, theirs = (Counter(w for w in _words(text) if w not in ("a", "an", "the")) for text in (reply, answer))
    return _harmonic((ours & theirs).total(), ours.total(), theirs.total())


def rouge_l(reply: str, answer: str) -> float:
    ours, theirs = _words(reply), _words(answer)
    longest = [0] * (len(theirs) + 1)  # common subsequence, with each of the answer's beginnings
    for word in ours:
        before = longest[:]
        for i, other in enumerate(theirs):
            longest[i + 1] = before[i] + 1 if word == other else max(longest[i], before[i + 1])
    return _harmonic(longest[-1], len(ours), len(theirs))


def number_match(reply: str, answer: str) -> float:
    """The share of the reply's numbers that are the answer's."""
    ours, theirs = (re.findall(r"\d+", text) for text in (reply, answer))
    return sum(number in theirs[:1] for number in ours) / max(1, len(ours))


def code_similarity(reply: str, answer: str) -> float:
    """Of the first line that is neither a comment nor a fence."""
    lines = (line.strip() for line in reply.splitlines())
    first = next((line for line in lines if line and not line.startswith(("`", "#", "//"))), "")
    return difflib.SequenceMatcher(None, first, answer.strip(), autojunk=False).ratio()


def choice_match(reply: str, answer: str) -> float:
    return float(re.findall(r"\b[A-D]\b", reply)[:1] == [answer.strip()])
