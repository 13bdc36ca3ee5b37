"""What a lane's leader tells its other ranks to run, and how lanes agree to run together."""

import socket
import struct
from array import array
from dataclasses import dataclass, replace

from shoal.engine.distributed.channel import recv_exactly
from shoal.engine.step import Step
from shoal.kernels.batch import (
    Batch,
    BlendSources,
    Capacity,
    HostBatch,
    ImageBatch,
    empty_batch,
    has_lora,
    is_decode,
    pad_decode_batch,
)
from shoal.kernels.replay import StepShape

_HEAD = 8 + len(Batch.__slots__)  # numbers that an order begins with
_BID = struct.Struct("<i?i?")


@dataclass(frozen=True, slots=True)
class WorkerInput:
    batch: HostBatch
    num_commits: int = 0  # staged changes that must have been made by this step, since start-up
    shape: StepShape | None = None  # one that holds every lane's batch; None for a lone lane
    has_lora: bool = False  # some row of some lane has an adapter
    images: ImageBatch | None = None
    blend_sources: BlendSources | None = None  # for Blend's pass

    def with_step_inputs(self, step: Step) -> "WorkerInput":
        """With what that needs beside its batch."""
        if not (step.images or step.blend_probe):
            return self
        return replace(self, images=step.images, blend_sources=step.blend_probe.sources if step.blend_probe else None)

    def pack(self) -> bytes:
        places, rows, features = self.images or (array("i"), array("i"), b"")
        fields = [*self.batch.fields(), places, rows, *(self.blend_sources or [array("i")] * 2)]
        numbers = [self.num_commits, *(self.shape or (0, False)), self.has_lora]
        return b"".join([array("i", [*numbers, *map(len, fields)]), *fields, features])

    @classmethod
    def unpack(cls, message: bytes) -> "WorkerInput":
        start, fields = 4 * _HEAD, []
        commits, most_rows, decode, adapted, *lengths = array("i", message[:start])
        for length in lengths:
            fields.append(array("i", message[start : (start := start + 4 * length)]))
        *batch, places, rows, slots, positions = fields
        sights = ImageBatch(places, rows, message[start:]) if places else None
        sources = BlendSources(slots, positions) if slots else None
        shape = StepShape(most_rows, bool(decode)) if most_rows else None
        return cls(Batch(*batch), commits, shape, bool(adapted), sights, sources)

    @staticmethod
    def max_packed_bytes(capacity: Capacity, features: int) -> int:
        """With that many numbers for each row of an image."""
        return 4 * (_HEAD + sum(capacity.field_lengths().fields()) + capacity.rows * (6 + features))


class DPSync:
    """Lanes share their experts, so when one steps all must. Before each step every leader bids to every
    other, and a bid that reaches a sleeping leader is what wakes it."""

    def __init__(self, links: list[socket.socket]) -> None:
        self.sockets = links
        self.num_commits = 0  # that orders have carried

    def agree_on_step(self, batch: "HostBatch | None", commits: int) -> WorkerInput | None:
        """None if no lane has anything to run or commit. If any has rows, an idle one gets one of padding."""
        bids = [(len(batch.tokens), is_decode(batch), commits, has_lora(batch)) if batch else (0, True, commits, False)]
        for link in self.sockets:
            link.sendall(_BID.pack(*bids[0]))
        bids += [_BID.unpack(recv_exactly(link, _BID.size)) for link in self.sockets]
        rows, decoding, wanted, adapted = zip(*bids, strict=True)
        if not any(rows) and max(wanted) <= self.num_commits:
            return None
        self.num_commits = max(self.num_commits, *wanted)
        if not any(rows):
            return WorkerInput(empty_batch(), self.num_commits)
        shape = StepShape(max(rows), all(decoding)) if self.sockets else None
        return WorkerInput(batch or pad_decode_batch(empty_batch(), 1), self.num_commits, shape, any(adapted))
