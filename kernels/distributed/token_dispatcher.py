"""Expert parallelism: dispatches tokens to the ranks that hold their experts, and combines the results.

One result comes back for each *pair* of a token and an expert, and the token's rank sums them in the router's order.
So no bit depends on where an expert is. The caller computes any shared expert while the tokens are in transit.

In a graph, the all-to-all has fixed sizes. Each token goes once to every rank, and the results come back in a buffer
sized for the worst case, so with n ranks up to n times the useful bytes come back. A step with a prompt for which that
would exceed 512 MiB a layer runs outside a graph, where ranks exchange their counts first. With eight ranks, eight
experts a token and a hidden size of 7,168, that is any step above 585 tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Tensor
from torch import distributed as dist

from shoal.kernels.distributed.peers import RankPeers
from shoal.kernels.interface.moe import MoEOps
from shoal.kernels.interface.shapes import DispatchShape

# NVLink carries this in about the 1.2 ms that Python takes to launch a MoE layer. It has not been tuned.
_MAX_PADDED_BYTES = 512 << 20


@dataclass(frozen=True)
class RoutedTokens:
    """The tokens that one rank dispatches, with the router's choices for them."""

    x: Tensor  # an activation [tokens, hidden_size]
    slots: Tensor  # int32 [tokens, top_k] expert slots; a token whose slots are all -1 is left out of this dispatch
    weights: Tensor  # float32 [tokens, top_k]
    max_num_tokens: int  # an upper bound on the tokens that are not left out
    lora_slots: Tensor | None = None  # int32 [tokens] LoRA slots, if any rank has adapters in this step


class ExpertFn(Protocol):
    """The function that a dispatcher calls on the tokens that it has received."""

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None, adapters: Tensor | None = None) -> Tensor:
        """Runs `Backend.experts` for the slots that this rank holds. `adapters` gives each token's LoRA slot."""


# A generator that lets its caller overlap other work with the transfers. It yields None while the tokens are in
# transit, None again while the results are, and then the float32 sums [tokens, hidden_size] of `Backend.combine`.
DispatchPhases: TypeAlias = Iterator[Tensor | None]


class TokenDispatcher(Protocol):
    """Moves tokens to their experts and back. Only one dispatch may be in progress at a time."""

    uses_torch_ops: bool  # it makes torch calls, so only a backend that `captures_torch` can capture it

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        """Sends the tokens, runs `compute` on those that arrive here, and combines the results that come back."""


class LocalDispatcher:
    """A dispatcher that sends nothing, for a rank that holds all the experts or a slice of each."""

    uses_torch_ops = False

    def __init__(self, backend: MoEOps) -> None:
        self._backend = backend

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        yield None
        results = compute(tokens.x, tokens.slots, None, tokens.lora_slots)
        yield None
        yield self._backend.combine(results, tokens.slots, tokens.weights)


