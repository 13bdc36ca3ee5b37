"""Generates the seeded needle-in-a-haystack tasks.

Each hides facts (needles) in filler text, and its prompt has about `length` tokens, including the chat template's.
"""

import itertools
import random
import re
from collections.abc import Callable, Iterator

from shoal.configs.errors import StartupError
from shoal.ops.eval.samples import EvalSample, contains_answer

ANSWER_TOKENS = 16
MIN_PROMPT_TOKENS = 512

_RESERVED_TOKENS = 96  # for the chat template and the question
_NEEDLES_PER_PROMPT = 4  # in multi-needle, and also the number of documents in multi-document
_PLACES = ("library", "harbor", "garden", "museum", "bakery", "station", "theater", "castle", "orchard", "bridge")
_PHRASES = (
    "The ferry captain|A traveling clerk|The miller|An old surveyor|The night porter|A young weaver|The town council",
    "inspected|repainted|measured|described|sold|repaired|sketched|counted|praised|forgot",
    "the copper roofs|a row of lanterns|the grain carts|two fishing boats|the river wall|some empty barrels",
    "before the first frost|on market day|after a long quarrel|in heavy rain|at the end of spring|without any help",
)


class FillerText:
    """A source of filler sentences, taken from the user's text or made up if there is none."""

    def __init__(self, count_tokens: Callable[[str], int], text: str | None) -> None:
        self._count_tokens = count_tokens
        if text is None:
            sentences = [f"{' '.join(words)}." for words in itertools.product(*(row.split("|") for row in _PHRASES))]
            random.Random(0).shuffle(sentences)
        else:
            sentences = re.findall(r"\S.{0,400}?(?:[.!?](?= )|。|$)|\S.{0,400}", " ".join(text.split()))
        if not sentences:
            raise StartupError("--text is empty")
        self._sentences = sentences

    def take(self, rng: random.Random, tokens: int, facts: list[str]) -> list[str]:
        """Returns consecutive sentences from a random start, as many as fit in `tokens` beside the facts."""
        start = rng.randrange(len(self._sentences))
        taken = list[str]()
        tokens -= sum(self._count_tokens(f" {fact}") for fact in facts)
        for sentence in itertools.islice(itertools.cycle(self._sentences), start, None):
            tokens -= max(1, self._count_tokens(f" {sentence}"))
            if tokens < 0:
                break
            taken.append(sentence)
        return taken


def _insert_facts(sentences: list[str], facts: dict[float, str]) -> str:
    """Joins the sentences, with each fact at its depth, which is its key from 0 to 1.

    Depths map to 5% to 85% of the text, because sparse attention always keeps both ends.
    """
    sentences = list(sentences)
    ends = list(itertools.accumulate(map(len, sentences), initial=0))
    for depth, fact in sorted(facts.items(), reverse=True):
        sentences.insert(sum(end < (0.05 + 0.8 * depth) * ends[-1] for end in ends), fact)
    return " ".join(sentences)


def _random_codes(rng: random.Random, count: int) -> dict[str, str]:
    return {place: str(rng.randrange(10000, 100000)) for place in rng.sample(_PLACES, count)}


def _fact(place: str, code: str) -> str:
    return f"The pass code for the {place} is {code}."


def _question_sample(text: str, place: str, code: str, documents: tuple[str, ...] = ()) -> EvalSample:
    """Returns a sample that asks for one place's code.

    The reply is begun up to the code; otherwise a small model's score would depend on whether it opens with a refusal.
    """
    question = f"What is the pass code for the {place}?"
    reply_prefix = f"The pass code for the {place} is"
    return EvalSample(f"{text}\n\n{question}", (code,), contains_answer, ANSWER_TOKENS, documents, reply_prefix)


def needle(rng: random.Random, filler: FillerText, length: int, count: int) -> Iterator[EvalSample]:
    """Yields samples that share one text, each with a different needle, at even steps of depth."""
    sentences = filler.take(rng, length - _RESERVED_TOKENS, [_fact(_PLACES[0], "00000")])
    for index in reversed(range(count)):
        ((place, code),) = _random_codes(rng, 1).items()
        yield _question_sample(_insert_facts(sentences, {(index + 0.5) / count: _fact(place, code)}), place, code)


def multi_needle(rng: random.Random, filler: FillerText, length: int, count: int) -> Iterator[EvalSample]:
    """Yields samples without end. Each text has several needles, and there is a question about each."""
    while True:
        codes = _random_codes(rng, _NEEDLES_PER_PROMPT)
        facts = {(index + rng.random()) / _NEEDLES_PER_PROMPT: _fact(*pair) for index, pair in enumerate(codes.items())}
        text = _insert_facts(filler.take(rng, length - _RESERVED_TOKENS, list(facts.values())), facts)
        yield from (_question_sample(text, *pair) for pair in codes.items())


def multi_document(rng: random.Random, filler: FillerText, length: int, count: int) -> Iterator[EvalSample]:
    """Yields samples without end. Each document has one needle, and each question has them in a different order."""
    while True:
        codes = _random_codes(rng, _NEEDLES_PER_PROMPT)
        document_tokens = (length - _RESERVED_TOKENS) // _NEEDLES_PER_PROMPT - 8
        facts = list(itertools.starmap(_fact, codes.items()))
        documents = [_insert_facts(filler.take(rng, document_tokens, [fact]), {rng.random(): fact}) for fact in facts]
        orders = rng.sample([*itertools.permutations(documents)], len(codes))
        for order, pair in zip(orders, codes.items(), strict=True):
            text = "\n\n".join(f"Document {number}: {document}" for number, document in enumerate(order, 1))
            yield _question_sample(text, *pair, order)


TASKS = {"needle": needle, "multi-needle": multi_needle, "multi-document": multi_document}


def make_samples(task: str, filler: FillerText, length: int, count: int, seed: int) -> list[EvalSample]:
    """Returns `count` samples of a task. The same arguments always give the same samples."""
    rng = random.Random(f"{task}/{length}/{seed}")
    return list(itertools.islice(TASKS[task](rng, filler, length, count), count))
