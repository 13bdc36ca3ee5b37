"""A draft model or a head, loaded on a lane's leader. Its KV has the page numbers of the target's main pool."""

import functools
import pickle
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from shoal.configs.errors import StartupError
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, Capacity, HostBatch
from shoal.kernels.distributed.token_dispatcher import LocalDispatcher
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape
from shoal.kernels.replay import run_eagerly
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.layers import rope
from shoal.models.layers.linear import LayerContext, LoadableModule, load_weights
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.headers import TensorHeader, read_headers
from shoal.models.loading.hub import PYTORCH_WEIGHTS_FILE, weight_files
from shoal.models.loading.loader import load_model
from shoal.models.lora.bank import LoraBank
from shoal.models.model import Model
from shoal.models.speculation.config import DraftConfig, normalize_eagle_name, tensors_from_target
from shoal.models.speculation.heads import DRAFT_HEADS

# From a batch, and the slot after each of its outputs, to logits over the target's tokens.
DraftForward = Callable[[HostBatch, list[int]], Tensor]


class DraftNetwork(ABC):
    token_shift: int  # its row at a position has the token this much later
    cache_specs: Mapping[int, Heads | RecurrentLayerShape]

    def __init__(self, card: DraftConfig, ops: Backend, vocab_size: int) -> None:
        self.draft_config, self.backend, self.vocab_size = card, ops, vocab_size
        bank = LoraBank(ops, 0, len(card.spec.layers) + 1)
        self._rig = LayerContext(
            ops, card.shard, None, [LocalDispatcher(ops)], bank, card.quant_plan, allows_hybrid_cache=False
        )
        self._caches: dict[int, Tensor] = {}

    @abstractmethod
    def capture(self, capacity: Capacity, eager: bool) -> DraftForward: ...

    def allocate(self, pages: int) -> None:
        self._caches = {
            n: self.backend.new_cache(pages, own) for n, own in self.cache_specs.items() if isinstance(own, Heads)
        }

    def paged_tensors(self) -> list[Tensor]:
        """All that has a row for each page."""
        return list(self._caches.values())

    def record_hidden_states(self, slots: Tensor) -> None:  # noqa: B027
        """Ends each of the target's passes, as `Passenger.observe` does."""

    def clear_pages(self, pages: list[int]) -> None:  # noqa: B027
        """Forgets what it observed there."""

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """As `Model.plan_refill`, for a change to the target."""
        return lambda: None

    def _spread(self, logits: Tensor, tokens: Tensor | None = None) -> Tensor:
        if tokens is None and logits.shape[1] >= self.vocab_size:
            return logits[:, : self.vocab_size]
        whole = logits.new_full((len(logits), max(self.vocab_size, self.draft_config.spec.vocab_size)), -torch.inf)
        whole[:, slice(logits.shape[1]) if tokens is None else tokens] = logits
        return whole[:, : self.vocab_size]


class DraftModelNetwork(DraftNetwork):
    token_shift = 0

    def __init__(self, card: DraftConfig, ops: Backend, target: ModelConfig, rows: int) -> None:
        super().__init__(card, ops, target.vocab_size)
        assert card.model_config
        self._model = load_model(card.model_config, self._rig, rows, 0, lambda own: [own])[0]
        self.cache_specs = self._model.cache_specs[0]

    def capture(self, capacity: Capacity, eager: bool) -> DraftForward:
        def forward(batch: Batch[Tensor], caches: Mapping[int, Tensor] = self._caches) -> Tensor:
            return self._model(batch.tokens, batch, [caches, {}])

        run = (
            functools.partial(run_eagerly, self.backend, forward) if eager else self.backend.capture(forward, capacity)
        )
        return lambda host, _: self._spread(run(host))


