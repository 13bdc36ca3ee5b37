"""The native decoder: one transformer, shaped by a `DecoderSpec`, as far as a rank holds it. It runs encoders too."""

import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shoal.kernels.batch import Batch, HostBatch, ImageBatch
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape
from shoal.models.layers.attention import MLAAttention, SelfAttention
from shoal.models.layers.embedding import EmbeddingAndHead, encoder_norm_name
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.linear import GatedMLP, LayerContext, LayerNorm, Linear, LoadableModule, RMSNorm, UngatedMLP
from shoal.models.layers.moe import MoELayer
from shoal.models.layers.recurrent import RecurrentMixer
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.model import LayerCaches, Model
from shoal.models.offload import LayerOffload
from shoal.models.vision.image_buffers import ImageBuffers

TokenMixer = SelfAttention | MLAAttention | RecurrentMixer  # what joins a sequence's rows


class DecoderLayer(nn.Module):
    """Its mixers all read the same stream, and then its MLP does."""

    def __init__(
        self,
        rig: LayerContext,
        index: int,
        experts: ExpertStore | None,
        entrance: nn.Module | None = None,
        inputs: int = 0,
    ) -> None:
        """A drafting head has its own `entrance` in place of attention's norm, which gives that many `inputs`."""
        super().__init__()
        self.backend, self.index, spec = rig.backend, index, rig.shard.spec
        name, layer, names = spec.layer_name(index), spec.layers[index], spec.block
        self.keeps_only_outputs = index == len(spec.layers) - 1 and not spec.needs_whole_prompt
        self.mixers: list[tuple[nn.Module, TokenMixer]] = []  # each behind its norm
        if layer.has_attention:
            own = (
                MLAAttention(rig, name, layer, spec.mla)
                if spec.mla
                else SelfAttention(rig, name, layer, inputs or spec.hidden_size)
            )
            self.mixers.append((entrance or self._input_norm(rig, spec.scales.before_attention), own))
        if layer.has_recurrence and spec.recurrent:
            self.mixers.append(
                (self._input_norm(rig, spec.recurrent.input_gain), RecurrentMixer(rig, name, spec.recurrent))
            )
        self.parts = nn.ModuleList(itertools.chain(*self.mixers))
        self.after_mixers, self.after_mlp = (
            RMSNorm(rig, f"{name}.{end}") if end else None for end in names.post_norms or ("", "")
        )
        self.mlp_norm: nn.Module
        self.mlp: MoELayer | GatedMLP | UngatedMLP | None = None
        if encoder := spec.encoder:
            self.mlp_norm = LayerNorm(rig, f"{name}.{encoder.attention_norm}")
            self.mlp = UngatedMLP(rig, name, (encoder.up, encoder.down), True, self.backend.gelu)
        elif layer.has_mlp:
            self.mlp_norm = RMSNorm(rig, f"{name}.{names.mlp_norm}")
            if layer.is_moe and spec.moe and experts:
                number = rig.shard.moe_layers.index(spec.moe_layers.index(index))
                self.mlp = MoELayer(rig, name, spec.moe, experts, number)
            elif names.mlp.gate:
                self.mlp = GatedMLP(rig, name, names.mlp, spec.intermediate_size, layer.mlp_bias)
            else:
                self.mlp = UngatedMLP(
                    rig, name, (names.mlp.up, names.mlp.down), layer.mlp_bias, self.backend.squared_relu
                )

    def forward(
        self, hidden: Tensor, turning: RopeTables, caches: LayerCaches, batch: Batch[Tensor], adapted: bool
    ) -> Tensor:
        adapters = batch.adapters if adapted else None
        mixed = [
            mixer(
                norm(hidden),
                turning,
                [caches[kept.sheds][key] for key, kept in self.list_cache_specs(mixer)],
                batch,
                adapters,
            )
            for norm, mixer in self.mixers
        ]
        if (
            self.keeps_only_outputs
        ):  # the other rows have left their keys and values, and nothing else of them is needed
            hidden, *mixed = (self.backend.select_rows(x, batch.outputs) for x in (hidden, *mixed))
            adapters = batch.output_adapters if adapted else None
        with self._through(self.after_mixers, hidden) as total:
            for (_, mixer), x in zip(self.mixers, mixed, strict=True):
                mixer.o_proj.add_to(total, x, adapters)
        if self.mlp:
            with self._through(self.after_mlp, hidden) as total:
                self.mlp.add_to(total, self.mlp_norm(hidden), batch.real[self.keeps_only_outputs :], adapters)
        return hidden

    def list_cache_specs(self, mixer: TokenMixer) -> Iterator[tuple[int, Heads | RecurrentLayerShape]]:
        return zip((self.index, ~self.index), mixer.cache_specs, strict=False)

    def _input_norm(self, rig: LayerContext, factor: float) -> nn.Module:
        if encoder := (spec := rig.shard.spec).encoder:
            return LayerNorm(rig, encoder_norm_name(spec, encoder, self.index))
        return RMSNorm(rig, f"{spec.layer_name(self.index)}.{spec.block.input_norm}", factor)

    @contextmanager
    def _through(self, norm: RMSNorm | None, hidden: Tensor) -> Iterator[Tensor]:
        """Gives what to add to, so that the addition reaches `hidden` through the norm, if there is one."""
        yield (total := self.backend.zeros(hidden) if norm else hidden)
        if norm:
            norm.add_to(hidden, total)


