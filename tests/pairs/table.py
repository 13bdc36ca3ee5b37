"""`python -m tests.pairs.table` writes the manual's list of refused pairs, from what start-up says to each."""

import itertools
import re
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.pairs.features import FEATURES
from tests.pairs.scenario import CheckpointCache, FeatureScenario

PAGE = Path(__file__).parents[2] / "docs/combining.md"
PAIRS = [(a, b) for a, b in itertools.combinations(FEATURES, 2) if a.goes_with(b)]

_HEAD = "## Refused pairs\n\n"


def write_tables(checkpoints):
    """Returns the page's list. Features that are refused with the same others, for the same reason, share a line."""
    partners = defaultdict(list)
    for first, second in PAIRS:
        refusal = FeatureScenario((first, second), checkpoints, checkpoints.folder).refusal()
        if refusal:
            reason = re.sub(r"^--\S+ cannot be used: ", "", refusal)
            partners[first.name, reason].append(second.name)

    groups = defaultdict(list)
    for (name, reason), others in partners.items():
        groups[", ".join(others), reason].append(name)

    lines = [f"- **{', '.join(names)}** with **{others}**: {reason}.\n" for (others, reason), names in groups.items()]
    return _HEAD + "".join(lines)


def read_tables():
    """Returns the list as the page has it."""
    return _HEAD + PAGE.read_text().partition(_HEAD)[2]


def listed_as_refused():
    """Returns every pair of features that the page lists."""
    named = {feature.name: feature for feature in FEATURES}
    pairs = set()
    for firsts, seconds in re.findall(r"^- \*\*(.+?)\*\* with \*\*(.+?)\*\*", read_tables(), re.MULTILINE):
        for first, second in itertools.product(firsts.split(", "), seconds.split(", ")):
            pairs.add((named[first], named[second]))
    return pairs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        PAGE.write_text(PAGE.read_text().partition(_HEAD)[0] + write_tables(CheckpointCache(Path(folder))))
