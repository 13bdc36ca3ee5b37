"""The native decoder: one transformer, shaped by a `DecoderSpec`, as far as a rank holds it. It runs encoders too."""

import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shoal.kernels.batch import Batch, HostBatch, Sights
from shoal.kernels.shapes import Heads, Recurrence
from shoal.models.attention import Attention, LatentAttention
from shoal.models.checkpoint import Checkpoint
from shoal.models.ends import Ends, norm_before
from shoal.models.expert_store import ExpertStore
from shoal.models.layers import LayerNorm, Linear, Mlp, Rig, RmsNorm, UngatedMlp, Weighted
from shoal.models.mixture import Mixture
from shoal.models.model import Caches, Model
from shoal.models.offload import LayerOffload
from shoal.models.recurrent import Recurrent
from shoal.models.rope import Turning
from shoal.models.vision.inlets import Inlets

Mixer = Attention | LatentAttention | Recurrent  # what joins a sequence's rows


class Block(nn.Module):
    """Its mixers all read the same stream, and then its MLP does."""

    def __init__(
        self, rig: Rig, index: int, experts: ExpertStore | None, entrance: nn.Module | None = None, inputs: int = 0
    ) -> None:
        """A drafting head has its own `entrance` in place of attention's norm, which gives that many `inputs`."""
        super().__init__()
        self.ops, self.index, spec = rig.ops, index, rig.shard.spec
        name, layer, names = spec.layer_name(index), spec.layers[index], spec.block
        self.last = index == len(spec.layers) - 1 and not spec.whole
        self.mixers: list[tuple[nn.Module, Mixer]] = []  # each behind its norm
        if layer.attends:
            own = (
                LatentAttention(rig, name, layer, spec.latent)
                if spec.latent
                else Attention(rig, name, layer, inputs or spec.width)
            )
            self.mixers.append((entrance or self._input_norm(rig, spec.scales.before_attention), own))
        if layer.recurs and spec.recurrent:
            self.mixers.append((self._input_norm(rig, spec.recurrent.input_gain), Recurrent(rig, name, spec.recurrent)))
        self.parts = nn.ModuleList(itertools.chain(*self.mixers))
        self.after_mixers, self.after_mlp = (
            RmsNorm(rig, f"{name}.{end}") if end else None for end in names.after_norms or ("", "")
        )
        self.mlp_norm: nn.Module
        self.mlp: Mixture | Mlp | UngatedMlp | None = None
        if encoder := spec.encoder:
            self.mlp_norm = LayerNorm(rig, f"{name}.{encoder.attention_norm}")
            self.mlp = UngatedMlp(rig, name, (encoder.up, encoder.down), True, self.ops.gelu)
        elif layer.feeds:
            self.mlp_norm = RmsNorm(rig, f"{name}.{names.mlp_norm}")
            if layer.sparse and spec.mixture and experts:
                number = rig.shard.sparse.index(spec.sparse_layers.index(index))
                self.mlp = Mixture(rig, name, spec.mixture, experts, number)
            elif names.mlp.gate:
                self.mlp = Mlp(rig, name, names.mlp, spec.mlp_width, layer.mlp_bias)
            else:
                self.mlp = UngatedMlp(rig, name, (names.mlp.up, names.mlp.down), layer.mlp_bias, self.ops.squared_relu)

    def forward(self, hidden: Tensor, turning: Turning, caches: Caches, batch: Batch[Tensor], adapted: bool) -> Tensor:
        adapters = batch.adapters if adapted else None
        mixed = [
            mixer(
                norm(hidden), turning, [caches[kept.sheds][key] for key, kept in self.list_kept(mixer)], batch, adapters
            )
            for norm, mixer in self.mixers
        ]
        if self.last:  # the other rows have left their keys and values, and nothing else of them is needed
            hidden, *mixed = (self.ops.select(x, batch.outputs) for x in (hidden, *mixed))
            adapters = batch.output_adapters if adapted else None
        with self._through(self.after_mixers, hidden) as total:
            for (_, mixer), x in zip(self.mixers, mixed, strict=True):
                mixer.output.add_to(total, x, adapters)
        if self.mlp:
            with self._through(self.after_mlp, hidden) as total:
                self.mlp.add_to(total, self.mlp_norm(hidden), batch.real[self.last :], adapters)
        return hidden

    def list_kept(self, mixer: Mixer) -> Iterator[tuple[int, Heads | Recurrence]]:
        return zip((self.index, ~self.index), mixer.kept, strict=False)

    def _input_norm(self, rig: Rig, factor: float) -> nn.Module:
        if encoder := (spec := rig.shard.spec).encoder:
            return LayerNorm(rig, norm_before(spec, encoder, self.index))
        return RmsNorm(rig, f"{spec.layer_name(self.index)}.{spec.block.input_norm}", factor)

    @contextmanager
    def _through(self, norm: RmsNorm | None, hidden: Tensor) -> Iterator[Tensor]:
        """Gives what to add to, so that the addition reaches `hidden` through the norm, if there is one."""
        yield (total := self.ops.zeros(hidden) if norm else hidden)
        if norm:
            norm.add_to(hidden, total)