class Decoder(Model):
    def __init__(
        self,
        ends: EmbeddingAndHead,
        blocks: Sequence[DecoderLayer],
        experts: ExpertStore | None,
        offload: LayerOffload,
        rotations: Tensor,
        rows: int,
        taps: Sequence[int] = (),
    ) -> None:
        """Each pass leaves in `tapped` its rows of the stream before the layers in `taps`, or after the last."""
        super().__init__(ends.ctx)
        self.embedding_and_head, self.blocks, self.expert_store, self.offload = ends, blocks, experts, offload
        self.rope_tables = rotations.to(self.backend.device)
        self.image_buffers = (
            ImageBuffers(self.backend, self.shard.spec, self.rope_tables, rows) if self.shard.spec.vision else None
        )
        self.hash_inputs = rotations[:, 1].tolist()  # tells apart the scalings that depend on the context
        kinds = [kept for block in blocks for _, mixer in block.mixers for kept in block.list_cache_specs(mixer)]
        self.cache_specs = [{index: kept for index, kept in kinds if kept.sheds == annex} for annex in (False, True)]
        spec, staged = self.shard.spec, self.shard.layout.pp_size > 1
        width, top_k = spec.hidden_size * staged, spec.moe.routing.top_k if spec.moe else 0
        # The residual stream, what has been tapped of it, and the experts so far.
        widths = [width, len(taps) * spec.hidden_size, len(spec.layers) * top_k]
        self.intermediate_tensors = torch.zeros(rows, sum(widths), device=self.backend.device)
        self._stream, self.aux_hidden_states, _ = self.intermediate_tensors.split(widths, 1)
        self._taps = dict(zip(taps, self.aux_hidden_states.split(spec.hidden_size, 1), strict=False))
        self._chosen = self.intermediate_tensors.view(torch.int32)[:, sum(widths[:2]) :].unflatten(
            1, (len(spec.layers), top_k)
        )
        for index, block in zip(self.shard.layers, blocks, strict=True):
            block.keeps_only_outputs &= index + 1 not in taps
            if isinstance(block.mlp, MoELayer):
                block.mlp.routed_experts = self._chosen[:, index]

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        stale = [module for module in self.loadable_modules() if not changed.isdisjoint(module.tensor_names())]

        def refill() -> None:
            for module in stale:
                module.load(checkpoint)
                self.offload.write_back(module)

        return refill

    def loadable_modules(self) -> list[LoadableModule]:
        parts = [*self.blocks, self.embedding_and_head, *filter(None, [self.vision_tower])]
        return [module for part in parts for module in part.modules() if isinstance(module, LoadableModule)]

    def full_attention_layers(self) -> dict[int, SelfAttention]:
        """The layers whose keys and values are in the main pool, by their index."""
        mixers = ((block.index, mixer) for block in self.blocks for _, mixer in block.mixers)
        return {index: own for index, own in mixers if isinstance(own, SelfAttention) and not own.attention_spec.sheds}

    def weight_tensors(self) -> list[Tensor]:
        matrices = dict.fromkeys(module.matrix.data for module in self.loadable_modules() if isinstance(module, Linear))
        return [*matrices, self.expert_store.pool.data] if self.expert_store else [*matrices]

    def routed_experts(self, outputs: Tensor) -> Tensor:
        """On a lane's leader, int32 [outputs, layers * top_k] for the last pass. A dense layer has zeros."""
        chosen: Tensor = self._chosen[outputs]
        if self.blocks[-1].keeps_only_outputs:  # which ran no other rows
            chosen[:, -1] = self._chosen[: len(outputs), -1]
        return chosen.flatten(1)

    def prepare_step(self, host: HostBatch, sights: ImageBatch | None) -> None:
        if self.image_buffers:
            self.image_buffers.fill(host, sights)
        if self.sparse_attention:
            self.sparse_attention.prepare_step(host)
        if self.expert_store:
            self.expert_store.before_step()

    def stage_input(self, tokens: Tensor, batch: Batch[Tensor], adapted: bool) -> Tensor:
        """The residual stream, as it comes to this stage."""
        if self.shard.is_first_stage:
            return self.embedding_and_head.embed(tokens, batch, batch.adapters if adapted else None)
        return self.backend.copy_from_buffer(self._stream, tokens)

    def stage_output(self, hidden: Tensor) -> Tensor:
        """For the next stage."""
        self.backend.copy_to_buffer(hidden, self._stream)
        return hidden

    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: LayerCaches, adapted: bool = False) -> Tensor:
        turning, images = RopeTables(self.rope_tables, batch.positions), list[Tensor]()
        if self.image_buffers:
            turning, images = self.image_buffers.rope_tables(batch), list(self.image_buffers.embeddings)
        hidden = self.stage_input(tokens, batch, adapted)
        if self.shard.is_first_stage and images:
            self.backend.add_partials(hidden, images[0])
        for block in self.offload.prefetch_layers(self.blocks):
            if block.index in self._taps:
                self.backend.copy_to_buffer(hidden, self._taps[block.index])
            hidden = block(hidden, turning, caches, batch, adapted)
            if block.index + 1 < len(images):
                self.backend.add_partials(hidden, images[block.index + 1])
        if self.shard.is_last_stage and self.shard.layers.stop in self._taps:
            self.backend.copy_to_buffer(hidden, self._taps[self.shard.layers.stop])
            hidden = self.backend.select_rows(hidden, batch.outputs)
        if self.shard.is_last_stage:
            return self.embedding_and_head.compute_outputs(hidden, batch, batch.output_adapters if adapted else None)
        return self.stage_output(hidden)
