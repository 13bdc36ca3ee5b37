"""Tensor handles are read as data, and turned into a bucket file. No cluster is needed."""

import base64
import contextlib
import inspect
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from shoal.actors.weights.handles import pool
from shoal.actors.weights.handles.bucket import CudaStorage, TensorHandle, shared_path
from shoal.actors.weights.handles.formats import UpdateFromHandlesBody, read_sglang_handles, read_vllm_handles
from shoal.actors.weights.handles.reader import HandleReader
from shoal.configs.errors import RefusedError
from tests.support.training.tensor_handles import flatten, serialize


class Calls:
    """Pickles as a call of a function."""

    def __init__(self, function, *arguments):
        self._call = (function, arguments)

    def __reduce__(self):
        return self._call


def encode(content):
    return base64.b64encode(pickle.dumps(content)).decode()


def read(*pickles, **fields):
    return read_sglang_handles(UpdateFromHandlesBody(serialized_named_tensors=list(pickles), **fields))


def write(bucket, path):
    tensors = {name: copies[0] for name, copies in bucket.copies.items()}
    HandleReader().write_bucket(tensors, bucket.storages, bucket.notes, path)
    return safetensors.torch.load(path.read_bytes())


def cuda_arguments(**changes):
    """Returns what torch would pickle for a tensor on a GPU, in the order of the installed torch's parameters."""
    values = {
        "tensor_cls": torch.Tensor,
        "tensor_size": torch.Size([2, 3]),
        "tensor_stride": (3, 1),
        "tensor_offset": 4,
        "storage_cls": torch.storage.TypedStorage,
        "dtype": torch.bfloat16,
        "storage_device": 0,
        "storage_handle": b"memory",
        "storage_size_bytes": 20,
        "storage_offset_bytes": 512,
        "requires_grad": False,
        "ref_counter_handle": b"/torch_1_2_3",
        "ref_counter_offset": 7,
        "event_handle": b"event",
        "event_sync_required": True,
    } | changes
    return tuple(values[name] for name in inspect.signature(rebuild_cuda_tensor).parameters)


def cuda_pickle(**changes):
    return encode([("w", Calls(rebuild_cuda_tensor, *cuda_arguments(**changes)))])


def test_flattened_buckets_from_several_gpus_make_one_file_and_every_storage_is_released(tmp_path):
    common = {"odd": torch.randn(3).bfloat16(), "unaligned": torch.randn(2, 5)}
    expert = {"expert": torch.randn(4, 2).half()}
    sent = [flatten(common), flatten(common), flatten(expert), flatten({})]
    bucket = read(*map(serialize, sent), load_format="flattened_bucket")
    torch.testing.assert_close(write(bucket, tmp_path / "bucket"), common | expert, atol=0, rtol=0)
    files = [shared_path(storage) for storage in bucket.storages]
    assert len(files) == 4 and all(file.exists() for file in files)
    sent.clear()
    assert not any(file.exists() for file in files)
    with pytest.raises(RefusedError, match="there is no shared memory"):
        write(bucket, tmp_path / "again")


def test_named_tensors_may_be_views_of_one_storage(tmp_path):
    matrix = torch.randn(6, 8)
    tensors = {"transposed": matrix.T, "columns": matrix[1:, 2:5], "parameter": torch.nn.Parameter(torch.randn(3))}
    written = write(read(serialize(list(tensors.items()))), tmp_path / "bucket")
    torch.testing.assert_close(written, tensors, atol=0, rtol=0)


def test_cuda_handles_are_read_in_each_trainers_form():
    storage = CudaStorage("/torch_1_2_3", 7, 20, "uuid", b"memory", 512, b"event", True)
    expected = {"w": [TensorHandle(storage, "BF16", (2, 3), (3, 1), 8)]}
    assert read(cuda_pickle(), gpu_uuid="uuid").copies == expected
    assert read_vllm_handles(["w"], encode([{"uuid": cuda_arguments()}])).copies == expected
    by_torch = pickle.dumps([("w", Calls(rebuild_cuda_tensor, *cuda_arguments(storage_device="uuid")))], protocol=3)
    by_sglang = by_torch.replace(
        b"torch.multiprocessing.reductions\nrebuild_cuda_tensor",
        b"sglang.srt.utils.patch_torch\n_rebuild_cuda_tensor_modified",
    )
    assert by_sglang != by_torch and read(base64.b64encode(by_sglang).decode()).copies == expected
    with pytest.raises(RefusedError, match="packed=False"):
        read_vllm_handles(["w"], encode({"uuid": cuda_arguments()}))


def test_the_node_that_reads_a_bucket_has_a_copy_of_every_tensor():
    on_first, on_second = (cuda_pickle(ref_counter_offset=index) for index in range(2))
    only_on_second = encode([("v", Calls(rebuild_cuda_tensor, *cuda_arguments(ref_counter_offset=1)))])
    bucket = read(on_first, on_second, only_on_second)
    first, second = (copy.storage for copy in bucket.copies["w"])
    node, chosen = pool._choose_copies(bucket, {"a": {first}, "b": {second}})
    assert node == "b" and {name: tensor.storage for name, tensor in chosen.items()} == {"w": second, "v": second}
    with pytest.raises(RefusedError, match="no node"):
        pool._choose_copies(bucket, {"a": {first}})


def test_a_pickle_with_anything_but_handles_is_refused_and_runs_nothing(tmp_path):
    folder = tmp_path / "made"
    by_descriptor = base64.b64encode(ForkingPickler.dumps([("w", torch.ones(2))])).decode()
    refusals = [
        ("names 'posix.mkdir'", encode([("w", Calls(os.mkdir, str(folder)))])),
        ("names 'posix.mkdir'", cuda_pickle(storage_cls=os.mkdir)),  # torch would call it
        ("names 'torch._utils._rebuild_tensor_v2'", encode([("w", torch.ones(2))])),  # this leads to torch.load
        ("set_sharing_strategy", by_descriptor),
        ("shared_file", cuda_pickle(ref_counter_handle=b"/another_programs_file")),
        ("counter_index", cuda_pickle(ref_counter_offset=10_000)),
        ("beyond its storage", cuda_pickle(storage_size_bytes=19)),
        (">= 0", cuda_pickle(tensor_stride=(-3, 1))),
        ("is empty", cuda_pickle(storage_handle=None)),
        ("twice", encode([("w", Calls(rebuild_cuda_tensor, *cuda_arguments()))] * 2)),
        ("not a bucket", encode([("w", "text")])),
        ("not a whole pickle", "gASV"),
        ("not a whole pickle", "no base64"),
    ]
    for cause, encoded in refusals:
        with pytest.raises(RefusedError, match=cause):
            read(encoded)
    assert not folder.exists()


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_pickle_raises_only_refusals(changes):
    data = bytearray(base64.b64decode(cuda_pickle()))
    for position, value in changes:
        data[position % len(data)] = value
    with contextlib.suppress(RefusedError):
        read(base64.b64encode(data).decode())
