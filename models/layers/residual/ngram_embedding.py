"""Qwen 4's n-gram embedding (its "per-layer embedding"), which adds to the residual streams before some layers."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.batch import Batch
from shoal.kernels.interface.ngram_embedding import NgramTable, NgramWeights
from shoal.kernels.reference.rounding import quantize_symmetric
from shoal.models.layers.context import LayerContext
from shoal.models.layers.linear import Linear
from shoal.models.layers.loadable import LoadableModule, VectorWeight
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice
from shoal.models.loading.headers import as_floats
from shoal.models.quantization.tensors import QuantizedHeader
from shoal.models.spec import NgramEmbeddingSpec

_ROWS_PER_READ = 1 << 18  # bounds the memory that loading takes beside the table


class NgramRows(LoadableModule):
    """One rank's run of the table's rows. A quantized model holds them in FP8, with a scale for each.

    The published table has 51 billion numbers, and is stored as equal runs of rows under the names `shard_N`.
    """

    def __init__(self, ctx: LayerContext, module: str, ngrams: NgramEmbeddingSpec) -> None:
        super().__init__()
        self._module = module
        self._name = name = f"{module}.ngram_embedding"
        self._num_rows = ngrams.num_rows
        self._own_rows = ctx.shard.ngram_rows(ngrams)
        self._parts: list[str] = []  # the tensors that the table was last loaded from
        device = ctx.backend.device
        plan = ctx.quant_plan
        is_quantized = plan.weight_kind or any(stored.startswith(f"{name}.") for stored in plan.quant_forms)
        shape = (len(self._own_rows), ngrams.head_size)
        head_offsets = (0, *itertools.accumulate(ngrams.head_rows[:-1]))
        vision = ctx.shard.spec.vision
        self.table = NgramTable(
            rows=torch.empty(shape, dtype=torch.uint8 if is_quantized else ctx.backend.dtype, device=device),
            scales=torch.empty(len(self._own_rows), device=device) if is_quantized else None,
            first_row=self._own_rows.start,
            multipliers=torch.tensor(ngrams.multipliers, device=device),
            head_sizes=torch.tensor(ngrams.head_rows, device=device),
            head_offsets=torch.tensor(head_offsets, device=device),
            eos_token=ngrams.eos_token_id,
            image_token=vision.image_token_id if vision else 0,
        )

    def tensor_names(self) -> Iterable[str]:
        return self._parts

    def load(self, checkpoint: Checkpoint) -> None:
        self._load_hash(checkpoint)
        shards = (f"{self._name}.shard_{index}.weight" for index in itertools.count())
        self._parts = list(itertools.takewhile(checkpoint.headers.__contains__, shards)) or [f"{self._name}.weight"]
        sizes = [checkpoint.headers[part].shape[0] for part in self._parts if part in checkpoint.headers]
        if sum(sizes) != self._num_rows:
            raise StartupError(f"{self._name} has {sum(sizes)} rows, but config.json implies {self._num_rows}")
        own = self._own_rows
        pieces = []  # each has a tensor, its rows to read, and their place in this rank's table
        for part, size, stop in zip(self._parts, sizes, itertools.accumulate(sizes), strict=True):
            start = stop - size
            for first in range(max(start, own.start), min(stop, own.stop), _ROWS_PER_READ):
                last = min(first + _ROWS_PER_READ, stop, own.stop)
                source = WeightSlice(size, range(first - start, last - start))
                pieces.append((part, source, slice(first - own.start, last - own.start)))
        checkpoint.plan_reads((part, [source]) for part, source, _ in pieces)  # the headers alone name the parts
        for piece in pieces:
            self._load_rows(checkpoint, *piece)

    def _load_hash(self, checkpoint: Checkpoint) -> None:
        """Replaces the hash that follows from the config with the checkpoint's own, if it has one."""
        table = self.table
        buffers = {
            "layer_multipliers": table.multipliers,
            "ngram_heads_vocab_sizes": table.head_sizes,
            "ngram_heads_offsets": table.head_offsets,
        }
        for suffix, buffer in buffers.items():
            if f"{self._module}.{suffix}" in checkpoint.headers:
                buffer.copy_(checkpoint.read(f"{self._module}.{suffix}", WeightSlice.full(len(buffer))))
        if table.head_sizes.min() < 1 or (table.head_offsets + table.head_sizes).max() > self._num_rows:
            raise StartupError(f"the heads of {self._module} do not fit its table of {self._num_rows} rows")

    def _load_rows(self, checkpoint: Checkpoint, part: str, source: WeightSlice, target: slice) -> None:
        """Copies rows of one of the checkpoint's tensors. Published FP8 codes with one scale are kept as they are."""
        table = self.table
        slices = (source, WeightSlice.full(table.rows.shape[1]))
        header = checkpoint.headers[part]
        stored = header.stored if isinstance(header, QuantizedHeader) and header.quant_form.kind == "fp8" else None
        if table.scales is None:
            table.rows[target] = checkpoint.read(part, *slices)
        elif stored and stored.scales.header.numel == 1:
            packed = checkpoint.read_packed(part, *slices)
            table.rows[target] = torch.from_numpy(packed.codes.items)
            table.scales[target] = as_floats(packed.scales.items, stored.scales.header.dtype).item()
        else:
            values = checkpoint.read(part, *slices, device=table.rows.device).float()
            table.scales[target], table.rows[target] = quantize_symmetric("fp8", values)


