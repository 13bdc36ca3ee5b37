"""Estimates a rank's memory before the rank exists, for Ray's reservations and for `shoal check`. It needs no torch."""

import math
from dataclasses import dataclass

from shoal.configs.engine import DEFAULT_MAX_NUM_BATCHED_TOKENS, EngineConfig
from shoal.engine.cache.sizing import KVCacheSpec
from shoal.kernels.interface.shapes import Heads
from shoal.models.config import ModelConfig, dtype_itemsize
from shoal.models.long_context.config import LongContextConfig
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec
from shoal.models.speculation.config import read_draft_config

# The range of the backends' page sizes, in tokens.
_SMALLEST_PAGE = 16
LARGEST_PAGE = 256


@dataclass(frozen=True)
class MemoryEstimate:
    """The sizes from which the memory of any shard of one model follows."""

    config: EngineConfig
    long_context: LongContextConfig
    bytes_per_param: float
    frees_windows: bool  # the backend frees the pages behind a sliding window, which a plug-in may not do
    draft_weight_bytes: int = 0
    draft_elements_per_token: int = 0  # in the drafter's cache

    @classmethod
    def for_model(cls, config: EngineConfig, model_config: ModelConfig, frees_windows: bool) -> "MemoryEstimate":
        """Returns the estimate for a checkpoint whose headers have been read, with its drafter if it has one."""
        itemsize = dtype_itemsize(config, model_config.spec)
        sizes = (config, model_config.long_context, model_config.bytes_per_param(itemsize), frees_windows)
        draft = read_draft_config(config, model_config)
        if not draft:
            return cls(*sizes)
        draft_bytes_per_param = (draft.model_config or model_config).bytes_per_param(itemsize)
        return cls(*sizes, int(draft.shard.num_params * draft_bytes_per_param), draft.elements_per_token)

    def weight_bytes(self, shard: ModelShard) -> int:
        """Returns the size of a rank's weights, with the drafter's."""
        return int(self.bytes_per_param * shard.num_params) + self.draft_weight_bytes

    def kv_cache_spec(self, shard: ModelShard, max_model_len: int) -> KVCacheSpec:
        """Returns an upper bound on a rank's KV needs, in pages of one token, whatever the backend's page size."""
        spec = shard.spec
        itemsize = dtype_itemsize(self.config, spec)
        bytes_per_element = self._kv_bytes_per_element(spec, itemsize)
        index_elements = shard.block_index_elements_per_token
        full_bytes = math.ceil(bytes_per_element * (shard.kv_elements_per_token(False) - index_elements))
        full_bytes += itemsize * index_elements
        window_bytes = math.ceil(bytes_per_element * shard.kv_elements_per_token(True))
        if not self.frees_windows or spec.needs_whole_prompt:
            full_bytes += window_bytes
            window_bytes = 0
        return KVCacheSpec(
            page_size=1,
            page_bytes=full_bytes + itemsize * self.draft_elements_per_token + self._summary_bytes_per_token(shard),
            hybrid_page_bytes=window_bytes or 4 * shard.num_state_elements,
            sliding_window=spec.hybrid_cache_window + LARGEST_PAGE if window_bytes else 0,
            is_recurrent=bool(spec.recurrent),
            max_model_len=max_model_len + LARGEST_PAGE,
            max_num_seqs=self.config.max_num_seqs,
            max_num_batched_tokens=max(
                self.config.max_num_batched_tokens or DEFAULT_MAX_NUM_BATCHED_TOKENS, spec.min_step_tokens
            ),
            contexts_per_request=self.long_context.num_contexts_held,
        )

    def _kv_bytes_per_element(self, spec: DecoderSpec, itemsize: int) -> float:
        """Returns the mean bytes of a number in the KV cache, counting the scales and what is left unquantized."""
        if self.config.kv_cache_dtype == "auto":
            return itemsize
        if not spec.mla:
            return 1 + 4 / (spec.sliding_window_heads or spec).head_size
        latent = spec.mla.kv_lora_rank
        row = Heads(1, 1, latent + spec.head_size, latent=latent).quantized_latent_row(itemsize)
        indexer_bytes = spec.mla.indexer.cached_size * itemsize if spec.mla.indexer else 0
        return (row.size + indexer_bytes) / spec.kv_elements_per_head

    def _summary_bytes_per_token(self, shard: ModelShard) -> int:
        """Returns each token's share of sparse attention's page summaries."""
        sparse = self.long_context.sparse_attention
        if not sparse:
            return 0
        bytes_per_head = math.ceil(sparse.selector.summary_bytes(_SMALLEST_PAGE) / _SMALLEST_PAGE)
        return len(shard.layers) * len(shard.kv_heads) * bytes_per_head
