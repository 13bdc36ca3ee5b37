"""What a lane's leader tells its other ranks to run, and how lanes agree to run together."""

import socket
import struct
from array import array
from dataclasses import dataclass, replace

from shoal.engine.channel import read
from shoal.engine.step import Step
from shoal.kernels.batch import Batch, Capacity, HostBatch, Sights, Sources, empty_batch, is_adapted, is_decode, padded
from shoal.kernels.replay import StepShape

_HEAD = 8 + len(Batch.__slots__)  # numbers that an order begins with
_BID = struct.Struct("<i?i?")


@dataclass(frozen=True, slots=True)
class Order:
    batch: HostBatch
    commits: int = 0  # staged changes that must have been made by this step, since start-up
    shape: StepShape | None = None  # one that holds every lane's batch; None for a lone lane
    adapted: bool = False  # some row of some lane has an adapter
    sights: Sights | None = None
    sources: Sources | None = None  # for Blend's pass

    def carrying(self, step: Step) -> "Order":
        """With what that needs beside its batch."""
        if not (step.sights or step.probe):
            return self
        return replace(self, sights=step.sights, sources=step.probe.sources if step.probe else None)

    def pack(self) -> bytes:
        places, rows, features = self.sights or (array("i"), array("i"), b"")
        fields = [*self.batch.fields(), places, rows, *(self.sources or [array("i")] * 2)]
        numbers = [self.commits, *(self.shape or (0, False)), self.adapted]
        return b"".join([array("i", [*numbers, *map(len, fields)]), *fields, features])

    @classmethod
    def unpack(cls, message: bytes) -> "Order":
        start, fields = 4 * _HEAD, []
        commits, most_rows, decode, adapted, *lengths = array("i", message[:start])
        for length in lengths:
            fields.append(array("i", message[start : (start := start + 4 * length)]))
        *batch, places, rows, slots, positions = fields
        sights = Sights(places, rows, message[start:]) if places else None
        sources = Sources(slots, positions) if slots else None
        shape = StepShape(most_rows, bool(decode)) if most_rows else None
        return cls(Batch(*batch), commits, shape, bool(adapted), sights, sources)

    @staticmethod
    def longest(capacity: Capacity, features: int) -> int:
        """With that many numbers for each row of an image."""
        return 4 * (_HEAD + sum(capacity.lengths().fields()) + capacity.rows * (6 + features))


class Lockstep:
    """Lanes share their experts, so when one steps all must. Before each step every leader bids to every
    other, and a bid that reaches a sleeping leader is what wakes it."""

    def __init__(self, links: list[socket.socket]) -> None:
        self.links = links
        self.commits = 0  # that orders have carried

    def agree(self, batch: "HostBatch | None", commits: int) -> Order | None:
        """None if no lane has anything to run or commit. If any has rows, an idle one gets one of padding."""
        bids = [
            (len(batch.tokens), is_decode(batch), commits, is_adapted(batch)) if batch else (0, True, commits, False)
        ]
        for link in self.links:
            link.sendall(_BID.pack(*bids[0]))
        bids += [_BID.unpack(read(link, _BID.size)) for link in self.links]
        rows, decoding, wanted, adapted = zip(*bids, strict=True)
        if not any(rows) and max(wanted) <= self.commits:
            return None
        self.commits = max(self.commits, *wanted)
        if not any(rows):
            return Order(empty_batch(), self.commits)
        shape = StepShape(max(rows), all(decoding)) if self.links else None
        return Order(batch or padded(empty_batch(), 1), self.commits, shape, any(adapted))
