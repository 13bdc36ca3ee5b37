"""The parts of the fleet's end of vLLM's stateless group that need no server."""

import os
import pickle
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from shoal.actors.weights.errors import TrainerGroupLostError
from shoal.actors.weights.stateless import nccl, receivers
from shoal.actors.weights.stateless.packing import pack_in_chunks, pack_whole_tensors
from shoal.actors.weights.stateless.pickles import read_layer_listing, read_unique_id
from shoal.api.protocol.vllm_training import VllmBroadcastBody, VllmGroupBody
from tests.support.training import vllm_trainer as wire

UNIQUE_ID = bytes(range(128))


def spans(layouts):
    return [[(span.start, span.stop) for span in layout.spans] for layout in layouts]


def test_whole_tensors_end_a_broadcast_only_once_they_overflow_the_buffer():
    assert spans(pack_whole_tensors([30, 34, 2, 100, 0, 6], 64)) == [
        [(0, 30), (30, 64), (64, 66)],
        [(0, 100)],
        [(0, 6)],
    ]


def test_chunks_align_each_tensor_and_split_one_that_does_not_fit():
    expected = [[(0, 30), (32, 64)], [(0, 2), (16, 18), (32, 50)], [(0, 64)], [(0, 36)]]
    assert spans(pack_in_chunks([30, 34, 2, 0, 18, 100], 70)) == expected


@pytest.mark.parametrize("protocol", [4, 5])
def test_the_unique_id_is_read_from_its_pickle(protocol):
    assert read_unique_id(pickle.dumps(nccl._NcclUniqueId.from_buffer_copy(UNIQUE_ID), protocol)) == UNIQUE_ID
    with pytest.raises(TrainerGroupLostError, match="no NCCL unique id"):
        read_unique_id(pickle.dumps(UNIQUE_ID, protocol))


def test_a_call_in_a_pickle_is_not_made(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    listing = pickle.dumps({torch.float32: [("a", MakesFolder(), 1)]})
    for read in (read_unique_id, read_layer_listing):
        for pickled in (pickle.dumps(MakesFolder()), listing, listing[:-5]):
            with pytest.raises(TrainerGroupLostError):
                read(pickled)
    assert not (tmp_path / "made").exists()


def receiver_of(monkeypatch, broadcasts, **fields):
    """Returns a receiver whose communicator gives these broadcasts, and checks the size of each."""
    remaining = iter(broadcasts)
    communicator = SimpleNamespace(device="cpu", broadcast=lambda tensor, _: tensor.copy_(next(remaining)))
    monkeypatch.setattr(receivers, "join_by_unique_id", lambda *_: communicator)
    body = VllmGroupBody(
        nccl_unique_id_b64="A" * 171 + "=", rank_offset=1, world_size=2, packed_buffer_size_bytes=1024, **fields
    )
    return receivers.VllmReceiver(body)


TENSORS = {f"t{rows}": torch.randn(rows, 8).to(torch.bfloat16) for rows in (70, 3, 200, 0, 41, 64)}
CALL = VllmBroadcastBody.model_validate(wire.listing(TENSORS))


@pytest.mark.parametrize(
    ("fields", "pack"),
    [
        ({"vllm_version": "0.35.0"}, wire.chunks),
        ({"vllm_version": "0.34", "packed_num_buffers": 2, "use_load_plan": False}, wire.whole_tensors),
        ({"packed_num_buffers": 2}, wire.whole_tensors),
    ],
)
def test_a_call_is_split_into_buckets_wherever_its_broadcasts_end(monkeypatch, tmp_path, fields, pack):
    monkeypatch.setattr(receivers, "_BUCKET_BYTES", 1100)
    receiver = receiver_of(monkeypatch, pack(TENSORS, 1024), packed=True, **fields)
    received = {}
    endings = []
    for number, bucket in enumerate(receiver.buckets(CALL, 1 << 20)):
        bucket.write(tmp_path / str(number))
        received |= safetensors.torch.load_file(tmp_path / str(number))
        endings.append(bucket.is_last)
    assert endings == [False, False, True]
    torch.testing.assert_close(received, TENSORS, rtol=0, atol=0)


def test_a_call_whose_packing_is_in_doubt_ends_the_group(monkeypatch):
    with pytest.raises(TrainerGroupLostError, match="--trainer-vllm-version"):
        next(receiver_of(monkeypatch, [], packed=True).buckets(CALL, 1 << 20))
