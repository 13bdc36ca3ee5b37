"""The fleet's members of stateless groups: one for vLLM's own protocol, and one for prime-rl's."""

import itertools
from collections.abc import Iterator

import torch

from shoal.actors.weights.broadcast import BROADCAST_TIMEOUT_SECONDS
from shoal.actors.weights.errors import TrainerGroupLostError
from shoal.actors.weights.receiver import (
    BroadcastReceiver,
    IncomingBucket,
    IncomingTensor,
    check_budget,
    list_tensors,
)
from shoal.actors.weights.stateless.member import Communicator, join_by_unique_id, join_stateless_group
from shoal.actors.weights.stateless.packing import BroadcastLayout, pack_in_chunks, pack_whole_tensors
from shoal.actors.weights.stateless.pickles import read_layer_listing
from shoal.api.protocol.training import UpdateFromDistributedBody
from shoal.api.protocol.vllm_training import UNKNOWN_PACKING, StatelessGroupBody, VllmBroadcastBody, VllmGroupBody

_BUCKET_BYTES = 256 << 20  # a call brings a whole model, which is staged in buckets of about this size
_MAX_LISTING_BYTES = 16 << 20


class StatelessReceiver(BroadcastReceiver):
    """A member of a stateless group."""

    bucket_timeout_seconds = BROADCAST_TIMEOUT_SECONDS  # NCCL itself would wait for ever

    _communicator: Communicator

    def __init__(self, body: StatelessGroupBody) -> None:
        with self._joining(body):
            if body.unique_id:
                self._communicator = join_by_unique_id(body.unique_id, body.rank_offset, body.world_size)
            else:
                self._communicator = join_stateless_group(self._connect(body), body.rank_offset, body.world_size)
            self._buffer = torch.empty(0, dtype=torch.uint8, device=self._communicator.device)

    def _broadcast(self, tensor: torch.Tensor, source: int) -> None:
        self._communicator.broadcast(tensor, source)


class VllmReceiver(StatelessReceiver):
    """Receives the tensors that a call to vLLM's `/update_weights` lists, packed or one by one."""

    def __init__(self, body: VllmGroupBody) -> None:
        super().__init__(body)
        self._group_body = body
        # What each of the trainer's ranks listed last. A call that lists nothing sends the same tensors again.
        self._last_tensors: dict[int, list[IncomingTensor]] = {}

    def buckets(self, body: UpdateFromDistributedBody, budget_bytes: int) -> Iterator[IncomingBucket]:
        if not isinstance(body, VllmBroadcastBody):
            raise TrainerGroupLostError("the group takes only vLLM's /update_weights")
        if body.src >= self._group_body.rank_offset:
            raise TrainerGroupLostError(f"src is {body.src}, which is not one of the trainer's ranks")
        tensors = list_tensors(body) or self._last_tensors.get(body.src, [])
        self._last_tensors[body.src] = tensors
        sizes = [tensor.size_bytes for tensor in tensors]
        check_budget(sum(sizes), budget_bytes)
        pieces = self._receive_pieces(self._layouts(body, sizes), body.src)
        *first_groups, last_group = _group_into_buckets(tensors)
        for group in first_groups:
            yield IncomingBucket(group, _take(pieces, group), is_last=False)
        yield IncomingBucket(last_group, _take(pieces, last_group))

    def _layouts(self, body: VllmBroadcastBody, sizes: list[int]) -> list[BroadcastLayout]:
        """Returns the broadcasts that the trainer will make. It never guesses, since NCCL would not notice an error."""
        if body.packed is not None:  # only vLLM 0.27 and older say this with each call
            return list(pack_whole_tensors(sizes, body.packed_buffer_size_bytes if body.packed else 0))
        group = self._group_body
        if not group.packed:
            return list(pack_whole_tensors(sizes, 0))
        whole = list(pack_whole_tensors(sizes, group.packed_buffer_size_bytes))
        chunked = list(pack_in_chunks(sizes, group.packed_buffer_size_bytes))
        if group.packs_in_chunks is None and whole != chunked:
            raise TrainerGroupLostError(UNKNOWN_PACKING)
        return chunked if group.packs_in_chunks else whole

    def _receive_pieces(self, layouts: list[BroadcastLayout], source: int) -> Iterator[memoryview]:
        """Yields the tensors' bytes in order. No piece holds parts of two tensors."""
        for layout in layouts:
            data = self._receive_broadcast(torch.uint8, layout.size_bytes, source)
            for span in layout.spans:
                yield data[span]


class PrimeRlReceiver(StatelessReceiver):
    """Receives a model as prime-rl broadcasts it, with the list of tensors in the broadcasts and not in the call.

    First comes the number of layers. Each layer then has the length of a pickle, that pickle, which lists its tensors
    by dtype, and for each dtype one broadcast of those tensors end to end.
    """

    def buckets(self, body: UpdateFromDistributedBody, budget_bytes: int) -> Iterator[IncomingBucket]:
        num_layers = self._receive_count()
        total_bytes = 0
        for layer in range(num_layers):
            groups = read_layer_listing(bytes(self._receive_broadcast(torch.uint8, self._receive_count())))
            sizes = [sum(tensor.size_bytes for tensor in group) for group in groups]
            total_bytes += sum(sizes)
            check_budget(total_bytes, budget_bytes)
            payloads = (self._receive_broadcast(torch.uint8, size) for size in sizes)
            yield IncomingBucket(list(itertools.chain(*groups)), payloads, is_last=layer == num_layers - 1)

    def _receive_count(self) -> int:
        count = int.from_bytes(self._receive_broadcast(torch.int64, 8), "little")
        if not 0 < count <= _MAX_LISTING_BYTES:
            raise TrainerGroupLostError("the trainer did not broadcast what prime-rl does")
        return count


def _group_into_buckets(tensors: list[IncomingTensor]) -> list[list[IncomingTensor]]:
    """Splits tensors, in order, into one or more buckets."""
    groups: list[list[IncomingTensor]] = [[]]
    size_bytes = 0
    for tensor in tensors:
        if size_bytes >= _BUCKET_BYTES:
            groups.append([])
            size_bytes = 0
        groups[-1].append(tensor)
        size_bytes += tensor.size_bytes
    return groups


def _take(pieces: Iterator[memoryview], tensors: list[IncomingTensor]) -> Iterator[memoryview]:
    """Yields as many of the next pieces as these tensors consist of."""
    remaining = sum(tensor.size_bytes for tensor in tensors)
    while remaining:
        piece = next(pieces)
        remaining -= len(piece)
        yield piece