class NgramEmbedding(LoadableModule):
    """Looks up each token's n-grams, and adds their value to each stream as far as the stream agrees with their key.

    The tensor-parallel ranks share the table's rows, and each computes all the rest.
    """

    def __init__(self, ctx: LayerContext, layer: str, ngrams: NgramEmbeddingSpec) -> None:
        super().__init__()
        self.ctx = ctx
        self.ops = ctx.backend.ngram_ops()
        spec = ctx.shard.spec
        name = f"{layer}.ple"
        self.shape = spec.ngram_shape(ngrams)
        self.rows = NgramRows(ctx, f"{name}.ple_embedding", ngrams)
        streams = WeightSlice.full(spec.stream_size)
        parts = [(f"{name}.key_proj", streams), (f"{name}.value_proj", WeightSlice.full(spec.hidden_size))]
        self.kv_proj = Linear(ctx, WeightSlice.full(ngrams.embedding_size), parts)
        self.key_norm, self.query_norm, self.conv_norm = (
            VectorWeight(ctx.backend, f"{name}.norm_{kind}.weight", streams, offset=spec.block.norm_offset)
            for kind in ("key", "query", "conv")
        )
        self._conv_name = f"{name}.conv1d.weight"
        taps = torch.empty(ngrams.conv_kernel_size, spec.stream_size, device=ctx.backend.device)
        norms = (self.key_norm.weight, self.query_norm.weight, self.conv_norm.weight)
        self.weights = NgramWeights(*norms, taps, spec.norm_eps)

    def tensor_names(self) -> Iterable[str]:
        return [self._conv_name]

    def load(self, checkpoint: Checkpoint) -> None:
        kernel = checkpoint.read(self._conv_name, *map(WeightSlice.full, (self.shape.channels, 1, self.shape.taps)))
        self.weights.taps.copy_(kernel[:, 0].T)

    def add_to(self, hidden: Tensor, states: Tensor, batch: Batch[Tensor], lora_slots: Tensor | None) -> None:
        """Adds the n-grams of `batch.tokens` to the streams `hidden`, and advances each sequence's state."""
        batch = batch.for_hybrid_cache()
        embedded = self.ops.lookup_ngrams(self.rows.table, self.shape, states, batch)
        if self.ctx.tp_collective:
            own_rows = embedded
            embedded = self.ctx.backend.zeros(own_rows)
            self.ctx.sum_into(embedded, own_rows)
        product = self.kv_proj(self.ops.as_activation(embedded), lora_slots)
        self.ops.add_ngram_values(hidden, product, self.weights, self.shape, states, batch)
