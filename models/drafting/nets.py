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
from shoal.kernels.dispatch import LocalDispatcher
from shoal.kernels.replay import run_eagerly
from shoal.kernels.shapes import Heads, Recurrence
from shoal.models import rope
from shoal.models.adapter_bank import AdapterBank
from shoal.models.card import ModelCard
from shoal.models.checkpoint import Checkpoint
from shoal.models.decoder import Decoder
from shoal.models.drafting.card import DraftCard, from_target, own_name
from shoal.models.drafting.heads import HEADS
from shoal.models.headers import Header, read_headers
from shoal.models.hub import PICKLED, weight_files
from shoal.models.layers import Rig, Weighted, load_weights
from shoal.models.loader import load_model
from shoal.models.model import Model

# From a batch, and the slot after each of its outputs, to logits over the target's tokens.
Pass = Callable[[HostBatch, list[int]], Tensor]


class Net(ABC):
    lag: int  # its row at a position has the token this much later
    layout: Mapping[int, Heads | Recurrence]

    def __init__(self, card: DraftCard, ops: Backend, vocab_size: int) -> None:
        self.card, self.ops, self.vocab_size = card, ops, vocab_size
        bank = AdapterBank(ops, 0, len(card.spec.layers) + 1)
        self._rig = Rig(ops, card.shard, None, [LocalDispatcher(ops)], bank, card.plan, sheds=False)
        self._caches: dict[int, Tensor] = {}

    @abstractmethod
    def capture(self, capacity: Capacity, eager: bool) -> Pass: ...

    def allocate(self, pages: int) -> None:
        self._caches = {n: self.ops.new_cache(pages, own) for n, own in self.layout.items() if isinstance(own, Heads)}

    def memory(self) -> list[Tensor]:
        """All that has a row for each page."""
        return list(self._caches.values())

    def observe(self, slots: Tensor) -> None:  # noqa: B027
        """Ends each of the target's passes, as `Passenger.observe` does."""

    def wipe(self, pages: list[int]) -> None:  # noqa: B027
        """Forgets what it observed there."""

    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        """As `Model.plan_refill`, for a change to the target."""
        return lambda: None

    def _spread(self, logits: Tensor, tokens: Tensor | None = None) -> Tensor:
        if tokens is None and logits.shape[1] >= self.vocab_size:
            return logits[:, : self.vocab_size]
        whole = logits.new_full((len(logits), max(self.vocab_size, self.card.spec.vocab_size)), -torch.inf)
        whole[:, slice(logits.shape[1]) if tokens is None else tokens] = logits
        return whole[:, : self.vocab_size]


class ModelNet(Net):
    lag = 0

    def __init__(self, card: DraftCard, ops: Backend, target: ModelCard, rows: int) -> None:
        super().__init__(card, ops, target.vocab_size)
        assert card.model
        self._model = load_model(card.model, self._rig, rows, 0, lambda own: [own])[0]
        self.layout = self._model.cache_layouts[0]

    def capture(self, capacity: Capacity, eager: bool) -> Pass:
        def forward(batch: Batch[Tensor], caches: Mapping[int, Tensor] = self._caches) -> Tensor:
            return self._model(batch.tokens, batch, [caches, {}])

        run = functools.partial(run_eagerly, self.ops, forward) if eager else self.ops.capture(forward, capacity)
        return lambda host, _: self._spread(run(host))


