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

from shoal.engine import sampler
from shoal.engine.passenger import Passenger
from shoal.engine.processors import Rows
from shoal.engine.rehearsal import Rehearsal
from shoal.engine.sequence import Sequence
from shoal.engine.speculation.drafter import Guess
from shoal.kernels.batch import Capacity, empty_batch
from shoal.models.checkpoint import Checkpoint
from shoal.models.drafting.nets import Net, Pass

_OVERHEAD = 0.05  # of a call, beside its weights
_BORDERS = [math.log(chance) for chance in (0.3, 0.6, 0.9)]  # its own, between the levels of confidence


@dataclass(eq=False)
class _Progress:
    pages: "array[int]"  # the very array, which a sequence loses when it is preempted
    shared: int = 0  # of those, as when it last looked
    rows: int = 0  # that are right
    guessed: list[int] = field(default_factory=list)  # the tokens of the rows after them


class LearnedDrafter(Passenger):
    def __init__(self, net: Net, capacity: Capacity, eager: bool, target_weights: int) -> None:
        """`target_weights` are those that one token meets on a rank."""
        self.net, self._capacity, self._eager = net, capacity, eager
        self.share = net.card.shard.active_weights / target_weights + _OVERHEAD
        self._nothing_in_flight = torch.zeros(1, dtype=torch.int32, device=net.ops.device)
        self._forward: Pass | None = None
        self.forget()

    def allocate(self, pages: int) -> None:
        self.net.allocate(pages)

    def memory(self) -> list[Tensor]:
        return self.net.memory()

    def observe(self, slots: Tensor) -> None:
        self.net.observe(slots)

    def plan_refill(self, checkpoint: Checkpoint, changed: Set[str]) -> Callable[[], object]:
        return self.net.plan_refill(checkpoint, changed)

    def rehearse(self, rehearsal: Rehearsal) -> None:
        for seqs in rehearsal.crowds():
            self.guess(seqs)
            self.forget()

    def wake(self) -> None:
        self._forward = self.net.capture(self._capacity, self._eager)

    def rest(self) -> None:
        self._forward = None
        self.forget()

    def forget(self) -> None:
        self._progress: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        self._holds: dict[int, bytes | _Progress] = {}  # what it wrote to each page: all that a key says, or that one's

    def guess(self, tips: list[Sequence]) -> list[Guess | None]:
        """A call runs at most a step's rows, so a long prompt gets its first guess after several."""
        spans, room = {}, self._capacity.rows
        for tip, behind in sorted(((tip, self._behind(tip)) for tip in tips), key=lambda pair: len(pair[1])):
            if own := behind[:room]:
                spans[tip], room = own, room - len(own)
        ready, logits = self._run(spans)
        guesses = self._sample(ready, logits) if ready else {}
        return [guesses.get(tip) for tip in tips]

    def wipe(self, pages: set[int]) -> None:
        self.net.wipe(sorted(pages))

    def _behind(self, tip: Sequence) -> range:
        """The rows that it lacks. The last is run in any case, for its logits."""
        last, size = tip.length - 1 - self.net.lag, self.net.ops.page_size
        if tip.origin:
            return range(last, last + 1)
        own = self._progress.get(tip)
        if not own or own.pages is not tip.pages:
            own = self._progress[tip] = _Progress(tip.pages)
        # A head's rows after a guess had only its own features.
        while own.guessed and not self.net.lag and own.rows < last and own.guessed.pop(0) == tip.tokens[own.rows]:
            own.rows += 1
        own.guessed.clear()
        while own.shared < min(tip.shared, len(tip.keys)):
            page, key, start = tip.pages[own.shared], tip.keys[own.shared], own.shared * size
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
        batch, lag, size, ready, following = empty_batch(), self.net.lag, self.net.ops.page_size, [], []
        most = self.net.card.spec.vocab_size - 1
        for tip, rows in spans.items():
            slots = [tip.pages[p // size] * size + p % size for p in range(rows.start, rows.stop + lag)]
            batch.tokens.extend(min(token, most) for token in tip.tokens[rows.start + lag : rows.stop + lag])
            batch.positions.extend(rows)
            batch.slots.extend(slots[: len(rows)])
            batch.pages.extend(tip.pages[: rows[-1] // size + 1])
            batch.query_starts.append(len(batch.tokens))
            batch.page_starts.append(len(batch.pages))
            if rows.stop + lag == tip.length:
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
        own, size = self._progress[tip.origin or tip], self.net.ops.page_size
        if tip.origin:
            own.guessed.append(tip.tokens[-1])
        else:
            own.rows = rows.stop
        for index in range(max(own.shared, rows.start // size), rows[-1] // size + 1):
            whole = index < min(tip.shared, len(tip.keys), own.rows // size)
            self._holds[tip.pages[index]] = tip.keys[index] if whole else own

    def _sample(self, tips: list[Sequence], logits: Tensor) -> dict[Sequence, Guess]:
        ops = self.net.ops
        tokens = sampler.choose(logits, Rows(tips, ops, self._nothing_in_flight))[0]
        fetch_tokens, fetch_logprobs = map(ops.download, (tokens, ops.score(logits, tokens.clamp(min=0), 0)[0]))
        each = zip(tips, fetch_tokens(), fetch_logprobs(), strict=True)
        return {tip: Guess(token, bisect.bisect(_BORDERS, own)) for tip, token, (own,) in each if token >= 0}
