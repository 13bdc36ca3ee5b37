"""Updates by tensor handles, through a running fleet. torch's shared memory stands in for a GPU's."""

import psutil
import pytest
import torch

import shoal
from tests.support.services.server import wait_for
from tests.support.training.tensor_handles import flatten, serialize, sharing_by_name
from tests.support.training.weight_versions import generate_body, reply_token_logprobs, weight_versions


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return weight_versions(tmp_path_factory.mktemp("versions")).__next__


@pytest.fixture(scope="module")
def fleet(nodes, new):
    with nodes.serving(new().folder) as server:
        yield server


def post_buckets(fleet, *buckets, version):
    """Sends one flattened bucket from each of the trainer's GPUs, as slime does."""
    body = {
        "serialized_named_tensors": [serialize(bucket) for bucket in buckets],
        "load_format": "flattened_bucket",
        "flush_cache": False,
        "weight_version": version,
    }
    return fleet.call("/update_weights_from_tensor", body, {"Content-Type": "application/json"})


def assert_serves(fleet, weights, version):
    result = fleet.call("/generate", generate_body()).json
    assert reply_token_logprobs(result) == weights.fresh() and result["meta_info"]["weight_version"] == version


def test_slimes_colocated_update_commits_whole_or_not_at_all(fleet, new):
    weights = new()
    tensors = list(weights.model.state_dict().items())
    assert fleet.call("/release_memory_occupation", {}).status == 200
    assert fleet.call("/resume_memory_occupation", {"tags": ["weights"]}).status == 200
    assert fleet.call("/pause_generation", {}).status == fleet.call("/flush_cache").status == 200
    for chunk in (dict(tensors[:5]), dict(tensors[5:])):
        assert post_buckets(fleet, flatten(chunk), flatten(chunk), flatten({}), version="1").json["success"]
    assert fleet.call("/continue_generation", {}).status == 200
    assert fleet.call("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]}).status == 200
    assert_serves(fleet, weights, "1")

    # A reader that has died is replaced. A bucket that is no bucket of handles spoils its update.
    (reader,) = [p for p in psutil.Process().children(recursive=True) if p.name().startswith("ray::_HandleRe")]
    reader.kill()
    wait_for(lambda: not reader.is_running())
    fleet.call("/pause_generation", {})
    assert post_buckets(fleet, flatten({"model.norm.weight": torch.zeros(96)}), version="2").json["success"]
    assert "only torch's tensor handles" in post_buckets(fleet, range(3), version="2").error
    assert "only torch's tensor handles" in fleet.call("/continue_generation", {}).error
    assert_serves(fleet, weights, "1")


def test_the_client_sends_pieces_by_handle(fleet, new):
    weights = new()
    with shoal.Client(f"http://127.0.0.1:{fleet.port}") as client:
        with pytest.raises(ValueError, match="on a GPU"):
            client.update_weights(weights.model, transport="cuda_ipc")
        with sharing_by_name():
            update = client.update_weights(weights.model, "3", transport="cuda_ipc", bucket_bytes=64 << 10)
    assert update.transport == "cuda_ipc"
    assert_serves(fleet, weights, "3")
