"""Decides how each matrix is quantized. The plan follows from the flags and the start-up checkpoint, and outlasts
updates.

The backend chooses the formats for `--quantization`. Published codes are kept wherever they can be: a group shrinks,
down to 16, until it divides a rank's inputs. No scale of activations or of KV spans two tokens, which keeps outputs
independent of the batch.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.interface.quantization import (
    MIN_GROUP_SIZE,
    SCALE_BLOCK_SIZE,
    QuantFormat,
    QuantKind,
    WeightSensitivity,
)
from shoal.kernels.interface.shapes import FEATURE_QUANTIZED_KV, FEATURE_QUANTIZED_WEIGHTS
from shoal.models.key_format import describe
from shoal.models.loading.headers import TensorHeader
from shoal.models.quantization.calibration import read_activation_peaks
from shoal.models.quantization.slicing import Indices
from shoal.models.quantization.tensors import CheckpointQuant, Floats, QuantizedHeader
from shoal.models.spec import DecoderSpec

# A backend keeps more bits for the embedding and the head. "exact", as for a router, is unquantized.
MatrixRole = Literal["layer", "experts", "embedding_or_head", "exact"]

FormatChooser = Callable[[QuantKind, int, WeightSensitivity], QuantFormat | None]  # `Backend.quant_format_for`

# Narrow models lose the most to FP8 activations, chiefly in attention and in the last layer. docs/quantization.md has
# the errors.
_MIN_ROBUST_HIDDEN_SIZE = 4096


class LayerQuant(NamedTuple):
    """How one matrix is held on the device."""

    quant_format: QuantFormat | None = None  # None if it is not quantized
    reorders_inputs: bool = False  # its inputs are sorted by their groups
    uses_checkpoint_codes: bool = False  # it takes the checkpoint's own codes


@dataclass(frozen=True)
class QuantPlan:
    """The quantization of a model's weights and of its KV cache."""

    weight_kind: QuantKind | None = None  # from --quantization
    quant_forms: Mapping[str, CheckpointQuant] = field(default_factory=dict)  # for tensors published quantized
    activation_peaks: Mapping[str, Floats] = field(default_factory=dict)  # from --calibration
    kv_cache_kind: QuantKind | None = None  # from --kv-cache-dtype
    shards_inputs: bool = False  # some matrices' inputs are divided among ranks
    sensitive_prefixes: tuple[str, ...] = ()  # of the names of the matrices whose sensitivity is "high"

    @property
    def required_extras(self) -> frozenset[str]:
        """Returns the optional features that the backend must have."""
        extras = set()
        if self.weight_kind or self.quant_forms:
            extras.add(FEATURE_QUANTIZED_WEIGHTS)
        if self.kv_cache_kind:
            extras.add(FEATURE_QUANTIZED_KV)
        return frozenset(extras)

    @functools.cached_property
    def separates_delta_steps(self) -> bool:
        """Returns whether the gated delta rule's time steps and strengths need a matrix of their own.

        Qwen's checkpoints leave those unquantized, and fusing them with the other inputs would requantize all.
        """
        modules = {name.split(".")[-2] for name in self.quant_forms if name.endswith(".weight")}
        has_quantized_inputs = not modules.isdisjoint(("in_proj_qkv", "in_proj_qkvz"))
        return has_quantized_inputs and modules.isdisjoint(("in_proj_a", "in_proj_b", "in_proj_ba"))

    @property
    def fingerprint(self) -> str:
        """Returns a hash of the parts of the plan that decide output bits, or "" if nothing is quantized."""
        peaks = [(name, vector.tobytes()) for name, vector in sorted(self.activation_peaks.items())]
        described = describe((self.weight_kind, sorted(self.quant_forms.items()), peaks, self.kv_cache_kind))
        if self.separates_delta_steps:
            described += "/delta steps apart"
        return hashlib.sha256(described.encode()).hexdigest() if self.required_extras else ""

    @property
    def numerics(self) -> str:
        """Returns the plan's suffix for the name of the numerics, such as "/int4+int8-kv-1a2b3c", or ""."""
        fingerprint = self.fingerprint
        if not fingerprint:
            return ""
        kinds: list[str] = sorted({form.kind for form in self.quant_forms.values()})
        if self.weight_kind:
            kinds = [self.weight_kind]
        if self.kv_cache_kind:
            kinds.append(f"{self.kv_cache_kind}-kv")
        return f"/{'+'.join(kinds)}-{fingerprint[:6]}"

    def layer_quant(
        self,
        choose_format: FormatChooser,
        names: Iterable[str],
        inputs: range,
        role: MatrixRole = "layer",
        may_order: bool = False,
        outputs: Sequence[Indices] = (),
    ) -> LayerQuant:
        """Returns how to hold the matrix that is made of the tensors `names`, for this rank's `inputs`.

        Published codes that cannot be kept as they are become int8. `may_order` says whether the inputs may be
        reordered, which needs all of them on one rank. `outputs` has the published rows of each of the matrix's parts.
        """
        names = list(names)
        forms = {self.quant_forms.get(name) for name in names}
        if role == "exact" or not (self.weight_kind or any(forms)):
            return LayerQuant()
        if len(inputs) % MIN_GROUP_SIZE or inputs.start % MIN_GROUP_SIZE:
            raise StartupError(f"quantized layers need widths in multiples of {MIN_GROUP_SIZE}, not {len(inputs)}")
        wanted = None
        if self.weight_kind:
            wanted = choose_format(self.weight_kind, len(inputs), self._sensitivity(names, role))
        form = _common_form(forms)
        if form and (not wanted or wanted.kind == form.kind) and (may_order or not form.order_hash):
            quant_format = _published_format(form, inputs, outputs)
            return LayerQuant(quant_format, bool(form.order_hash), uses_checkpoint_codes=True)
        return LayerQuant(wanted if self.weight_kind else QuantFormat.default_for("int8", len(inputs)))

    def _sensitivity(self, names: list[str], role: MatrixRole) -> WeightSensitivity:
        if role == "embedding_or_head":
            return "embedding"
        return (
            "high" if role == "layer" and all(name.startswith(self.sensitive_prefixes) for name in names) else "normal"
        )

    def expert_quants(
        self, choose_format: FormatChooser, spec: DecoderSpec, channels: range
    ) -> tuple[LayerQuant, LayerQuant]:
        """Returns how to hold the experts' gate-up and down matrices. All layers share one pool, and so one format."""
        moe = spec.moe
        assert moe

        def quant_for(inputs: range, outputs: list[Indices], *matrices: str) -> LayerQuant:
            names = _expert_tensor_names(spec, matrices)
            layer_quant = self.layer_quant(choose_format, names, inputs, "experts", outputs=outputs)
            # The scales of transposed stacks may run the other way, except in NVFP4.
            is_fp4 = layer_quant.quant_format and layer_quant.quant_format.kind == "fp4"
            if moe.transposed and layer_quant.uses_checkpoint_codes and not is_fp4:
                return LayerQuant(QuantFormat.default_for("int8", len(inputs)))
            return layer_quant

        gate_rows = np.arange(channels.start, channels.stop)
        up_rows = gate_rows + moe.intermediate_size if moe.names.gate == moe.names.up else gate_rows
        rows = [gate_rows, up_rows] if moe.names.gate else [up_rows]
        up = quant_for(range(spec.expert_width), rows, moe.names.gate, moe.names.up)
        down = quant_for(channels, [np.arange(spec.expert_width)], moe.names.down)
        if bool(up.quant_format) != bool(down.quant_format):
            raise StartupError("the checkpoint has only some of an expert's matrices quantized; add --quantization")
        return up, down

    def bytes_per_param(
        self, choose_format: FormatChooser, spec: DecoderSpec, headers: Mapping[str, TensorHeader], item_bytes: int
    ) -> float:
        """Estimates the mean bytes that a parameter takes on the device, if an unquantized one takes `item_bytes`."""
        # The transformers backend checks a dense model as it is stored, before it applies --quantization.
        is_checked_unquantized = not (spec.is_native or self.quant_forms or spec.moe)
        if not (self.weight_kind or self.quant_forms) or is_checked_unquantized:
            return item_bytes
        total = 0.0
        layer_prefix = spec.layer_name(0).removesuffix("0")
        expert_quants: dict[str, LayerQuant] = {}
        moe = spec.moe
        if moe:
            up, down = self.expert_quants(choose_format, spec, range(moe.intermediate_size))
            for layer_quant, *matrices in ((up, moe.names.gate, moe.names.up), (down, moe.names.down)):
                expert_quants |= dict.fromkeys(_expert_tensor_names(spec, matrices), layer_quant)
        for name, header in headers.items():
            inputs = header.shape[-1] if len(header.shape) > 1 and header.shape[-1] % MIN_GROUP_SIZE == 0 else 0
            is_table = name in (spec.embedding_name, "lm_head.weight") or ".ngram_embedding." in name
            role: MatrixRole = "embedding_or_head" if is_table else "layer"
            known = inputs and (
                role == "embedding_or_head" or name.startswith(layer_prefix) or name in self.quant_forms
            )
            alone = self.layer_quant(
                choose_format, [name], range(inputs), role if known else "exact", may_order=not self.shards_inputs
            )
            quant_format = expert_quants.get(name, alone).quant_format
            total += header.numel * (_bytes_per_weight(quant_format) if quant_format else item_bytes)
        return total / sum(header.numel for header in headers.values())


