"""The checks of quantized weights: in each format, dense and with experts, under adapters, and after an update.

Each backend has its own groups and scales, so no backend is another's oracle. The models' weights are instead ones
that the format holds exactly, or for int8 nearly so, whatever its groups. transformers is then the oracle, and the
distance from it comes from the rounding of activations.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.engine.engine import Engine
from shoal.kernels.interface.quantization import MIN_GROUP_SIZE
from shoal.models.decoder import Decoder
from shoal.models.layers.linear import Linear
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext, WrongResultError
from shoal.ops.gpu_check.checks.families import SMALL_ENGINE_GIB
from shoal.ops.gpu_check.checks.features import adapter_case, reloaded_case
from shoal.ops.gpu_check.engines import OutputsByRequest
from shoal.ops.gpu_check.model_case import ModelCheckCase, check_model_case
from shoal.ops.gpu_check.oracles import TransformersOracle
from shoal.ops.seeded.checkpoints import tiny_checkpoint
from shoal.ops.seeded.shapes import TINY_VOCAB


class _WeightGrid(NamedTuple):
    """The whole levels that a format holds when a group reaches both ends, and the distance that it may add."""

    lowest: int
    highest: int
    tolerance: float


# Rounding transformers' activations with one scale for each token moves it by 0.06 in FP8, and by 0.03 in int8. The
# CPU's kernels also round int4's activations, to int8.
_GRIDS = {"fp8": _WeightGrid(-7, 7, 0.1), "int8": _WeightGrid(-127, 127, 0.05), "int4": _WeightGrid(-7, 8, 0.03)}


def quantized_weight_checks() -> Iterator[GpuCheck]:
    """Yields the checks. The MoE model also has a dense layer, so it serves for the adapters and the update."""
    builders = {
        f"{kind} weights, {family}": partial(_plain, kind, family)
        for kind in _GRIDS
        for family in ("llama", "qwen3_moe")
    }
    for kind in ("fp8", "int4"):
        builders[f"{kind} weights, with adapters"] = partial(_adapted, kind)
        builders[f"{kind} weights, after an update"] = partial(_updated, kind)
    for name, build_case in builders.items():
        yield GpuCheck(name, partial(check_model_case, build_case), 30, SMALL_ENGINE_GIB)


def _plain(kind: str, family: str, context: GpuCheckContext) -> ModelCheckCase:
    oracle = TransformersOracle(_checkpoint_on_grid(kind, family, context), TINY_VOCAB)
    return _quantized(kind, ModelCheckCase(context.folder / "model", oracle))


def _adapted(kind: str, context: GpuCheckContext) -> ModelCheckCase:
    return _quantized(kind, adapter_case(_checkpoint_on_grid(kind, "qwen3_moe", context), context))


def _updated(kind: str, context: GpuCheckContext) -> ModelCheckCase:
    return reloaded_case(_plain(kind, "qwen3_moe", context), context)


def _quantized(kind: str, case: ModelCheckCase) -> ModelCheckCase:
    settings = {**case.settings, "quantization": kind}
    return replace(
        case,
        settings=settings,
        dtypes=(torch.bfloat16,),
        tolerance=_GRIDS[kind].tolerance,
        verify=partial(_held_as, kind),
    )


def _held_as(kind: str, engine: Engine, outputs: OutputsByRequest) -> str:
    """Raises unless some dense matrices, and the experts if there are any, are held in that kind."""
    model = engine.runner.model
    assert isinstance(model, Decoder)
    formats = [module.matrix.coding for module in model.loadable_modules() if isinstance(module, Linear)]
    num_held = sum(quant_format is not None and quant_format.kind == kind for quant_format in formats)
    found = f"{num_held} of {len(formats)} dense matrices are {kind}"
    if not num_held:
        raise WrongResultError(found)
    if model.expert_store and {each.kind for each in model.expert_store.pool.codings or ()} != {kind}:
        raise WrongResultError(f"the experts are not {kind}")
    return found


def _checkpoint_on_grid(kind: str, family: str, context: GpuCheckContext) -> Any:
    """Saves a small seeded model whose projections and experts are on the format's grid, and returns it."""
    folder = context.folder / "model"
    model = tiny_checkpoint(folder, family)
    for name, weight in model.named_parameters():
        if name.removesuffix(".weight").endswith("_proj"):
            weight.data = _round_to_grid(weight.data, _GRIDS[kind])
    model.save_pretrained(folder)
    return model


def _round_to_grid(weight: Tensor, grid: _WeightGrid) -> Tensor:
    """Rounds `weight` [..., outputs, inputs] to levels that reach both ends of the grid in every possible group.

    The scales are powers of two. They differ between outputs, so that a kernel that takes the wrong one is found.
    """
    groups = weight.unflatten(-1, (-1, MIN_GROUP_SIZE))
    scale = (2 * weight.std() / grid.highest).log2().round().exp2()
    levels = (groups / scale).round().clamp(grid.lowest, grid.highest)
    levels.scatter_(-1, groups.argmin(-1, keepdim=True), grid.lowest)
    levels.scatter_(-1, groups.argmax(-1, keepdim=True), grid.highest)
    halvings = torch.randint(2, (*weight.shape[:-1], 1), generator=torch.Generator().manual_seed(0))
    rounded: Tensor = levels.flatten(-2) * scale / halvings.exp2()
    return rounded
