"""A draft model or head, loaded on an engine's leader rank. Its KV uses the page numbers of the target's main pool."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.distributed.token_dispatcher import LocalDispatcher
from shoal.kernels.interface.shapes import CacheShape
from shoal.kernels.replay import run_eagerly
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.layers import rope
from shoal.models.layers.caches import MAIN_POOL, LayerCaches, allocate_cache
from shoal.models.layers.context import LayerContext
from shoal.models.layers.loadable import LoadableModule, load_weights
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.headers import TensorHeader, read_headers
from shoal.models.loading.loader import load_model
from shoal.models.lora.bank import LoraBank
from shoal.models.model import Model
from shoal.models.speculation.config import DraftConfig, normalize_eagle_name, tensors_from_target
from shoal.models.speculation.gemma4_assistant import TOKEN_ORDERING, Gemma4AssistantHead
from shoal.models.speculation.heads import Eagle3Head, EagleHead, MTPHead
from shoal.models.speculation.hyper_connected_head import HyperConnectedMTPHead
from shoal.models.speculation.qwen4_head import GatedStreamsHead

# Takes a batch and the slot after each of its outputs, and returns logits over the target's vocabulary.
DraftForward = Callable[[HostBatch, list[int]], Tensor]

DRAFT_HEADS: dict[str, type[EagleHead]] = {
    "eagle": EagleHead,
    "eagle3": Eagle3Head,
    "mtp": MTPHead,
    "hyper_connected_mtp": HyperConnectedMTPHead,
    "gated_streams_mtp": GatedStreamsHead,
    "gemma4_assistant": Gemma4AssistantHead,
}


class DraftNetwork(ABC):
    """The interface between the engine's drafter and a draft model or head."""

    token_shift: int  # its input at position p is the token at p + token_shift
    cache_specs: Mapping[int, CacheShape]

    def __init__(self, draft_config: DraftConfig, backend: Backend, vocab_size: int) -> None:
        self.draft_config = draft_config
        self.backend = backend
        self.vocab_size = vocab_size
        bank = LoraBank(backend, 0, len(draft_config.spec.layers) + 1)
        self._ctx = LayerContext(
            backend,
            draft_config.shard,
            None,
            [LocalDispatcher(backend)],
            bank,
            draft_config.quant_plan,
            allows_hybrid_cache=draft_config.reads_target_kv,
        )
        self._caches: dict[int, Tensor] = {}

    @abstractmethod
    def capture(self, capacity: Capacity, eager: bool, target_caches: LayerCaches) -> DraftForward:
        """Returns its forward pass, captured for replay unless `eager`. Call `allocate` first."""

    def allocate(self, pages: int) -> None:
        """Allocates its caches for a pool of that many pages."""
        self._caches = {key: allocate_cache(self.backend, pages, spec) for key, spec in self.cache_specs.items()}

    def paged_tensors(self) -> list[Tensor]:
        """Returns the tensors that have a row for each page."""
        return list(self._caches.values())

    def record_hidden_states(self, slots: Tensor) -> None:  # noqa: B027
        """Keeps what it needs of the target's hidden states, by KV slot. It runs at the end of each target pass."""

    def clear_pages(self, pages: list[int]) -> None:  # noqa: B027
        """Forgets the hidden states that it recorded in those pages."""

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """Returns a function that reloads what it took from the target's checkpoint, as `Model.prepare_reload` does."""
        return lambda: None

    def _to_target_vocab(self, logits: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Returns the logits over the target's vocabulary, with -inf for tokens that it lacks.

        `tokens` has the target's id for each column, if the ids differ.
        """
        if tokens is None and logits.shape[1] >= self.vocab_size:
            return logits[:, : self.vocab_size]
        whole = logits.new_full((len(logits), max(self.vocab_size, self.draft_config.spec.vocab_size)), -torch.inf)
        whole[:, slice(logits.shape[1]) if tokens is None else tokens] = logits
        return whole[:, : self.vocab_size]


class DraftModelNetwork(DraftNetwork):
    """A whole small model that drafts from tokens alone."""

    token_shift = 0

    def __init__(self, draft_config: DraftConfig, backend: Backend, target: ModelConfig, max_tokens: int) -> None:
        super().__init__(draft_config, backend, target.vocab_size)
        assert draft_config.model_config
        self._model = load_model(draft_config.model_config, self._ctx, max_tokens, 0, lambda value: [value])[0]
        self.cache_specs = self._model.cache_specs[MAIN_POOL]

    def capture(self, capacity: Capacity, eager: bool, target_caches: LayerCaches) -> DraftForward:
        def forward(batch: Batch[Tensor], caches: Mapping[int, Tensor] = self._caches) -> Tensor:
            return self._model(batch.tokens, batch, [caches, {}])

        run = (
            functools.partial(run_eagerly, self.backend, forward) if eager else self.backend.capture(forward, capacity)
        )
        return lambda host, _: self._to_target_vocab(run(host))


class DraftHeadNetwork(DraftNetwork):
    """A head that drafts from the target's hidden states.

    It keeps a feature for each of the target's tokens, so it can begin to draft at any time. At positions that the
    target has not reached, the feature is the head's own prediction.
    """

    token_shift = 1

    def __init__(self, draft_config: DraftConfig, target: ModelConfig, model: Decoder) -> None:
        super().__init__(draft_config, model.backend, target.vocab_size)
        self._model = model
        self._rope_tables = rope.build_rope_tables(draft_config.spec, target.max_model_len).to(self.backend.device)
        self._from_target = functools.partial(tensors_from_target, target.spec, draft_config.mtp_layout)
        head_headers = {} if draft_config.mtp_layout else _read_eagle_headers(draft_config.folder)
        checkpoint = Checkpoint(head_headers | self._from_target(target.headers), hashing=True)
        shared = model.embedding_and_head if model.shard.layout.world_size == 1 else None
        head_class = DRAFT_HEADS[draft_config.head_kind]
        self._head = head_class(self._ctx, draft_config, target.spec, shared, checkpoint.headers)
        load_weights(self._head, checkpoint)
        checkpoint.content_hash(lambda digests: [digests], ("target.", "embed_tokens.", "d2t", "t2d", TOKEN_ORDERING))
        self.cache_specs = {key: spec for layer in self._head.layers for key, spec in layer.cache_specs}

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        # The last row is where slot -1 leads, so tokens that store nothing need no branch.
        self._features_by_slot = self.backend.new_zeros(
            pages * self.backend.page_size + 1, self.draft_config.feature_size
        )
        self._features = self._features_by_slot[:-1].unflatten(0, (pages, self.backend.page_size))

    def paged_tensors(self) -> list[Tensor]:
        return [*super().paged_tensors(), self._features]

    def record_hidden_states(self, slots: Tensor) -> None:
        hidden_states = self._model.aux_hidden_states[: len(slots)] * self._model.shard.spec.scales.residual
        self._store_features(slots, self._head.project_hidden_states(hidden_states))

    def clear_pages(self, pages: list[int]) -> None:
        self._features.index_fill_(0, self.backend.upload(np.array(pages, np.int64)), 0)

    def capture(self, capacity: Capacity, eager: bool, target_caches: LayerCaches) -> DraftForward:
        next_slots = torch.full((capacity.sequences,), -1, dtype=torch.int32, device=self.backend.device)
        caches = self._attended_caches(target_caches)

        def forward(batch: Batch[Tensor]) -> Tensor:
            step_rope = rope.RopeTables(self._rope_tables, self._rope_positions(batch))
            features, logits = self._head(self._features_by_slot[batch.slots].float(), step_rope, caches, batch)
            self._store_features(next_slots[: len(features)], features)
            return self._to_target_vocab(logits, self._head.draft_to_target_ids)

        replay: Callable[[HostBatch], Tensor]
        if self.backend.captures_torch and not eager:
            replay = self.backend.capture(forward, capacity)
        else:
            replay = functools.partial(run_eagerly, self.backend, forward)

        def run(host: HostBatch, slots: list[int]) -> Tensor:
            padding = [-1] * (capacity.sequences - len(slots))
            self.backend.upload_into(next_slots, np.array(slots + padding, np.int32))
            return replay(host)

        return run

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        head_checkpoint = Checkpoint(self._from_target(checkpoint.headers), files=checkpoint.files)
        names = self._from_target(dict.fromkeys(changed)).keys()
        loadable = (module for module in self._head.modules() if isinstance(module, LoadableModule))
        stale = [module for module in loadable if not names.isdisjoint(module.tensor_names())]

        def reload() -> None:
            for module in stale:
                module.load(head_checkpoint)

        return reload

    def _store_features(self, slots: Tensor, features: Tensor) -> None:
        self._features_by_slot[slots] = features.to(self._features_by_slot.dtype)

    def _attended_caches(self, target_caches: LayerCaches) -> LayerCaches:
        return [self._caches, {}]

    def _rope_positions(self, batch: Batch[Tensor]) -> Tensor:
        return batch.positions


class SharedKVHeadNetwork(DraftHeadNetwork):
    """A head that attends to the target's KV. A token's position in its batch is that of the last key that it sees."""

    def __init__(self, draft_config: DraftConfig, target: ModelConfig, model: Decoder) -> None:
        super().__init__(draft_config, target, model)
        # A backend plans attention only for the shapes that it has made a cache of, and the query heads may differ.
        for shape in self.cache_specs.values():
            allocate_cache(self.backend, 1, shape)
        self.cache_specs = {}

    def _attended_caches(self, target_caches: LayerCaches) -> LayerCaches:
        num_layers = len(self._model.layers)  # its own layers count from 0, just after these
        return [{key - num_layers: cache for key, cache in pool.items()} for pool in target_caches]

    def _rope_positions(self, batch: Batch[Tensor]) -> Tensor:
        return batch.positions + 1


def load_draft_network(draft_config: DraftConfig, target: ModelConfig, model: Model, max_tokens: int) -> DraftNetwork:
    """Loads the drafter for a loaded target `model`. `max_tokens` is the most in one step."""
    try:
        if draft_config.model_config:
            return DraftModelNetwork(draft_config, model.backend, target, max_tokens)
        assert isinstance(model, Decoder)
        network_class = SharedKVHeadNetwork if draft_config.reads_target_kv else DraftHeadNetwork
        return network_class(draft_config, target, model)
    except StartupError as error:
        raise StartupError(f"--speculative: {error}") from None


def _read_eagle_headers(folder: Path) -> dict[str, TensorHeader]:
    """Returns the headers of an EAGLE checkpoint, under the names that the heads load."""
    return {normalize_eagle_name(name): header for name, header in read_headers(folder).items()}