def assumed_format(kind: QuantKind, inputs: int, sensitivity: WeightSensitivity) -> QuantFormat:
    """Returns the format that estimates of memory assume in a process that has no backend to ask."""
    return QuantFormat.default_for("int8" if sensitivity == "embedding" else kind, inputs)


def _bytes_per_weight(quant_format: QuantFormat) -> float:
    """Estimates the bytes of a code, with its share of a scale and a zero point."""
    code_bytes = 0.5 if quant_format.is_4bit else 1
    group_bytes = 2 if quant_format.narrow else 4
    return code_bytes + group_bytes / quant_format.group


def _common_form(forms: set[CheckpointQuant | None]) -> CheckpointQuant | None:
    """Returns a form that is true of all the parts of a matrix, or None if their codes cannot be held together."""
    published = [form for form in forms if form]
    if None in forms or len({form.without_hints() for form in published}) != 1:
        return None
    first = published[0]
    return first._replace(
        scale_dtype=first.scale_dtype if len({form.scale_dtype for form in published}) == 1 else "float32",
        w8a8=all(form.w8a8 for form in published),
        strategy=first.strategy if len({form.strategy for form in published}) == 1 else "group",
    )


def _published_format(form: CheckpointQuant, inputs: range, outputs: Sequence[Indices]) -> QuantFormat:
    """Returns the format that holds a rank's slice of published codes."""
    group = len(inputs) if form.strategy == "channel" else math.gcd(form.group_size, inputs.start, len(inputs))
    return QuantFormat(
        form.kind,
        group,
        narrow=form.kind == "fp4",
        scale_dtype=form.scale_dtype,
        w8a8=form.w8a8,
        square_blocks=form.strategy == "block" and group == SCALE_BLOCK_SIZE and _keeps_blocks(outputs),
    )


