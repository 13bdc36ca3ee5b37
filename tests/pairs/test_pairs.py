"""Each pair of features either runs in one fleet, or is refused at start-up.

A fleet has real workers, a real router and no Ray. It has several features on, so that few fleets are needed. Its
streams must have the bits of an undisturbed engine that has only the features that are meant to change answers, and
each of those must have its effect.

Bits cannot be compared after a weight sync that keeps KV, so sleep, migration and failover also meet each feature
without one. Alternatives, such as two drafters or two kinds of model, are not a pair. Nor are a pooling model and a
field of requests that generate.
"""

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

MAX_FEATURES = 8
MAX_RANKS = 4
REFUSED = table.listed_as_refused()


def pairs_among(features):
    return list(itertools.combinations(sorted(features, key=FEATURES.index), 2))


def pairs_tested_by(features):
    """Returns the pairs that a fleet with these features tests.

    Bits cannot be compared once KV has been kept, and a pooling model has no streams of tokens.
    """
    pairs = pairs_among(features)
    if KEEPING_KV in features:
        later = {feature for feature in FEATURES[FEATURES.index(KEEPING_KV) + 1 :] if feature.midway}
        pairs = [pair for pair in pairs if KEEPING_KV in pair or later.isdisjoint(pair)]
    return [pair for pair in pairs if all(feature in pair for feature in features if feature.is_pooling)]


def cover(pairs):
    """Yields sets of features that together test all these pairs, and contain no other pair."""
    left = dict.fromkeys(pairs)
    allowed = set(pairs)

    def fits(features):
        if any(map(features.issuperset, UNTESTABLE_SETS)):
            return False
        sizes = {key: n for feature in features for key, n in feature.settings.items() if key.endswith("parallel_size")}
        return allowed.issuperset(pairs_among(features)) and math.prod(sizes.values()) <= MAX_RANKS

    while left:
        chosen = {*next(iter(left))}
        while len(chosen) < MAX_FEATURES:
            larger = [chosen | {feature} for feature in FEATURES if feature not in chosen and fits(chosen | {feature})]
            best = max(larger, key=lambda features: len(left.keys() & pairs_tested_by(features)), default=chosen)
            if len(left.keys() & pairs_tested_by(best)) <= len(left.keys() & pairs_tested_by(chosen)):
                break
            chosen = best
        for pair in pairs_tested_by(chosen):
            left.pop(pair, None)
        yield sorted(chosen, key=FEATURES.index)


FLEETS = list(cover([pair for pair in table.PAIRS if pair not in REFUSED]))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return CheckpointCache(tmp_path_factory.mktemp("checkpoints"))


def test_the_manual_has_what_start_up_says_to_each_pair(checkpoints):
    assert table.read_tables() == table.write_tables(checkpoints), "run `python -m tests.pairs.table`"
    assert not {FAILOVER, *WEIGHT_SYNCS} & {feature for pair in REFUSED for feature in pair}
    assert {pair for fleet in FLEETS for pair in pairs_tested_by(fleet)} == {*table.PAIRS} - REFUSED


def run_quietly(scenario, calls, **others):
    values = {"model": scenario.folder()} | scenario.values | others
    model = values.pop("model")
    requests = [request for call in calls for request in call]
    with contextlib.ExitStack() as stack:
        if values.get("tensor_parallel_size"):
            ranks = stack.enter_context(RankProcesses(model, **values))
            load_adapters(ranks, *scenario.adapters())
            outputs = ranks.run(*requests)
        else:
            engine = new_engine(model, **values)
            load_adapters(engine, *scenario.adapters())
            outputs = run_requests(engine, *requests)
    return [[output for request in call for output in outputs[request.id]] for call in calls]


def rest_of(call, outputs):
    """Returns the requests that finish a call which has yielded these outputs."""
    if call[0].pooling:
        return [request for request in call if request.id not in {output.id for output in outputs}]
    return [replace(call[0], output=[output.token for output in outputs])]


def assert_as_if_undisturbed(fleet, plain):
    """Compares a fleet's outputs with those of a quiet engine.

    Outputs after a weight push must be what the new weights give, going on from the tokens before. Outputs that came
    from kept KV have nothing to be compared with.
    """
    scenario = fleet.scenario
    outputs = fleet.outputs
    layout = {}
    if "tensor_parallel_size" in scenario.values:
        keys = ("tensor_parallel_size", "enable_expert_parallel")
        layout = {key: scenario.values[key] for key in keys if key in scenario.values}
    before = [[output for output in call if output.weight_version == call[0].weight_version] for call in outputs]
    count = TOKENS if scenario.is_pooling else max(map(len, before)) + (before != outputs)
    quiet = run_quietly(plain, scenario.calls(count), **layout)
    expected = [
        [output for output in call if output.id in {seen.id for seen in early}][: len(early)]
        for call, early in zip(quiet, before, strict=True)
    ]
    if KEEPING_KV in scenario.features:
        assert [len(call) for call in outputs] == [TOKENS] * len(outputs)
        outputs = before
    elif before != outputs:
        new = {"model": scenario.new_weights()}
        if scenario.is_quantized:  # only the store knows the forms that those are quantized to
            new = {"model": fleet.pushed_manifest.parent, "revision": fleet.pushed_manifest.name}
        later = run_quietly(plain, list(map(rest_of, scenario.calls(), before)), **new, **layout)
        expected = [a + b for a, b in zip(expected, later, strict=True)]
    for actual, reference in zip(outputs, expected, strict=True):
        assert output_bits(sorted(actual, key=lambda output: output.id)) == output_bits(
            sorted(reference, key=lambda output: output.id)
        )


def are_alike(actual, reference):
    if actual.pooled:
        a, b = (np.frombuffer(output.pooled, np.float32) for output in (actual, reference))
        return a @ b > 0.9 * np.linalg.norm(a) * np.linalg.norm(b)
    likeliest = [{token for token, _ in output.logprob.top_logprobs} for output in (actual, reference)]
    return len(set.intersection(*likeliest)) >= 10  # of 20. By chance it would be 2


def assert_each_has_its_effect(plain):
    whole = run_quietly(plain, plain.calls(12))
    if plain.family in VISION_SHAPES:
        assert output_bits(whole[1]) != output_bits(run_quietly(plain, plain.calls(12, image_seed=7))[1])
    for feature in plain.features:
        fewer = plain.only([other for other in plain.features if other is not feature])
        without = run_quietly(fewer, fewer.calls(12))
        assert list(map(output_bits, whole)) != list(map(output_bits, without)), feature.name
        if feature.slightly:
            for actual, reference in zip(whole, without, strict=True):
                assert are_alike(actual[0], reference[0]), feature.name


@pytest.mark.parametrize(
    "features",
    [FLEETS[0], *(pytest.param(features, marks=pytest.mark.long) for features in FLEETS[1:])],
    ids=lambda features: "+".join(feature.name.lower().replace(" ", "_") for feature in features),
)
@async_test
async def test_together(features, checkpoints, tmp_path, patience):
    scenario = FeatureScenario(features, checkpoints, tmp_path)
    assert not scenario.refusal()
    async with FeatureFleet(scenario) as fleet:
        await fleet.run()
        assert [feature.name for feature in features if not feature.took_effect(fleet)] == []
    plain = scenario.only([feature for feature in features if feature.changes_output])
    assert_as_if_undisturbed(fleet, plain)
    assert_each_has_its_effect(plain)
