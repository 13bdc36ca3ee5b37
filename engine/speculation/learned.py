"""Guesses by a draft model or a head, which samples as the target will: with the request's settings and its noise.

It runs only when it is asked to guess, and then catches up. Its KV lies at the target's page numbers, so it takes no
part in scheduling, and a prefix that it has seen is shared as the target's is.
"""

import bisect
import math
from array import array
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shoal.engine.sampling import sampler
from shoal.engine.sampling.processors import SamplingBatch
from shoal.engine.sequence import Sequence
from shoal.engine.speculation.draft_runner import DraftRunner
from shoal.engine.speculation.drafter import DraftToken
from shoal.engine.worker.warmup import Warmup
from shoal.kernels.batch import Capacity, empty_batch
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.speculation.networks import DraftForward, DraftNetwork

_OVERHEAD = 0.05  # of a call, beside its weights
_BORDERS = [math.log(chance) for chance in (0.3, 0.6, 0.9)]  # its own, between the levels of confidence


@dataclass(eq=False)
class _DraftProgress:
    pages: "array[int]"  # the very array, which a sequence loses when it is preempted
    shared: int = 0  # of those, as when it last looked
    rows: int = 0  # that are right
    guessed: list[int] = field(default_factory=list)  # the tokens of the rows after them


class LearnedDrafter(DraftRunner):
    def __init__(self, net: DraftNetwork, capacity: Capacity, eager: bool, target_weights: int) -> None:
        """`target_weights` are those that one token meets on a rank."""
        self.draft_model, self._capacity, self._eager = net, capacity, eager
        self.relative_cost = net.draft_config.shard.num_active_params / target_weights + _OVERHEAD
        self._nothing_in_flight = torch.zeros(1, dtype=torch.int32, device=net.backend.device)
        self._forward: DraftForward | None = None
        self.reset()

    def allocate(self, pages: int) -> None:
        self.draft_model.allocate(pages)

    def kv_tensors(self) -> list[Tensor]:
        return self.draft_model.paged_tensors()

    def after_target_forward(self, slots: Tensor) -> None:
        self.draft_model.record_hidden_states(slots)

    def prepare_reload(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        return self.draft_model.prepare_reload(checkpoint, changed)

    def warm_up(self, rehearsal: Warmup) -> None:
        for seqs in rehearsal.draft_batches():
            self.propose(seqs)
            self.reset()

    def capture_graphs(self) -> None:
        self._forward = self.draft_model.capture(self._capacity, self._eager)

    def release_graphs(self) -> None:
        self._forward = None
        self.reset()

    def reset(self) -> None:
        self._progress: WeakKeyDictionary[Sequence, _DraftProgress] = WeakKeyDictionary()
        self._holds: dict[
            int, bytes | _DraftProgress
        ] = {}  # what it wrote to each page: all that a key says, or that one's

    def propose(self, tips: list[Sequence]) -> list[DraftToken | None]:
        """A call runs at most a step's rows, so a long prompt gets its first guess after several."""
        spans, room = {}, self._capacity.rows
        for tip, behind in sorted(((tip, self._behind(tip)) for tip in tips), key=lambda pair: len(pair[1])):
            if own := behind[:room]:
                spans[tip], room = own, room - len(own)
        ready, logits = self._run(spans)
        guesses = self._sample(ready, logits) if ready else {}
        return [guesses.get(tip) for tip in tips]

    def invalidate_pages(self, pages: set[int]) -> None:
        self.draft_model.clear_pages(sorted(pages))

    def _behind(self, tip: Sequence) -> range:
        """The rows that it lacks. The last is run in any case, for its logits."""
        last, size = tip.num_tokens - 1 - self.draft_model.token_shift, self.draft_model.backend.page_size
        if tip.draft_parent:
            return range(last, last + 1)
        own = self._progress.get(tip)
        if not own or own.pages is not tip.pages:
            own = self._progress[tip] = _DraftProgress(tip.pages)
        # A head's rows after a guess had only its own features.
        while (
            own.guessed
            and not self.draft_model.token_shift
            and own.rows < last
            and own.guessed.pop(0) == tip.tokens[own.rows]
        ):
            own.rows += 1
        own.guessed.clear()
        while own.shared < min(tip.num_shared_pages, len(tip.page_keys)):
            page, key, start = tip.pages[own.shared], tip.page_keys[own.shared], own.shared * size
            if self._holds.get(page) is own and own.rows >= start + size:
                self._holds[page] = key
            if self._holds.get(page) != key:
                if self._holds.get(page) is not own:  # the cache has put another page in the place of its own
                    own.rows = min(own.rows, start)
                break
            own.shared, own.rows = own.shared + 1, max(own.rows, start + size)
        return range(min(own.rows, last), last + 1)

    def _run(self, spans: dict[Sequence, range]) -> tuple[list[Sequence], Tensor]:
        """Gives those that have caught up, and their logits."""
        batch, lag, size, ready, following = (
            empty_batch(),
            self.draft_model.token_shift,
            self.draft_model.backend.page_size,
            [],
            [],
        )
        most = self.draft_model.draft_config.spec.vocab_size - 1
        for tip, rows in spans.items():
            slots = [tip.pages[p // size] * size + p % size for p in range(rows.start, rows.stop + lag)]
            batch.tokens.extend(min(token, most) for token in tip.tokens[rows.start + lag : rows.stop + lag])
            batch.positions.extend(rows)
            batch.slots.extend(slots[: len(rows)])
            batch.pages.extend(tip.pages[: rows[-1] // size + 1])
            batch.query_starts.append(len(batch.tokens))
            batch.page_starts.append(len(batch.pages))
            if rows.stop + lag == tip.num_tokens:
                batch.outputs.append(len(batch.tokens) - 1)
                ready.append(tip)
                following.append(slots[-1])
            self._note(tip, rows)
        usual = (array("i", [number]) * len(batch.tokens) for number in (-1, 0, -1))
        batch.adapters, batch.segments, batch.annex_slots = usual
        batch.output_adapters = batch.adapters[: len(batch.outputs)]
        batch.real = array("i", [len(batch.tokens), len(batch.outputs)])
        # A device plans for both models' layers, and some of the target's may have their tables in the annex.
        batch.annex_starts = array("i", (len(batch.pages) + start for start in batch.page_starts))
        batch.pages += batch.pages
        assert self._forward
        return ready, self._forward(batch, following)

    def _note(self, tip: Sequence, rows: range) -> None:
        own, size = self._progress[tip.draft_parent or tip], self.draft_model.backend.page_size
        if tip.draft_parent:
            own.guessed.append(tip.tokens[-1])
        else:
            own.rows = rows.stop
        for index in range(max(own.shared, rows.start // size), rows[-1] // size + 1):
            whole = index < min(tip.num_shared_pages, len(tip.page_keys), own.rows // size)
            self._holds[tip.pages[index]] = tip.page_keys[index] if whole else own

    def _sample(self, tips: list[Sequence], logits: Tensor) -> dict[Sequence, DraftToken]:
        ops = self.draft_model.backend
        tokens = sampler.sample_tokens(logits, SamplingBatch(tips, ops, self._nothing_in_flight))[0]
        fetch_tokens, fetch_logprobs = map(
            ops.download, (tokens, ops.compute_logprobs(logits, tokens.clamp(min=0), 0)[0])
        )
        each = zip(tips, fetch_tokens(), fetch_logprobs(), strict=True)
        return {tip: DraftToken(token, bisect.bisect(_BORDERS, own)) for tip, token, (own,) in each if token >= 0}
