"""How each matrix is held. It follows from the flags and the start-up checkpoint, and so outlasts any update."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.kernels.coding import LEAST_GROUP, Coding, Kind
from shoal.kernels.shapes import CODED_CACHE, CODED_WEIGHTS
from shoal.models.headers import Header
from shoal.models.key_format import describe
from shoal.models.quantized.calibration import read_peaks
from shoal.models.quantized.packed import Floats, Form, Packed
from shoal.models.spec import DecoderSpec

# The embedding and the head get 8 bits whatever the layers have. Routers and the like are not quantized.
Role = Literal["layer", "end", "exact"]


class Holding(NamedTuple):
    coding: Coding | None = None
    ordered: bool = False  # its inputs are sorted by their groups
    published: bool = False  # it takes the checkpoint's own codes


@dataclass(frozen=True)
class Plan:
    kind: Kind | None = None  # of --quantization
    forms: Mapping[str, Form] = field(default_factory=dict)  # of the tensors that were published quantized
    peaks: Mapping[str, Floats] = field(default_factory=dict)
    cache: Kind | None = None
    cuts_inputs: bool = False  # some matrices' inputs are divided among ranks

    @property
    def extras(self) -> frozenset[str]:
        return frozenset([CODED_WEIGHTS] * bool(self.kind or self.forms) + [CODED_CACHE] * bool(self.cache))

    @property
    def name(self) -> str:
        """For all of it that decides a bit. Empty if nothing is quantized."""
        peaks = [(name, own.tobytes()) for name, own in sorted(self.peaks.items())]
        described = describe((self.kind, sorted(self.forms.items()), peaks, self.cache))
        return hashlib.sha256(described.encode()).hexdigest() if self.extras else ""

    @property
    def numerics(self) -> str:
        kinds = sorted({self.kind} if self.kind else {form.kind for form in self.forms.values()})
        return self.name and f"/{'+'.join([*kinds, *[f'{self.cache}-kv'] * bool(self.cache)])}-{self.name[:6]}"

    def hold(self, names: Iterable[str], inputs: range, role: Role = "layer", may_order: bool = False) -> Holding:
        """For one matrix that is made of those tensors. Codes that cannot be kept as they are become int8."""
        forms = {self.forms.get(name) for name in names}
        if role == "exact" or not (self.kind or any(forms)):
            return Holding()
        if len(inputs) % LEAST_GROUP or inputs.start % LEAST_GROUP:
            raise StartupError(f"quantized layers need widths in multiples of {LEAST_GROUP}, not {len(inputs)}")
        wanted = "int8" if self.kind and role == "end" else self.kind
        if len(forms) == 1 and (form := forms.pop()) and wanted in (None, form.kind) and (may_order or not form.order):
            group = math.gcd(form.group, inputs.start, len(inputs))
            return Holding(Coding(form.kind, group, narrow=form.kind == "fp4"), bool(form.order), published=True)
        return Holding(Coding.usual(wanted or "int8", len(inputs)))

    def hold_experts(self, spec: DecoderSpec, inner: range) -> tuple[Holding, Holding]:
        """Their ways up and down. All layers have one pool, and so one coding."""
        own = spec.mixture
        assert own

        def hold(inputs: range, *matrices: str) -> Holding:
            holding = self.hold(_of_all_experts(spec, matrices), inputs)
            # The scales of transposed stacks run the other way.
            return Holding(Coding.usual("int8", len(inputs))) if own.transposed and holding.published else holding

        up, down = hold(range(spec.width), own.names.gate, own.names.up), hold(inner, own.names.down)
        if bool(up.coding) != bool(down.coding):
            raise StartupError("the checkpoint has only some of an expert's matrices quantized; add --quantization")
        return up, down

    def weight_bytes(self, spec: DecoderSpec, headers: Mapping[str, Header], item_bytes: int) -> float:
        """Of one weight, in the mean."""
        if not (self.kind or self.forms) or spec.hosted:  # which is tried unquantized first
            return item_bytes
        total, layers = 0.0, spec.layer_name(0).removesuffix("0")
        pooled: dict[str, Holding] = {}
        if own := spec.mixture:
            up, down = self.hold_experts(spec, range(own.inner))
            for holding, *matrices in ((up, own.names.gate, own.names.up), (down, own.names.down)):
                pooled |= dict.fromkeys(_of_all_experts(spec, matrices), holding)
        for name, header in headers.items():
            inputs = header.shape[-1] if len(header.shape) > 1 and header.shape[-1] % LEAST_GROUP == 0 else 0
            role: Role = "end" if name in (spec.embedding, "lm_head.weight") else "layer"
            known = inputs and (role == "end" or name.startswith(layers))
            alone = self.hold([name], range(inputs), role if known else "exact", may_order=not self.cuts_inputs)
            coding = pooled.get(name, alone).coding
            total += header.count * (coding.line_bytes(pair := 2 * coding.group) / pair if coding else item_bytes)
        return total / sum(header.count for header in headers.values())


def _of_all_experts(spec: DecoderSpec, matrices: Iterable[str]) -> Iterator[str]:
    own = spec.mixture
    assert own
    ends = {name.format(expert) + ".weight" * (not own.bare) for name in matrices for expert in range(own.experts)}
    return (f"{spec.layer_name(index)}.{end}" for index in spec.sparse_layers for end in ends)


def read_plan(
    config: EngineConfig, spec: DecoderSpec, headers: Mapping[str, Header], forms: Mapping[str, Form]
) -> Plan:
    if config.calibration and config.quantization not in ("int8", "int4"):
        raise StartupError("--calibration needs --quantization int8 or int4")
    if config.calibration and forms:
        raise StartupError("--calibration is for checkpoints that are not quantized already")
    stacks = (name for name, own in headers.items() if isinstance(own, Packed) and own.shape[:-2] and not own.flipped)
    if spec.mixture and spec.mixture.woven and (stack := next(stacks, None)):
        raise StartupError(f"{stack} is quantized, and of such experts only MXFP4 is supported")
    if config.kv_cache_dtype != "auto" and spec.latent:
        raise StartupError("--kv-cache-dtype is not supported with latent attention, whose cache is compressed already")
    peaks = read_peaks(Path(config.calibration).expanduser(), headers) if config.calibration else {}
    kind = None if config.quantization == "none" else config.quantization
    cache = None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    return Plan(kind, forms, peaks, cache, cuts_inputs=config.tensor_parallel_size > 1)
