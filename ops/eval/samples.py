"""Defines a question over a long text, and the metrics that score a reply to it from 0 to 1."""

import difflib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

_WORD = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")  # each Chinese character counts as a word

AnswerScorer = Callable[[str, str], float]  # (reply, one correct answer) -> score


@dataclass(frozen=True)
class EvalSample:
    """A prompt, its correct answers, and the metric that scores a reply."""

    prompt: str
    answers: tuple[str, ...]
    scorer: AnswerScorer
    max_tokens: int
    documents: tuple[str, ...] = ()  # the parts of the prompt that Blend may cache separately
    reply_prefix: str = ""  # text that the reply is forced to begin with

    def score(self, reply: str) -> float:
        """Returns the reply's best score against any of the correct answers."""
        return max(self.scorer(reply, answer) for answer in self.answers)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _f1(common: int, predicted: int, expected: int) -> float:
    """Returns the F1 score, from the numbers of common, predicted and expected words."""
    return 2 * common / (predicted + expected) if common else 0.0


def contains_answer(reply: str, answer: str) -> float:
    """Returns 1 if the reply contains the answer as whole words, and otherwise 0."""
    return float(f" {' '.join(_words(answer))} " in f" {' '.join(_words(reply))} ")


def word_f1(reply: str, answer: str) -> float:
    """Returns the F1 score of the reply's words against the answer's, ignoring articles."""
    predicted, expected = (
        Counter(word for word in _words(text) if word not in ("a", "an", "the")) for text in (reply, answer)
    )
    return _f1((predicted & expected).total(), predicted.total(), expected.total())


def rouge_l(reply: str, answer: str) -> float:
    """Returns ROUGE-L: the F1 score of the longest common subsequence of words."""
    predicted = _words(reply)
    expected = _words(answer)
    lcs_lengths = [0] * (len(expected) + 1)  # one for each prefix of the answer
    for word in predicted:
        previous_row = lcs_lengths[:]
        for i, other in enumerate(expected):
            lcs_lengths[i + 1] = previous_row[i] + 1 if word == other else max(lcs_lengths[i], previous_row[i + 1])
    return _f1(lcs_lengths[-1], len(predicted), len(expected))


def number_match(reply: str, answer: str) -> float:
    """Returns the share of the reply's numbers that equal the answer's first number."""
    predicted, expected = (re.findall(r"\d+", text) for text in (reply, answer))
    return sum(number in expected[:1] for number in predicted) / max(1, len(predicted))


def code_similarity(reply: str, answer: str) -> float:
    """Returns the answer's similarity to the reply's first line that is neither a comment nor a code fence."""
    lines = (line.strip() for line in reply.splitlines())
    first = next((line for line in lines if line and not line.startswith(("`", "#", "//"))), "")
    return difflib.SequenceMatcher(None, first, answer.strip(), autojunk=False).ratio()


def choice_match(reply: str, answer: str) -> float:
    """Returns 1 if the first choice letter (A to D) in the reply is the answer, and otherwise 0."""
    return float(re.findall(r"\b[A-D]\b", reply)[:1] == [answer.strip()])