def _keeps_blocks(outputs: Sequence[Indices]) -> bool:
    """Returns whether each run of SCALE_BLOCK_SIZE rows, of these parts end to end, is from one published block."""
    if not outputs:
        return False
    blocks = np.concatenate([rows // SCALE_BLOCK_SIZE * len(outputs) + part for part, rows in enumerate(outputs)])
    run_starts = np.arange(len(blocks)) // SCALE_BLOCK_SIZE * SCALE_BLOCK_SIZE
    return np.array_equal(blocks, blocks[run_starts])


def _expert_tensor_names(spec: DecoderSpec, matrices: Iterable[str]) -> Iterator[str]:
    """Returns the tensor names of those `matrices` for every expert of every MoE layer. "" names no matrix."""
    moe = spec.moe
    assert moe
    weight_suffix = "" if moe.omits_weight_suffix else ".weight"
    suffixes = {name.format(expert) + weight_suffix for name in matrices if name for expert in range(moe.num_experts)}
    return (f"{spec.layer_name(index)}.{suffix}" for index in spec.moe_layers for suffix in suffixes)


def read_quant_plan(
    config: EngineConfig, spec: DecoderSpec, headers: Mapping[str, TensorHeader], forms: Mapping[str, CheckpointQuant]
) -> QuantPlan:
    """Returns the plan for these flags and published `forms`. Raises StartupError if they do not go together."""
    if config.calibration and config.quantization not in ("int8", "int4"):
        raise StartupError("--calibration needs --quantization int8 or int4")
    if config.calibration and forms:
        raise StartupError("--calibration is for checkpoints that are not quantized already")
    stacks = (
        name
        for name, header in headers.items()
        if isinstance(header, QuantizedHeader) and header.shape[:-2] and f"{name}_blocks" not in header.stored_names
    )
    stack = next(stacks, None)
    if stack and spec.moe and spec.moe.interleaved:
        raise StartupError(f"{stack} is quantized, and of such experts only MXFP4 is supported")
    peaks = read_activation_peaks(Path(config.calibration).expanduser(), headers) if config.calibration else {}
    kind = None if config.quantization == "none" else config.quantization
    cache = None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    return QuantPlan(kind, forms, peaks, cache, config.tensor_parallel_size > 1, _sensitive_prefixes(spec))


def _sensitive_prefixes(spec: DecoderSpec) -> tuple[str, ...]:
    if spec.hidden_size >= _MIN_ROBUST_HIDDEN_SIZE:
        return ()
    layers = [spec.layer_name(index) for index in range(len(spec.layers))]
    return f"{layers[-1]}.", *(f"{layer}.{spec.block.attention}." for layer in layers)