class AllToAllDispatcher:
    """A dispatcher over torch.distributed. It has no capacity factor, and never drops a token."""

    uses_torch_ops = True

    def __init__(self, backend: MoEOps, peers: RankPeers, shape: DispatchShape) -> None:
        self._backend = backend
        self._peers = peers
        self._shape = shape

    @property
    def max_graph_tokens(self) -> int:
        """Returns the token count above which sending a graph's padding takes longer than launching a layer eagerly."""
        choices = min(self._shape.top_k, self._shape.slots_per_rank)
        padded_bytes = self._peers.world_size * choices * self._shape.hidden_size * self._backend.dtype.itemsize
        return max(1, _MAX_PADDED_BYTES // padded_bytes)

    def dispatch_and_combine(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        if self._backend.in_graph:
            return self._dispatch_padded(tokens, compute)
        return self._dispatch_exact(tokens, compute)

    def _dispatch_exact(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        """Sends one row for each pair, with no padding. Ranks first exchange their counts, which the host must read."""
        pair_slots = tokens.slots.flatten()
        ranks = torch.arange(self._peers.world_size, device=pair_slots.device)
        # [ranks, pairs]; a pair with no slot goes to no rank.
        goes_to = ranks[:, None] == pair_slots // self._shape.slots_per_rank
        counts = goes_to.sum(1)
        expected = torch.empty_like(counts)
        dist.all_to_all_single(expected, counts, group=self._peers.group)
        send_sizes = counts.tolist()
        receive_sizes = expected.tolist()

        # Each pair's place in the message. Pairs with no slot share a place past its end.
        size = sum(send_sizes)
        starts = counts.cumsum(0) - counts
        places = torch.where(pair_slots < 0, size, ((starts[:, None] + goes_to.cumsum(1) - 1) * goes_to).sum(0))
        token_of_pair = torch.arange(len(pair_slots), device=pair_slots.device) // tokens.slots.shape[1]
        source = _arrange(token_of_pair, places, size, 0)
        receive_x = self._send(tokens.x[source], send_sizes, receive_sizes)
        receive_slots = self._send(_arrange(pair_slots, places, size, -1)[:, None], send_sizes, receive_sizes)
        receive_lora = (
            None if tokens.lora_slots is None else self._send(tokens.lora_slots[source], send_sizes, receive_sizes)
        )
        yield None
        results = compute(receive_x(), receive_slots(), None, receive_lora() if receive_lora else None)
        receive_results = self._send(results, receive_sizes, send_sizes)
        yield None
        yield self._combine(receive_results(), places, tokens)

    def _dispatch_padded(self, tokens: RoutedTokens, compute: ExpertFn) -> DispatchPhases:
        """Exchanges messages whose sizes follow from `tokens.max_num_tokens`, which is the same on every rank.

        Each token goes once to every rank, with those of its choices that the rank holds. The results come back in
        a buffer for the worst case, in which one rank holds as many of every token's experts as it can.
        """
        num_tokens, top_k = tokens.slots.shape
        max_tokens = tokens.max_num_tokens
        choices = min(top_k, self._shape.slots_per_rank)  # of one token, on one rank
        size = self._peers.world_size * max_tokens * choices

        # Each token's place among those that are dispatched. The other tokens share a place past the end.
        is_dispatched = tokens.slots[:, 0] >= 0
        token_places = torch.where(is_dispatched, is_dispatched.cumsum(0) - 1, max_tokens)
        source = _arrange(torch.arange(num_tokens, device=is_dispatched.device), token_places, max_tokens, 0)

        # Each pair's place in a message of [ranks, max_tokens, choices]. Pairs with no slot share a place past its end.
        target_ranks = tokens.slots.long() // self._shape.slots_per_rank
        earlier_choices = (target_ranks[:, :, None] == target_ranks[:, None, :]).tril(-1).sum(2)
        places = (target_ranks * max_tokens + token_places[:, None]) * choices + earlier_choices
        places = torch.where(tokens.slots < 0, size, places).flatten()

        split_sizes = [max_tokens] * self._peers.world_size
        receive_x = self._send_to_all(tokens.x[source])
        slot_message = _arrange(tokens.slots.flatten(), places, size, -1).view(-1, choices)
        receive_slots = self._send(slot_message, split_sizes, split_sizes)
        receive_lora = None if tokens.lora_slots is None else self._send_to_all(tokens.lora_slots[source])
        yield None
        results = compute(receive_x(), receive_slots(), None, receive_lora() if receive_lora else None)
        receive_results = self._send(results, split_sizes, split_sizes)
        yield None
        yield self._combine(receive_results().view(size, self._shape.hidden_size), places, tokens)

    def _combine(self, returned: Tensor, places: Tensor, tokens: RoutedTokens) -> Tensor:
        """Sums each token's results, given the row of `returned` that each pair has."""
        num_tokens, top_k = tokens.slots.shape
        hidden_size = self._shape.hidden_size
        if len(returned):
            results = returned[places.clamp(max=len(returned) - 1)]
        else:
            results = returned.new_empty(len(places), hidden_size)
        return self._backend.combine(results.view(num_tokens, top_k * hidden_size), tokens.slots, tokens.weights)

    def _send(self, values: Tensor, send_sizes: list[int], receive_sizes: list[int]) -> Callable[[], Tensor]:
        """Starts to send each rank its run of rows. Returns a function that waits for the rows that they send here."""
        output = values.new_empty(sum(receive_sizes), *values.shape[1:])
        work = dist.all_to_all_single(
            output, values.contiguous(), receive_sizes, send_sizes, self._peers.group, async_op=True
        )
        return _receiver(work, output)

    def _send_to_all(self, values: Tensor) -> Callable[[], Tensor]:
        """Starts to send every rank all the rows. Returns a function that waits for the rows that they send here."""
        output = values.new_empty(self._peers.world_size * len(values), *values.shape[1:])
        return _receiver(self._peers.all_gather(output, values.contiguous(), async_op=True), output)


def _arrange(values: Tensor, places: Tensor, size: int, filler: int) -> Tensor:
    """Puts each value at its place among `size`, and leaves out those whose place is `size`."""
    return values.new_full((size + 1,), filler).scatter_(0, places, values)[:size]


def _receiver(work: dist.Work, output: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for `work` to finish, and then returns its output buffer."""

    def wait() -> Tensor:
        work.wait()
        return output

    return wait