class HeadNet(Net):
    """It keeps a feature for each of the target's tokens, so it can begin to draft at any time. Where the target has
    not been yet, that is its own guess."""

    lag = 1

    def __init__(self, card: DraftCard, target: ModelCard, model: Decoder) -> None:
        super().__init__(card, model.ops, target.vocab_size)
        self._model, self._rotations = model, rope.rotations(card.spec, target.context).to(self.ops.device)
        self._from_target = functools.partial(from_target, target.spec, card.kind == "mtp")
        with tempfile.TemporaryDirectory() as scratch:
            own = {} if card.kind == "mtp" else _published(card.folder, Path(scratch))
            checkpoint = Checkpoint(own | self._from_target(target.headers), hashing=True)
            ends = model.ends if model.shard.layout.size == 1 else None
            self._head = HEADS[card.kind](self._rig, card, target.spec, ends, checkpoint.headers)
            load_weights(self._head, checkpoint)
            checkpoint.content_hash(lambda digests: [digests], ("target.", "embed_tokens.", "d2t", "t2d"))
        kept = (block.list_kept(mixer) for block in self._head.layers for _, mixer in block.mixers)
        self.layout = dict(pair for pairs in kept for pair in pairs)

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        # The last row is where slot -1 leads, so rows that store nothing need no branch.
        self._by_slot = self.ops.new_zeros(pages * self.ops.page_size + 1, self.card.spec.width)
        self._features = self._by_slot[:-1].unflatten(0, (pages, self.ops.page_size))

    def memory(self) -> list[Tensor]:
        return [*super().memory(), self._features]

    def observe(self, slots: Tensor) -> None:
        tapped = self._model.tapped[: len(slots)] * self._model.shard.spec.scales.residual
        self._keep(slots, self._head.features(tapped))

    def wipe(self, pages: list[int]) -> None:
        self._features.index_fill_(0, self.ops.upload(np.array(pages, np.int64)), 0)

    def capture(self, capacity: Capacity, eager: bool) -> Pass:
        next_slots = torch.full((capacity.sequences,), -1, dtype=torch.int32, device=self.ops.device)

        def forward(batch: Batch[Tensor]) -> Tensor:
            turning = rope.Turning(self._rotations, batch.positions)
            features, logits = self._head(self._by_slot[batch.slots].float(), turning, [self._caches, {}], batch)
            self._keep(next_slots[: len(features)], features)
            return self._spread(logits, self._head.tokens)

        captured = self.ops.captures_torch and not eager
        replay = self.ops.capture(forward, capacity) if captured else functools.partial(run_eagerly, self.ops, forward)

        def run(host: HostBatch, following: list[int]) -> Tensor:
            padding = [-1] * (capacity.sequences - len(following))
            self.ops.upload_into(next_slots, np.array(following + padding, np.int32))
            return replay(host)

        return run

    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], None]:
        own = Checkpoint(self._from_target(checkpoint.headers), files=checkpoint.files)
        names = self._from_target(dict.fromkeys(changed)).keys()
        weighted = (module for module in self._head.modules() if isinstance(module, Weighted))
        stale = [module for module in weighted if not names.isdisjoint(module.sources())]

        def refill() -> None:
            for module in stale:
                module.load(own)

        return refill

    def _keep(self, slots: Tensor, features: Tensor) -> None:
        self._by_slot[slots] = features.to(self._by_slot.dtype)


def load_net(card: DraftCard, target: ModelCard, model: Model, rows: int) -> Net:
    try:
        if card.model:
            return ModelNet(card, model.ops, target, rows)
        assert isinstance(model, Decoder)
        return HeadNet(card, target, model)
    except StartupError as error:
        raise StartupError(f"--speculative: {error}") from None


def _published(folder: Path, scratch: Path) -> dict[str, Header]:
    """Most heads are published only as torch's own files. Its restricted reader takes tensors, and runs no code."""
    if not weight_files(folder)[0].exists():
        try:
            tensors = torch.load(folder / PICKLED, map_location="cpu", weights_only=True)
            save_file({name: own.contiguous().clone() for name, own in tensors.items()}, weight_files(scratch)[0])
        except (pickle.UnpicklingError, AttributeError, EOFError, LookupError, OSError, RuntimeError, ValueError):
            raise StartupError(f"{folder / PICKLED} is torn, or holds more than tensors") from None
        folder = scratch
    return {own_name(name): header for name, header in read_headers(folder).items()}
