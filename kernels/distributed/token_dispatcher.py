"""The dispatcher seam: takes tokens to the ranks that hold their experts, and brings the results back.

A result comes back for each pair of a token and an expert, and the token's own rank sums them in the
router's order. So no bit depends on where an expert is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch
from torch import Tensor
from torch import distributed as dist

from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.interface.shapes import DispatchShape

if TYPE_CHECKING:
    from shoal.kernels.backend import Backend

# NVLink carries this in about the 1.2 ms that Python takes to launch a layer of a mixture. It has not been tuned.
_MOST_PADDED_BYTES = 512 << 20


@dataclass(frozen=True)
class RoutedTokens:
    x: Tensor  # an activation
    slots: Tensor  # int32 [rows, top_k]; a row of -1 is not this dispatch's
    weights: Tensor  # float32 [rows, top_k]
    max_num_tokens: int  # rows that can be this dispatch's
    lora_slots: Tensor | None = None  # each row's slot, in a step that has adapters on any rank


class ExpertFn(Protocol):
    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None, adapters: Tensor | None = None) -> Tensor:
        """`Backend.experts`, for the slots that this rank holds."""


# It yields None while the tokens travel, None while the results do, and then `Backend.combine`'s sums.
DispatchPhases: TypeAlias = Iterator[Tensor | None]


class TokenDispatcher(Protocol):
    """Carries one trip at a time."""

    uses_torch_ops: bool  # as for a `Collective`

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases: ...


class LocalDispatcher:
    """For a rank that holds all the experts, or a slice of each."""

    uses_torch_ops = False

    def __init__(self, ops: "Backend") -> None:
        self._ops = ops

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        yield None
        results = compute(tokens.x, tokens.slots, None, tokens.lora_slots)
        yield None
        yield self._ops.combine(results, tokens.slots, tokens.weights)


class AllToAllDispatcher:
    """Carries tokens and results over torch.distributed, and never drops one."""

    uses_torch_ops = True

    def __init__(self, ops: "Backend", peers: RankPeers, traffic: DispatchShape) -> None:
        self._ops = ops
        self._peers = peers
        self._traffic = traffic

    @property
    def max_graph_tokens(self) -> int:
        """The `Tokens.most` beyond which a graph's padding takes longer to carry than a layer takes to launch."""
        choices = min(self._traffic.top_k, self._traffic.slots_per_rank)
        padded_bytes = self._peers.world_size * choices * self._traffic.hidden_size * self._ops.dtype.itemsize
        return max(1, _MOST_PADDED_BYTES // padded_bytes)

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        return self._fixed_trip(tokens, compute) if self._ops.in_graph else self._counted_trip(tokens, compute)

    def _counted_trip(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        """Sends only the pairs that there are. Ranks first exchange their counts, which the host must read."""
        wanted = tokens.slots.flatten()
        # [ranks, pairs]; a pair with no slot goes to none.
        goes_to = (
            torch.arange(self._peers.world_size, device=wanted.device)[:, None]
            == wanted // self._traffic.slots_per_rank
        )
        counts = goes_to.sum(1)
        expected = torch.empty_like(counts)
        dist.all_to_all_single(expected, counts, group=self._peers.group)
        sent = counts.tolist()
        taken = expected.tolist()

        # Each pair's place in the message. Those with no slot share a place past its end.
        size = sum(sent)
        starts = counts.cumsum(0) - counts
        places = torch.where(wanted < 0, size, ((starts[:, None] + goes_to.cumsum(1) - 1) * goes_to).sum(0))
        row_of_pair = torch.arange(len(wanted), device=wanted.device) // tokens.slots.shape[1]
        source = _arrange(row_of_pair, places, size, 0)
        their_x = self._send(tokens.x[source], sent, taken)
        their_slots = self._send(_arrange(wanted, places, size, -1)[:, None], sent, taken)
        adapters = None if tokens.lora_slots is None else self._send(tokens.lora_slots[source], sent, taken)
        yield None
        back = self._send(compute(their_x(), their_slots(), None, adapters() if adapters else None), taken, sent)
        yield None
        yield self._combine(back(), places, tokens)

    def _fixed_trip(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        """Exchanges messages whose sizes follow from `tokens.most`, which is the same on every rank.

        Each token goes once to every rank, with those of its choices that the rank holds. The results come back in
        room for the worst case, in which one rank holds as many of every token's experts as it can.
        """
        rows, top_k = tokens.slots.shape
        most = tokens.max_num_tokens
        choices = min(top_k, self._traffic.slots_per_rank)  # of one token, on one rank
        size = self._peers.world_size * most * choices

        # Each row's place among this dispatch's. The other rows share a place past the end.
        ours = tokens.slots[:, 0] >= 0
        row_places = torch.where(ours, ours.cumsum(0) - 1, most)
        source = _arrange(torch.arange(rows, device=ours.device), row_places, most, 0)

        # Each pair's place in a message of [ranks, most, choices], likewise.
        holders = tokens.slots.long() // self._traffic.slots_per_rank
        earlier_choices = (holders[:, :, None] == holders[:, None, :]).tril(-1).sum(2)
        places = (holders * most + row_places[:, None]) * choices + earlier_choices
        places = torch.where(tokens.slots < 0, size, places).flatten()

        each = [most] * self._peers.world_size
        their_x = self._send_to_all(tokens.x[source])
        their_slots = self._send(_arrange(tokens.slots.flatten(), places, size, -1).view(-1, choices), each, each)
        adapters = None if tokens.lora_slots is None else self._send_to_all(tokens.lora_slots[source])
        yield None
        back = self._send(compute(their_x(), their_slots(), None, adapters() if adapters else None), each, each)
        yield None
        yield self._combine(back().view(size, self._traffic.hidden_size), places, tokens)

    def _combine(self, returned: Tensor, places: Tensor, tokens: RoutedTokens) -> Tensor:
        """Sums each token's results, given the row of `returned` that each pair has."""
        rows, top_k = tokens.slots.shape
        width = self._traffic.hidden_size
        if len(returned):
            results = returned[places.clamp(max=len(returned) - 1)]
        else:
            results = returned.new_empty(len(places), width)
        return self._ops.combine(results.view(rows, top_k * width), tokens.slots, tokens.weights)

    def _send(self, values: Tensor, sent: list[int], taken: list[int]) -> Callable[[], Tensor]:
        """Starts to send each rank its run of rows. The result waits for what the others sent."""
        landing = values.new_empty(sum(taken), *values.shape[1:])
        work = dist.all_to_all_single(landing, values.contiguous(), taken, sent, self._peers.group, async_op=True)
        return _when_landed(work, landing)

    def _send_to_all(self, values: Tensor) -> Callable[[], Tensor]:
        """Starts to send every rank all the rows. The result waits for what the others sent."""
        landing = values.new_empty(self._peers.world_size * len(values), *values.shape[1:])
        return _when_landed(self._peers.all_gather(landing, values.contiguous(), async_op=True), landing)


def _arrange(values: Tensor, places: Tensor, size: int, filler: int) -> Tensor:
    """Puts each value at its place among `size`, and leaves out those whose place is `size`."""
    return values.new_full((size + 1,), filler).scatter_(0, places, values)[:size]


def _when_landed(work: dist.Work, landing: Tensor) -> Callable[[], Tensor]:
    def landed() -> Tensor:
        work.wait()
        return landing

    return landed
