"""The seeded tasks. Each hides facts in filler, and fills about `length` tokens with the chat template's."""

import itertools
import random
import re
from collections.abc import Callable, Iterator

from shoal.configs.errors import StartupError
from shoal.ops.eval.samples import EvalSample, contains_answer

ANSWER_TOKENS = 16
MIN_PROMPT_TOKENS = 512

_RESERVE = 96  # tokens, for the template and the question
_TOGETHER = 4  # needles in one text, and documents in one prompt
_PLACES = ("library", "harbor", "garden", "museum", "bakery", "station", "theater", "castle", "orchard", "bridge")
_PHRASES = (
    "The ferry captain|A traveling clerk|The miller|An old surveyor|The night porter|A young weaver|The town council",
    "inspected|repainted|measured|described|sold|repaired|sketched|counted|praised|forgot",
    "the copper roofs|a row of lanterns|the grain carts|two fishing boats|the river wall|some empty barrels",
    "before the first frost|on market day|after a long quarrel|in heavy rain|at the end of spring|without any help",
)


class FillerText:
    """Sentences of a text, or made-up ones."""

    def __init__(self, count_tokens: Callable[[str], int], text: str | None) -> None:
        self._count = count_tokens
        if text is None:
            own = [f"{' '.join(words)}." for words in itertools.product(*(row.split("|") for row in _PHRASES))]
            random.Random(0).shuffle(own)
        else:
            own = re.findall(r"\S.{0,400}?(?:[.!?](?= )|。|$)|\S.{0,400}", " ".join(text.split()))
        if not own:
            raise StartupError("--text is empty")
        self._sentences = own

    def take(self, rng: random.Random, tokens: int, facts: list[str]) -> list[str]:
        """From some place on, as many as leave room for the facts."""
        start, taken = rng.randrange(len(self._sentences)), list[str]()
        tokens -= sum(self._count(f" {fact}") for fact in facts)
        for sentence in itertools.islice(itertools.cycle(self._sentences), start, None):
            if (tokens := tokens - max(1, self._count(f" {sentence}"))) < 0:
                break
            taken.append(sentence)
        return taken


def _hidden(sentences: list[str], facts: dict[float, str]) -> str:
    """Each fact at its depth, but within 5% to 85% of the text: sparse attention always keeps both ends."""
    sentences, ends = list(sentences), list(itertools.accumulate(map(len, sentences), initial=0))
    for depth, fact in sorted(facts.items(), reverse=True):
        sentences.insert(sum(end < (0.05 + 0.8 * depth) * ends[-1] for end in ends), fact)
    return " ".join(sentences)


def _codes(rng: random.Random, count: int) -> dict[str, str]:
    return {place: str(rng.randrange(10000, 100000)) for place in rng.sample(_PLACES, count)}


def _fact(place: str, code: str) -> str:
    return f"The pass code for the {place} is {code}."


def _asking(text: str, place: str, code: str, documents: tuple[str, ...] = ()) -> EvalSample:
    """The reply is begun, or a small model's score would turn on whether its first word is a refusal."""
    question, opening = f"What is the pass code for the {place}?", f"The pass code for the {place} is"
    return EvalSample(f"{text}\n\n{question}", (code,), contains_answer, ANSWER_TOKENS, documents, opening)


def needle(rng: random.Random, filler: FillerText, length: int, count: int) -> Iterator[EvalSample]:
    """One text, with another needle each time, at even steps of depth."""
    sentences = filler.take(rng, length - _RESERVE, [_fact(_PLACES[0], "00000")])
    for nth in reversed(range(count)):
        ((place, code),) = _codes(rng, 1).items()
        yield _asking(_hidden(sentences, {(nth + 0.5) / count: _fact(place, code)}), place, code)


def multi_needle(rng: random.Random, filler: FillerText, length: int, count: int) -> Iterator[EvalSample]:
    """Each text has several needles, and is asked about each."""
    while True:
        codes = _codes(rng, _TOGETHER)
        facts = {(nth + rng.random()) / _TOGETHER: _fact(*pair) for nth, pair in enumerate(codes.items())}
        text = _hidden(filler.take(rng, length - _RESERVE, list(facts.values())), facts)
        yield from (_asking(text, *pair) for pair in codes.items())


def multi_document(rng: random.Random, filler: FillerText, length: int, count: int) -> Iterator[EvalSample]:
    """Each document has a needle. They come in another order for each question."""
    while True:
        codes, each = _codes(rng, _TOGETHER), (length - _RESERVE) // _TOGETHER - 8
        facts = list(itertools.starmap(_fact, codes.items()))
        documents = [_hidden(filler.take(rng, each, [fact]), {rng.random(): fact}) for fact in facts]
        for order, pair in zip(
            rng.sample([*itertools.permutations(documents)], len(codes)), codes.items(), strict=True
        ):
            text = "\n\n".join(f"Document {number}: {own}" for number, own in enumerate(order, 1))
            yield _asking(text, *pair, order)


TASKS = {"needle": needle, "multi-needle": multi_needle, "multi-document": multi_document}


def make_samples(task: str, filler: FillerText, length: int, count: int, seed: int) -> list[EvalSample]:
    return list(itertools.islice(TASKS[task](random.Random(f"{task}/{length}/{seed}"), filler, length, count), count))
