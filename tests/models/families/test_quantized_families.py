"""The large families in their published quantization: near their dequantized models, and then through a fleet.

`test_families.py` checks the unquantized models against transformers, so here Shoal itself runs the dequantized one.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from shoal.engine.engine import Engine
from tests.support.harness.engines import new_engine, run_requests
from tests.support.harness.local_fleet import async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.models import family_checks as checks
from tests.support.models import published_formats as formats
from tests.support.models.checkpoints import logprobs_of
from tests.support.models.family_checks import CHUNKED, any_checkpoint, probe_model
from tests.support.models.quantized import quant_formats

pytestmark = pytest.mark.long


class Published(NamedTuple):
    quantize: Callable
    kinds: set[str]  # the formats in which the engine holds the quantized matrices
    overrides: dict  # of the seeded shape, whose widths must be whole groups
    tolerance: float  # of the median error in logprobs. It is wider where the CPU rounds activations to 8 bits


PROJECTIONS = r".*\.layers\.\d+\..*(?<!weights)(_proj|_with_mqa|\.w\d|\.wq_b|\.wk)"  # and so no router or head
ROUTED_EXPERTS = r".*\.experts\..*"
QWEN_4 = r".*\.(self_attn|linear_attn|mlp)\..*(_proj|_qkv|_z)|.*\.shard_\d+"
BLOCK_FP8 = Published(partial(formats.in_block_fp8, modules=PROJECTIONS), {"fp8"}, {}, 1e-3)
PUBLISHED = {
    "glm_moe_dsa": BLOCK_FP8,
    "kimi_k2": BLOCK_FP8,
    "minimax_m2": BLOCK_FP8,
    # Its delta rule's `in_proj_a` and `in_proj_b` are unquantized, as published.
    "qwen4_moe_text": Published(partial(formats.in_block_fp8, modules=QWEN_4), {"fp8"}, {}, 1e-3),
    # With those two in FP8 as well, they stay fused with the other inputs.
    "qwen4_exp_text": Published(partial(formats.in_block_fp8, modules=QWEN_4 + "|.*in_proj_[ab]"), {"fp8"}, {}, 1e-3),
    "qwen3_next": Published(partial(formats.in_block_fp8, modules=QWEN_4 + "|.*_qkvz"), {"fp8"}, {}, 1e-3),
    "glm5_next_text": BLOCK_FP8,
    "kimi_k25": Published(partial(formats.in_w4a16, modules=ROUTED_EXPERTS), {"int4"}, {}, 0.03),
    "minimax_m3": Published(
        partial(formats.in_mxfp8, modules=PROJECTIONS),
        {"fp8"},
        {"intermediate_size": 64, "dense_intermediate_size": 192},
        1e-3,
    ),
    "deepseek_v4": Published(formats.in_fp8_with_fp4_experts, {"fp8", "fp4"}, {}, 0.03),
    "gemma4": Published(partial(formats.in_nvfp4, modules=ROUTED_EXPERTS), {"fp4"}, {}, 0.05),
    "nemotron_3": Published(
        partial(formats.in_nvfp4, modules=r".*(experts\..*|\.0\.mixer\.(in|out)_proj)"), {"fp4"}, {}, 0.05
    ),
    "mistral3": Published(partial(formats.in_static_fp8, modules=r".*language_model.*_proj"), {"fp8"}, {}, 1e-3),
    "llama4_text": Published(
        partial(formats.in_fbgemm_fp8, modules=r".*feed_forward.*_proj"), {"fp8", "int8"}, {}, 0.03
    ),
}


def prompt_logprobs(outputs):
    return logprobs_of(outputs)[: -len(outputs)]


@pytest.fixture(scope="module", params=PUBLISHED)
def family(request, tmp_path_factory):
    published = PUBLISHED[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    any_checkpoint(folder, request.param, **published.overrides)
    dequantized = published.quantize(folder)
    model = probe_model(request.param, folder)
    expected = prompt_logprobs(run_requests(new_engine(dequantized, **CHUNKED), model.scored)["r"])
    return SimpleNamespace(model=model, published=published, expected=expected)


def assert_near_dequantized(family, outputs):
    assert (prompt_logprobs(outputs) - family.expected).abs().median() < family.published.tolerance


def test_is_near_its_dequantized_model_and_keeps_its_bits_after_a_hit(family):
    engine = new_engine(family.model.folder, **CHUNKED)
    assert {quant_format.kind for quant_format in quant_formats(engine.runner.model)} == family.published.kinds
    assert_near_dequantized(family, checks.check_chunks_and_a_prefix_hit(family.model, engine))


def test_preemption(family):
    checks.check_preemption(family.model)


@async_test
async def test_a_store_and_a_failover(family, tmp_path, patience):
    await checks.check_a_store_and_a_failover(family.model, tmp_path)


@async_test
async def test_a_weight_update(family, tmp_path):
    weights = any_checkpoint(tmp_path / "new", family.model.name, seed=1, **family.published.overrides)
    await checks.check_a_weight_update(
        family.model, tmp_path, weights, lambda bench: Engine(bench.weight_store.config_for_current(bench.config))
    )


def test_two_ranks(family):
    with RankProcesses(family.model.folder, tensor_parallel_size=2, **CHUNKED) as ranks:
        assert_near_dequantized(
            family, checks.check_a_prefix_hit(family.model, lambda request: ranks.run(request)["r"])
        )
