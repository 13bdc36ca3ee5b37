"""How each matrix is held. It follows from the flags and the start-up checkpoint, and so outlasts any update."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.interface.quantization import MIN_GROUP_SIZE, QuantFormat, QuantKind
from shoal.kernels.interface.shapes import FEATURE_QUANTIZED_KV, FEATURE_QUANTIZED_WEIGHTS
from shoal.models.key_format import describe
from shoal.models.loading.headers import TensorHeader
from shoal.models.quantization.calibration import read_activation_peaks
from shoal.models.quantization.tensors import CheckpointQuant, Floats, QuantizedHeader
from shoal.models.spec import DecoderSpec

# The embedding and the head get 8 bits whatever the layers have. Routers and the like are not quantized.
MatrixRole = Literal["layer", "end", "exact"]


class LayerQuant(NamedTuple):
    quant_format: QuantFormat | None = None
    reorders_inputs: bool = False  # its inputs are sorted by their groups
    uses_checkpoint_codes: bool = False  # it takes the checkpoint's own codes


@dataclass(frozen=True)
class QuantPlan:
    weight_kind: QuantKind | None = None  # of --quantization
    quant_forms: Mapping[str, CheckpointQuant] = field(
        default_factory=dict
    )  # of the tensors that were published quantized
    activation_peaks: Mapping[str, Floats] = field(default_factory=dict)
    kv_cache_kind: QuantKind | None = None
    shards_inputs: bool = False  # some matrices' inputs are divided among ranks

    @property
    def required_extras(self) -> frozenset[str]:
        return frozenset(
            [FEATURE_QUANTIZED_WEIGHTS] * bool(self.weight_kind or self.quant_forms)
            + [FEATURE_QUANTIZED_KV] * bool(self.kv_cache_kind)
        )

    @property
    def fingerprint(self) -> str:
        """For all of it that decides a bit. Empty if nothing is quantized."""
        peaks = [(name, own.tobytes()) for name, own in sorted(self.activation_peaks.items())]
        described = describe((self.weight_kind, sorted(self.quant_forms.items()), peaks, self.kv_cache_kind))
        return hashlib.sha256(described.encode()).hexdigest() if self.required_extras else ""

    @property
    def numerics(self) -> str:
        kinds = sorted({self.weight_kind} if self.weight_kind else {form.kind for form in self.quant_forms.values()})
        return (
            self.fingerprint
            and f"/{'+'.join([*kinds, *[f'{self.kv_cache_kind}-kv'] * bool(self.kv_cache_kind)])}-{self.fingerprint[:6]}"
        )

    def layer_quant(
        self, names: Iterable[str], inputs: range, role: MatrixRole = "layer", may_order: bool = False
    ) -> LayerQuant:
        """For one matrix that is made of those tensors. Codes that cannot be kept as they are become int8."""
        forms = {self.quant_forms.get(name) for name in names}
        if role == "exact" or not (self.weight_kind or any(forms)):
            return LayerQuant()
        if len(inputs) % MIN_GROUP_SIZE or inputs.start % MIN_GROUP_SIZE:
            raise StartupError(f"quantized layers need widths in multiples of {MIN_GROUP_SIZE}, not {len(inputs)}")
        wanted = "int8" if self.weight_kind and role == "end" else self.weight_kind
        if (
            len(forms) == 1
            and (form := forms.pop())
            and wanted in (None, form.kind)
            and (may_order or not form.order_hash)
        ):
            group = math.gcd(form.group_size, inputs.start, len(inputs))
            return LayerQuant(
                QuantFormat(form.kind, group, narrow=form.kind == "fp4"),
                bool(form.order_hash),
                uses_checkpoint_codes=True,
            )
        return LayerQuant(QuantFormat.default_for(wanted or "int8", len(inputs)))

    def expert_quants(self, spec: DecoderSpec, inner: range) -> tuple[LayerQuant, LayerQuant]:
        """Their ways up and down. All layers have one pool, and so one coding."""
        own = spec.moe
        assert own

        def hold(inputs: range, *matrices: str) -> LayerQuant:
            holding = self.layer_quant(_of_all_experts(spec, matrices), inputs)
            # The scales of transposed stacks run the other way.
            return (
                LayerQuant(QuantFormat.default_for("int8", len(inputs)))
                if own.transposed and holding.uses_checkpoint_codes
                else holding
            )

        up, down = hold(range(spec.hidden_size), own.names.gate, own.names.up), hold(inner, own.names.down)
        if bool(up.quant_format) != bool(down.quant_format):
            raise StartupError("the checkpoint has only some of an expert's matrices quantized; add --quantization")
        return up, down

    def bytes_per_param(self, spec: DecoderSpec, headers: Mapping[str, TensorHeader], item_bytes: int) -> float:
        """Of one weight, in the mean."""
        if (
            not (self.weight_kind or self.quant_forms) or spec.num_transformers_params
        ):  # which is tried unquantized first
            return item_bytes
        total, layers = 0.0, spec.layer_name(0).removesuffix("0")
        pooled: dict[str, LayerQuant] = {}
        if own := spec.moe:
            up, down = self.expert_quants(spec, range(own.intermediate_size))
            for holding, *matrices in ((up, own.names.gate, own.names.up), (down, own.names.down)):
                pooled |= dict.fromkeys(_of_all_experts(spec, matrices), holding)
        for name, header in headers.items():
            inputs = header.shape[-1] if len(header.shape) > 1 and header.shape[-1] % MIN_GROUP_SIZE == 0 else 0
            role: MatrixRole = "end" if name in (spec.embedding_name, "lm_head.weight") else "layer"
            known = inputs and (role == "end" or name.startswith(layers))
            alone = self.layer_quant(
                [name], range(inputs), role if known else "exact", may_order=not self.shards_inputs
            )
            coding = pooled.get(name, alone).quant_format
            total += header.numel * (coding.line_bytes(pair := 2 * coding.group) / pair if coding else item_bytes)
        return total / sum(header.numel for header in headers.values())


def _of_all_experts(spec: DecoderSpec, matrices: Iterable[str]) -> Iterator[str]:
    own = spec.moe
    assert own
    ends = {
        name.format(expert) + ".weight" * (not own.omits_weight_suffix)
        for name in matrices
        for expert in range(own.num_experts)
    }
    return (f"{spec.layer_name(index)}.{end}" for index in spec.moe_layers for end in ends)


def read_quant_plan(
    config: EngineConfig, spec: DecoderSpec, headers: Mapping[str, TensorHeader], forms: Mapping[str, CheckpointQuant]
) -> QuantPlan:
    if config.calibration and config.quantization not in ("int8", "int4"):
        raise StartupError("--calibration needs --quantization int8 or int4")
    if config.calibration and forms:
        raise StartupError("--calibration is for checkpoints that are not quantized already")
    stacks = (
        name
        for name, own in headers.items()
        if isinstance(own, QuantizedHeader) and own.shape[:-2] and not own.is_transposed
    )
    if spec.moe and spec.moe.interleaved and (stack := next(stacks, None)):
        raise StartupError(f"{stack} is quantized, and of such experts only MXFP4 is supported")
    if config.kv_cache_dtype != "auto" and spec.mla:
        raise StartupError("--kv-cache-dtype is not supported with latent attention, whose cache is compressed already")
    peaks = read_activation_peaks(Path(config.calibration).expanduser(), headers) if config.calibration else {}
    kind = None if config.quantization == "none" else config.quantization
    cache = None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    return QuantPlan(kind, forms, peaks, cache, shards_inputs=config.tensor_parallel_size > 1)
