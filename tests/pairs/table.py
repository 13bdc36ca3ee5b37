"""`python -m tests.pairs.table` writes the manual's table of pairs, from what start-up says to each."""

import itertools
import re
import tempfile
from pathlib import Path

from tests.pairs.features import FEATURES
from tests.pairs.setup import Setup, Stock

PAGE = Path(__file__).parents[2] / "docs/combining.md"
PAIRS = [(a, b) for a, b in itertools.combinations(FEATURES, 2) if a.goes_with(b)]

_HEAD = "| Feature | Runs with | Is refused with |\n|---|---|---|\n"
_REASONS = "| Refused pair | What start-up says |\n|---|---|\n"


def write_tables(stock):
    refused = {pair: why for pair in PAIRS if (why := Setup(pair, stock, stock.folder).refusal())}
    rows = []
    for feature in FEATURES:
        others = {b if a is feature else a: (a, b) in refused for a, b in PAIRS if feature in (a, b)}
        names = [other.name for other in FEATURES if others.get(other)]
        count = f"{len(others) - len(names)} of {len(others)}"
        rows.append(
            f"| {feature.name}{f' (`{feature.family}`)' * bool(feature.family)} | {count} | {', '.join(names)} |\n"
        )
    reasons = (f"| {a.name} + {b.name} | {why} |\n" for (a, b), why in refused.items())
    return "".join([_HEAD, *rows, "\n", _REASONS, *reasons])


def read_tables():
    return _HEAD + PAGE.read_text().partition(_HEAD)[2]


def listed_as_refused():
    named = {feature.name: feature for feature in FEATURES}
    return {(named[a], named[b]) for a, b in re.findall(r"^\| (.+?) \+ (.+?) \|", read_tables(), re.MULTILINE)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        PAGE.write_text(PAGE.read_text().partition(_HEAD)[0] + write_tables(Stock(Path(folder))))