class DraftHeadNetwork(DraftNetwork):
    """It keeps a feature for each of the target's tokens, so it can begin to draft at any time. Where the target has
    not been yet, that is its own guess."""

    token_shift = 1

    def __init__(self, card: DraftConfig, target: ModelConfig, model: Decoder) -> None:
        super().__init__(card, model.backend, target.vocab_size)
        self._model, self._rotations = (
            model,
            rope.build_rope_tables(card.spec, target.max_model_len).to(self.backend.device),
        )
        self._from_target = functools.partial(tensors_from_target, target.spec, card.kind == "mtp")
        with tempfile.TemporaryDirectory() as scratch:
            own = {} if card.kind == "mtp" else _published(card.folder, Path(scratch))
            checkpoint = Checkpoint(own | self._from_target(target.headers), hashing=True)
            ends = model.embedding_and_head if model.shard.layout.world_size == 1 else None
            self._head = DRAFT_HEADS[card.kind](self._rig, card, target.spec, ends, checkpoint.headers)
            load_weights(self._head, checkpoint)
            checkpoint.content_hash(lambda digests: [digests], ("target.", "embed_tokens.", "d2t", "t2d"))
        kept = (block.list_cache_specs(mixer) for block in self._head.layers for _, mixer in block.mixers)
        self.cache_specs = dict(pair for pairs in kept for pair in pairs)

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        # The last row is where slot -1 leads, so rows that store nothing need no branch.
        self._by_slot = self.backend.new_zeros(pages * self.backend.page_size + 1, self.draft_config.spec.hidden_size)
        self._features = self._by_slot[:-1].unflatten(0, (pages, self.backend.page_size))

    def paged_tensors(self) -> list[Tensor]:
        return [*super().paged_tensors(), self._features]

    def record_hidden_states(self, slots: Tensor) -> None:
        tapped = self._model.aux_hidden_states[: len(slots)] * self._model.shard.spec.scales.residual
        self._keep(slots, self._head.project_hidden_states(tapped))

    def clear_pages(self, pages: list[int]) -> None:
        self._features.index_fill_(0, self.backend.upload(np.array(pages, np.int64)), 0)

    def capture(self, capacity: Capacity, eager: bool) -> DraftForward:
        next_slots = torch.full((capacity.sequences,), -1, dtype=torch.int32, device=self.backend.device)

        def forward(batch: Batch[Tensor]) -> Tensor:
            turning = rope.RopeTables(self._rotations, batch.positions)
            features, logits = self._head(self._by_slot[batch.slots].float(), turning, [self._caches, {}], batch)
            self._keep(next_slots[: len(features)], features)
            return self._spread(logits, self._head.draft_to_target_ids)

        captured = self.backend.captures_torch and not eager
        replay = (
            self.backend.capture(forward, capacity)
            if captured
            else functools.partial(run_eagerly, self.backend, forward)
        )

        def run(host: HostBatch, following: list[int]) -> Tensor:
            padding = [-1] * (capacity.sequences - len(following))
            self.backend.upload_into(next_slots, np.array(following + padding, np.int32))
            return replay(host)

        return run

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        own = Checkpoint(self._from_target(checkpoint.headers), files=checkpoint.files)
        names = self._from_target(dict.fromkeys(changed)).keys()
        weighted = (module for module in self._head.modules() if isinstance(module, LoadableModule))
        stale = [module for module in weighted if not names.isdisjoint(module.tensor_names())]

        def refill() -> None:
            for module in stale:
                module.load(own)

        return refill

    def _keep(self, slots: Tensor, features: Tensor) -> None:
        self._by_slot[slots] = features.to(self._by_slot.dtype)


def load_draft_network(card: DraftConfig, target: ModelConfig, model: Model, rows: int) -> DraftNetwork:
    try:
        if card.model_config:
            return DraftModelNetwork(card, model.backend, target, rows)
        assert isinstance(model, Decoder)
        return DraftHeadNetwork(card, target, model)
    except StartupError as error:
        raise StartupError(f"--speculative: {error}") from None


def _published(folder: Path, scratch: Path) -> dict[str, TensorHeader]:
    """Most heads are published only as torch's own files. Its restricted reader takes tensors, and runs no code."""
    if not weight_files(folder)[0].exists():
        try:
            tensors = torch.load(folder / PYTORCH_WEIGHTS_FILE, map_location="cpu", weights_only=True)
            save_file({name: own.contiguous().clone() for name, own in tensors.items()}, weight_files(scratch)[0])
        except (pickle.UnpicklingError, AttributeError, EOFError, LookupError, OSError, RuntimeError, ValueError):
            raise StartupError(f"{folder / PYTORCH_WEIGHTS_FILE} is torn, or holds more than tensors") from None
        folder = scratch
    return {normalize_eagle_name(name): header for name, header in read_headers(folder).items()}
