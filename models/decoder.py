"""The native decoder: one rank's shard of a transformer that a `DecoderSpec` describes. It runs encoders too."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

import torch
from torch import Tensor, nn

from shoal.kernels.batch import Batch, HostBatch, ImageBatch
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.caches import LayerCaches, group_by_pool
from shoal.models.layers.decoder_layer import DecoderLayer
from shoal.models.layers.embedding import EmbeddingAndHead
from shoal.models.layers.expert_store import ExpertStore
from shoal.models.layers.gemma4.per_layer_input import EmbeddedTokensSource
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import LoadableModule
from shoal.models.layers.moe import MoELayer
from shoal.models.layers.rope import RopeTables
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.model import Model
from shoal.models.offload import LayerOffload
from shoal.models.vision.image_buffers import ImageBuffers


class Decoder(Model):
    """The layers of one pipeline stage, with the embedding on the first stage and the head on the last."""

    def __init__(
        self,
        embedding_and_head: EmbeddingAndHead,
        layers: Sequence[DecoderLayer],
        experts: ExpertStore | None,
        offload: LayerOffload,
        rope_tables: Tensor,
        max_tokens: int,
        aux_layers: Sequence[int] = (),
    ) -> None:
        """Allocates the buffers of a step of up to `max_tokens`.

        Each pass leaves in `aux_hidden_states` the residual stream before each of `aux_layers`, for a draft head. In
        `aux_layers`, the index after the last layer stands for the residual stream that leaves the last layer.
        """
        super().__init__(embedding_and_head.ctx)
        self.embedding_and_head = embedding_and_head
        self.layers = layers
        self.expert_store = experts
        self.offload = offload
        spec = self.shard.spec
        self.rope_tables = rope_tables.to(self.backend.device)
        self.image_buffers = ImageBuffers(self.backend, spec, self.rope_tables, max_tokens) if spec.vision else None
        self._connect_lookahead()
        self._embedded_tokens = None
        if spec.per_layer_input:
            self._embedded_tokens = EmbeddedTokensSource(embedding_and_head.ctx, spec.per_layer_input, max_tokens)
        # RoPE's values at position 1 enter the model's hash. Some RoPE scalings depend on the context length, so the
        # spec alone does not determine them.
        self.hash_inputs = rope_tables[:, 1].tolist()
        self.cache_specs = group_by_pool([pair for layer in layers for pair in layer.cache_specs])

        # For each token, a pipeline stage passes on the residual stream, its copies for `aux_layers`, and the MoE
        # experts that were chosen so far.
        stream_size = spec.stream_size if self.shard.layout.pp_size > 1 else 0
        aux_size = len(aux_layers) * spec.stream_size
        top_k = spec.moe.routing.top_k if spec.moe else 0
        sizes = [stream_size, aux_size, len(spec.layers) * top_k]
        self.intermediate_tensors = torch.zeros(max_tokens, sum(sizes), device=self.backend.device)
        self._stream, self.aux_hidden_states, _ = self.intermediate_tensors.split(sizes, 1)
        self._aux_buffers = dict(zip(aux_layers, self.aux_hidden_states.split(spec.stream_size, 1), strict=False))
        expert_ids = self.intermediate_tensors.view(torch.int32)[:, stream_size + aux_size :]
        self._routed_experts = expert_ids.unflatten(1, (len(spec.layers), top_k))
        for index, layer in zip(self.shard.layers, layers, strict=True):
            if index + 1 in aux_layers:
                layer.keeps_only_outputs = False  # the draft head needs this layer's result for every token
            if isinstance(layer.mlp, MoELayer):
                layer.mlp.routed_experts = self._routed_experts[:, index]

    def _connect_lookahead(self) -> None:
        """Tells the layers in which an image's tokens see each other both ways how many later tokens each one sees."""
        images = self.shard.spec.bidirectional_images
        if not (images and self.image_buffers):
            return
        for layer in self.layers:
            for _, mixer in layer.mixers:
                if isinstance(mixer, SelfAttention) and (mixer.attention_spec.window or not images.only_in_windows):
                    mixer.lookahead = self.image_buffers.lookahead

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        stale = [module for module in self.loadable_modules() if not changed.isdisjoint(module.tensor_names())]

        def reload() -> None:
            for module in stale:
                module.load(checkpoint)
                self.offload.write_back(module)

        return reload

    def loadable_modules(self) -> list[LoadableModule]:
        """Returns every module that holds weights."""
        parts: list[nn.Module] = [*self.layers, self.embedding_and_head]
        if self.vision_tower:
            parts.append(self.vision_tower)
        return [module for part in parts for module in part.modules() if isinstance(module, LoadableModule)]

    def full_attention_layers(self) -> dict[int, SelfAttention]:
        """Returns the attention modules whose KV is in the main pool, by layer index.

        A module that `sheds` keeps its KV in the hybrid cache instead.
        """
        mixers = ((layer.index, mixer) for layer in self.layers for _, mixer in layer.mixers)
        return {
            index: module
            for index, module in mixers
            if isinstance(module, SelfAttention) and not module.attention_spec.sheds
        }

    def weight_tensors(self) -> list[Tensor]:
        matrices = dict.fromkeys(module.matrix.data for module in self.loadable_modules() if isinstance(module, Linear))
        return [*matrices, self.expert_store.pool.data] if self.expert_store else [*matrices]

    def routed_experts(self, outputs: Tensor) -> Tensor:
        """Returns the experts that the last pass chose, as int32 [outputs, layers * top_k], on the leader rank.

        A dense layer has zeros.
        """
        chosen: Tensor = self._routed_experts[outputs]
        # The last layer then ran its MLP only on the output tokens, so its experts are in the leading rows.
        if self.layers[-1].keeps_only_outputs:
            chosen[:, -1] = self._routed_experts[: len(outputs), -1]
        return chosen.flatten(1)

    def prepare_step(self, host: HostBatch, images: ImageBatch | None) -> None:
        if self.image_buffers:
            self.image_buffers.fill(host, images)
        if self.sparse_attention:
            self.sparse_attention.prepare_step(host)
        if self.expert_store:
            self.expert_store.before_step()

    def pipeline_stage_input(self, tokens: Tensor, batch: Batch[Tensor], uses_lora: bool) -> Tensor:
        """Returns the residual stream as it enters this pipeline stage."""
        if not self.shard.is_first_stage:
            return self.backend.copy_from_buffer(self._stream, tokens)
        embedded = self.embedding_and_head.embed(tokens, batch, batch.adapters if uses_lora else None)
        if self.image_buffers:
            self.backend.add_partials(embedded, self.image_buffers.embeddings[0])  # embedded += the image features
        return self.embedding_and_head.streams.expand(embedded)

    def pipeline_stage_output(self, hidden: Tensor) -> Tensor:
        """Leaves the residual stream in `intermediate_tensors` for the next pipeline stage, and returns it."""
        self.backend.copy_to_buffer(hidden, self._stream)
        return hidden

    def __call__(self, tokens: Tensor, batch: Batch[Tensor], caches: LayerCaches, uses_lora: bool = False) -> Tensor:
        batch = replace(batch, tokens=tokens)  # a layer may read the ids, which must not be placeholders
        images: list[Tensor] = []  # image features to add to the embedding, and then after each leading layer
        if self.image_buffers:
            rope = self.image_buffers.rope_tables(batch)
            images = list(self.image_buffers.embeddings)
        else:
            rope = RopeTables(self.rope_tables, batch.positions)
        hidden = self.pipeline_stage_input(tokens, batch, uses_lora)
        embedded = self._embedded_tokens(tokens, hidden) if self._embedded_tokens else None
        for layer in self.offload.prefetch_layers(self.layers):
            if layer.index in self._aux_buffers:
                self.backend.copy_to_buffer(hidden, self._aux_buffers[layer.index])
            hidden = layer(hidden, layer.bind(rope, caches, batch, uses_lora, embedded))
            if layer.index + 1 < len(images):
                self.backend.add_partials(hidden, images[layer.index + 1])
        if self.shard.is_last_stage and self.shard.layers.stop in self._aux_buffers:
            self.backend.copy_to_buffer(hidden, self._aux_buffers[self.shard.layers.stop])
            # The last layer kept every token for the draft head, so the outputs are selected only now.
            hidden = self.backend.select_rows(hidden, batch.outputs)
        if self.shard.is_last_stage:
            return self.embedding_and_head.compute_outputs(hidden, batch, batch.output_adapters if uses_lora else None)
        return self.pipeline_stage_output(hidden)
