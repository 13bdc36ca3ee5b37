"""Each pair of features runs in one fleet, or is refused at start-up. A fleet has several, so that few are needed."""

import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from tests.pairs import table
from tests.pairs.features import FAILOVER, FEATURES, KEEPING_KV, UNTESTABLE_SETS, WEIGHT_SYNCS
from tests.pairs.fleet import FeatureFleet
from tests.pairs.scenario import TOKENS, CheckpointCache, FeatureScenario
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.models.adapters import load_adapters
from tests.support.models.images import VISION_SHAPES

MOST_FEATURES, MOST_RANKS = 8, 4
REFUSED = table.listed_as_refused()


def among(features):
    return list(itertools.combinations(sorted(features, key=FEATURES.index), 2))


def tried(features):
    """The pairs that a fleet of those answers for. Bits cannot be compared once KV has been kept, and a model that
    makes vectors has no streams."""
    pairs = among(features)
    if KEEPING_KV in features:
        later = {own for own in FEATURES[FEATURES.index(KEEPING_KV) + 1 :] if own.midway}
        pairs = [pair for pair in pairs if KEEPING_KV in pair or later.isdisjoint(pair)]
    return [pair for pair in pairs if all(own in pair for own in features if own.vectors)]


def cover(pairs):
    """Sets of features that hold all those pairs between them, and no other."""
    left, allowed = dict.fromkeys(pairs), {*pairs}

    def fits(features):
        if any(map(features.issuperset, UNTESTABLE_SETS)):
            return False
        sizes = {key: n for own in features for key, n in own.settings.items() if key.endswith("parallel_size")}
        return allowed.issuperset(among(features)) and math.prod(sizes.values()) <= MOST_RANKS

    while left:
        chosen = {*next(iter(left))}
        while len(chosen) < MOST_FEATURES:
            larger = [chosen | {feature} for feature in FEATURES if feature not in chosen and fits(chosen | {feature})]
            best = max(larger, key=lambda own: len(left.keys() & tried(own)), default=chosen)
            if len(left.keys() & tried(best)) <= len(left.keys() & tried(chosen)):
                break
            chosen = best
        for pair in tried(chosen):
            left.pop(pair, None)
        yield sorted(chosen, key=FEATURES.index)


FLEETS = list(cover([pair for pair in table.PAIRS if pair not in REFUSED]))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return CheckpointCache(tmp_path_factory.mktemp("stock"))


def test_the_manual_has_what_start_up_says_to_each_pair(stock):
    assert table.read_tables() == table.write_tables(stock), "run `python -m tests.pairs.table`"
    assert not {FAILOVER, *WEIGHT_SYNCS} & {feature for pair in REFUSED for feature in pair}
    assert {pair for fleet in FLEETS for pair in tried(fleet)} == {*table.PAIRS} - REFUSED


def run_quietly(setup, calls, **others):
    values = {"model": setup.folder()} | setup.values | others
    model, requests = values.pop("model"), [request for call in calls for request in call]
    with contextlib.ExitStack() as stack:
        if values.get("tensor_parallel_size"):
            load_adapters(ranks := stack.enter_context(RankProcesses(model, **values)), *setup.adapters())
            outputs = ranks.run(*requests)
        else:
            load_adapters(engine := new_engine(model, **values), *setup.adapters())
            outputs = run_requests(engine, *requests)
    return [[output for request in call for output in outputs[request.id]] for call in calls]


def rest_of(call, outputs):
    """What is left to do after those."""
    if call[0].pooling:
        return [request for request in call if request.id not in {own.id for own in outputs}]
    return [replace(call[0], output=[own.token for own in outputs])]


def assert_as_if_undisturbed(fleet, plain):
    """What came after a push is what the new weights give, going on from the tokens before. What came from KV that was
    kept has nothing to equal."""
    setup, outputs, shares = fleet.setup, fleet.outputs, ("tensor_parallel_size", "enable_expert_parallel")
    layout = {key: setup.values[key] for key in shares if key in setup.values and shares[0] in setup.values}
    before = [[output for output in own if output.weight_version == own[0].weight_version] for own in outputs]
    count = TOKENS if setup.vectors else max(map(len, before)) + (before != outputs)
    quiet = run_quietly(plain, setup.calls(count), **layout)
    expected = [
        [output for output in own if output.id in {one.id for one in early}][: len(early)]
        for own, early in zip(quiet, before, strict=True)
    ]
    if KEEPING_KV in setup.features:
        assert [len(own) for own in outputs] == [TOKENS] * len(outputs)
        outputs = before
    elif before != outputs:
        new = {"model": setup.new_weights()}
        if setup.packed:  # only the store knows the forms that those are quantized to
            new = {"model": fleet.pushed.parent, "revision": fleet.pushed.name}
        later = run_quietly(plain, list(map(rest_of, setup.calls(), before)), **new, **layout)
        expected = [a + b for a, b in zip(expected, later, strict=True)]
    for ours, theirs in zip(outputs, expected, strict=True):
        assert output_bits(sorted(ours, key=lambda own: own.id)) == output_bits(sorted(theirs, key=lambda own: own.id))


def are_alike(ours, theirs):
    if ours.pooled:
        a, b = (np.frombuffer(own.vector, np.float32) for own in (ours, theirs))
        return a @ b > 0.9 * np.linalg.norm(a) * np.linalg.norm(b)
    likeliest = [{token for token, _ in own.logprob.top_logprobs} for own in (ours, theirs)]
    return len(set.intersection(*likeliest)) >= 10  # of 20. By chance it would be 2


def assert_each_has_its_effect(plain):
    whole = run_quietly(plain, plain.calls(12))
    if plain.family in VISION_SHAPES:
        assert output_bits(whole[1]) != output_bits(run_quietly(plain, plain.calls(12, pictures=7))[1])
    for feature in plain.features:
        fewer = plain.only([other for other in plain.features if other is not feature])
        without = run_quietly(fewer, fewer.calls(12))
        assert list(map(output_bits, whole)) != list(map(output_bits, without)), feature.name
        for ours, theirs in zip(whole, without, strict=True) if feature.slightly else ():
            assert are_alike(ours[0], theirs[0]), feature.name


@pytest.mark.parametrize(
    "features",
    [pytest.param(own, marks=[pytest.mark.long] * bool(nth)) for nth, own in enumerate(FLEETS)],
    ids=lambda features: "+".join(feature.name.lower().replace(" ", "_") for feature in features),
)
@async_test
async def test_together(features, stock, tmp_path, patience):
    setup = FeatureScenario(features, stock, tmp_path)
    assert not setup.refusal()
    async with FeatureFleet(setup) as fleet:
        await fleet.run()
        assert [feature.name for feature in features if not feature.shows(fleet)] == []
    plain = setup.only([feature for feature in features if feature.decides])
    assert_as_if_undisturbed(fleet, plain)
    assert_each_has_its_effect(plain)
