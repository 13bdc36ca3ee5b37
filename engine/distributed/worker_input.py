"""The message in which an engine's leader sends each step to its other ranks, and how engines agree to step
together.
"""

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

# The number of int32 values in a packed input's header: 4 scalars, and then the lengths of the batch's fields, of 3
# image arrays and of 2 Blend arrays.
_HEADER_LENGTH = 9 + len(Batch.__slots__)
# What a leader tells the other leaders before a step: its number of tokens, whether every sequence has only one, its
# running total of staged changes that are due, and whether it uses LoRA.
_PROPOSAL = struct.Struct("<i?i?")


@dataclass(frozen=True, slots=True)
class WorkerInput:
    """All that a rank needs to run one step."""

    batch: HostBatch
    num_changes_due: int = 0  # how many staged changes, counted since start-up, must be applied before this step
    shape: StepShape | None = None  # a shape that holds every data-parallel engine's batch; None with one engine
    has_lora: bool = False  # some token of some data-parallel engine uses an adapter
    images: ImageBatch | None = None
    blend_sources: BlendSources | None = None  # set if the step is a Blend probe

    def with_step_inputs(self, step: Step) -> "WorkerInput":
        """Returns this input with the step's images and Blend sources, if it has any."""
        if not (step.images or step.blend_probe):
            return self
        return replace(self, images=step.images, blend_sources=step.blend_probe.sources if step.blend_probe else None)

    def pack(self) -> bytes:
        """Returns the input as bytes: an int32 header, the int32 arrays, and then the image features."""
        empty = array("i")
        images = self.images or ImageBatch(empty, empty, empty, b"")
        image_arrays = (images.rope_positions, images.token_indices, images.num_later_tokens)
        arrays = [*self.batch.fields(), *image_arrays, *(self.blend_sources or (empty, empty))]
        scalars = [self.num_changes_due, *(self.shape or (0, False)), self.has_lora]
        return b"".join([array("i", [*scalars, *map(len, arrays)]), *arrays, images.features])

    @classmethod
    def unpack(cls, message: bytes) -> "WorkerInput":
        """Reverses `pack`."""
        offset = 4 * _HEADER_LENGTH
        num_changes_due, max_num_tokens, all_decode, uses_lora, *lengths = array("i", message[:offset])
        arrays = []
        for length in lengths:
            end = offset + 4 * length
            arrays.append(array("i", message[offset:end]))
            offset = end
        *batch_fields, mrope_positions, image_rows, num_later_tokens, source_slots, source_positions = arrays
        images = (
            ImageBatch(mrope_positions, image_rows, num_later_tokens, message[offset:]) if mrope_positions else None
        )
        sources = BlendSources(source_slots, source_positions) if source_slots else None
        shape = StepShape(max_num_tokens, bool(all_decode)) if max_num_tokens else None
        return cls(Batch(*batch_fields), num_changes_due, shape, bool(uses_lora), images, sources)

    @staticmethod
    def max_packed_bytes(capacity: Capacity, image_feature_size: int) -> int:
        """Returns the size of the largest packed input, with that many float32 features for each image token."""
        # `capacity.rows` is the most tokens. Each may have 3 M-RoPE positions, 2 image values and 2 Blend values.
        return 4 * (_HEADER_LENGTH + sum(capacity.field_lengths().fields()) + capacity.rows * (7 + image_feature_size))


class DPSync:
    """Keeps data-parallel engines in step. They share their experts, so when one steps, all must.

    Before each step, every leader sends every other leader a *proposal*, which describes the step that it would run. A
    proposal also wakes a leader that is asleep.
    """

    def __init__(self, sockets: list[socket.socket]) -> None:
        self.sockets = sockets
        self.num_changes_due = 0  # the running total of staged changes that the agreed steps have applied

    def agree_on_step(self, batch: "HostBatch | None", num_changes_due: int) -> WorkerInput | None:
        """Returns what this engine must run, or None if no engine has tokens to run or staged changes to apply.

        If any engine has tokens, an idle one gets one token of padding.
        """
        if batch:
            proposals = [(len(batch.tokens), is_decode(batch), num_changes_due, has_lora(batch))]
        else:
            proposals = [(0, True, num_changes_due, False)]
        for connection in self.sockets:
            connection.sendall(_PROPOSAL.pack(*proposals[0]))
        proposals += [_PROPOSAL.unpack(recv_exactly(connection, _PROPOSAL.size)) for connection in self.sockets]
        token_counts, decode_flags, commit_counts, lora_flags = zip(*proposals, strict=True)
        if not any(token_counts) and max(commit_counts) <= self.num_changes_due:
            return None
        self.num_changes_due = max(self.num_changes_due, *commit_counts)
        if not any(token_counts):
            return WorkerInput(empty_batch(), self.num_changes_due)
        shape = StepShape(max(token_counts), all(decode_flags)) if self.sockets else None
        return WorkerInput(batch or pad_decode_batch(empty_batch(), 1), self.num_changes_due, shape, any(lora_flags))