class Decoder(Model):
    def __init__(
        self,
        ends: Ends,
        blocks: Sequence[Block],
        experts: ExpertStore | None,
        offload: LayerOffload,
        rotations: Tensor,
        rows: int,
        taps: Sequence[int] = (),
    ) -> None:
        """Each pass leaves in `tapped` its rows of the stream before the layers in `taps`, or after the last."""
        super().__init__(ends.rig)
        self.ends, self.blocks, self.experts, self.offload = ends, blocks, experts, offload
        self.rotations = rotations.to(self.ops.device)
        self.inlets = Inlets(self.ops, self.shard.spec, self.rotations, rows) if self.shard.spec.vision else None
        self.particulars = rotations[:, 1].tolist()  # tells apart the scalings that depend on the context
        kinds = [kept for block in blocks for _, mixer in block.mixers for kept in block.list_kept(mixer)]
        self.cache_layouts = [{index: kept for index, kept in kinds if kept.sheds == annex} for annex in (False, True)]
        spec, staged = self.shard.spec, self.shard.layout.stages > 1
        width, top_k = spec.width * staged, spec.mixture.routing.top_k if spec.mixture else 0
        # The residual stream, what has been tapped of it, and the experts so far.
        widths = [width, len(taps) * spec.width, len(spec.layers) * top_k]
        self.border = torch.zeros(rows, sum(widths), device=self.ops.device)
        self._stream, self.tapped, _ = self.border.split(widths, 1)
        self._taps = dict(zip(taps, self.tapped.split(spec.width, 1), strict=False))
        self._chosen = self.border.view(torch.int32)[:, sum(widths[:2]) :].unflatten(1, (len(spec.layers), top_k))
        for index, block in zip(self.shard.layers, blocks, strict=True):
            block.last &= index + 1 not in taps
            if isinstance(block.mlp, Mixture):
                block.mlp.chosen = self._chosen[:, index]

    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        stale = [module for module in self.weighted() if not changed.isdisjoint(module.sources())]

        def refill() -> None:
            for module in stale:
                module.load(checkpoint)
                self.offload.write_back(module)

        return refill

    def weighted(self) -> list[Weighted]:
        parts = [*self.blocks, self.ends, *filter(None, [self.tower])]
        return [module for part in parts for module in part.modules() if isinstance(module, Weighted)]

    def whole_attention(self) -> dict[int, Attention]:
        """The layers whose keys and values are in the main pool, by their index."""
        mixers = ((block.index, mixer) for block in self.blocks for _, mixer in block.mixers)
        return {index: own for index, own in mixers if isinstance(own, Attention) and not own.heads.sheds}

    def weight_memory(self) -> list[Tensor]:
        matrices = dict.fromkeys(module.matrix.data for module in self.weighted() if isinstance(module, Linear))
        return [*matrices, self.experts.pool.data] if self.experts else [*matrices]

    def chosen_experts(self, outputs: Tensor) -> Tensor:
        """On a lane's leader, int32 [outputs, layers * top_k] for the last pass. A dense layer has zeros."""
        chosen: Tensor = self._chosen[outputs]
        if self.blocks[-1].last:  # which ran no other rows
            chosen[:, -1] = self._chosen[: len(outputs), -1]
        return chosen.flatten(1)

    def look(self, host: HostBatch, sights: Sights | None) -> None:
        if self.inlets:
            self.inlets.fill(host, sights)
        if self.sparse:
            self.sparse.look(host)
        if self.experts:
            self.experts.tend()

    def enter(self, tokens: Tensor, batch: Batch[Tensor], adapted: bool) -> Tensor:
        """The residual stream, as it comes to this stage."""
        if self.shard.first:
            return self.ends.embed(tokens, batch, batch.adapters if adapted else None)
        return self.ops.leading(self._stream, tokens)

    def leave(self, hidden: Tensor) -> Tensor:
        """For the next stage."""
        self.ops.copy(hidden, self._stream)
        return hidden

    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: Caches, adapted: bool = False) -> Tensor:
        turning, images = Turning(self.rotations, batch.positions), list[Tensor]()
        if self.inlets:
            turning, images = self.inlets.turning(batch), list(self.inlets.added)
        hidden = self.enter(tokens, batch, adapted)
        if self.shard.first and images:
            self.ops.add(hidden, images[0])
        for block in self.offload.stream(self.blocks):
            if block.index in self._taps:
                self.ops.copy(hidden, self._taps[block.index])
            hidden = block(hidden, turning, caches, batch, adapted)
            if block.index + 1 < len(images):
                self.ops.add(hidden, images[block.index + 1])
        if self.shard.last and self.shard.layers.stop in self._taps:
            self.ops.copy(hidden, self._taps[self.shard.layers.stop])
            hidden = self.ops.select(hidden, batch.outputs)
        if self.shard.last:
            return self.ends.finish(hidden, batch, batch.output_adapters if adapted else None)
        return self.leave(hidden)
