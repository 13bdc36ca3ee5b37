"""What a model should be, and the file that keeps it."""

from pathlib import Path

import pytest

from shoal.actors.controller.state.store import Cordon, FleetStateStore
from shoal.actors.controller.target_state import TargetState
from shoal.configs.errors import ShoalError, StartupError
from shoal.configs.settings import build_model_settings

SAVED = (Path(__file__).parents[2] / "data/fleet-state-1.json").read_bytes()


def config(**values):
    return build_model_settings({"model": "m", "replicas": 2} | values)


def load(folder, data=SAVED):
    (folder / "fleet.json").write_bytes(data)
    return FleetStateStore(folder).load()


@pytest.mark.parametrize("data", [SAVED, b"\xef\xbb\xbf" + SAVED.replace(b"\n", b"\r\n")], ids=["as written", "edited"])
def test_format_1_opens_whole_and_is_saved_again_unchanged(tmp_path, data):
    state = load(tmp_path, data)
    target = state.models["m"]
    assert (
        target.num_replicas,
        target.settings.tensor_parallel_size,
        target.fallback.settings.tensor_parallel_size,
    ) == (
        5,
        4,
        2,
    )
    assert state.cordons == {"192.0.2.11": Cordon("drained")}
    (store := FleetStateStore(tmp_path / "again")).save(state)
    assert store.load() == state


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SAVED[:99], "remove it"),
        (b"", "remove it"),
        (b'{"version": 1, "models": 3}', "remove it"),
        (b'{"version": 2}', "version 2"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_kept(tmp_path, data, cause):
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, data)
    assert (tmp_path / "fleet.json").read_bytes() == data


def test_a_folder_serves_one_fleet_at_a_time(tmp_path):
    first = FleetStateStore(tmp_path)
    with pytest.raises(StartupError, match="another fleet"):
        FleetStateStore(tmp_path)
    assert first.load().models == {}


@pytest.mark.parametrize(
    ("values", "size", "parts"),
    [
        ({}, 5, 2),
        ({"replicas": 3}, 3, 2),
        ({"tensor_parallel_size": 8}, 5, 8),
        ({"max_replicas": 4}, 4, 2),
        ({"model": "moved"}, 5, 2),
    ],
    ids=str,
)
def test_a_new_cluster_keeps_finished_changes_but_for_what_the_config_has_changed_since(tmp_path, values, size, parts):
    target = load(tmp_path).models["m"].with_config(config(**values), running=False)
    assert (target.num_replicas, target.settings.tensor_parallel_size, target.rank_resources, target.fallback) == (
        size,
        parts,
        None,
        None,
    )


def test_a_config_that_was_rolled_back_can_be_applied_again():
    serving = TargetState.from_settings(config()).with_resource_plan((config(device="cpu"), {"memory": 1}))
    new = config(dtype="float32", queue_timeout=9)
    back = serving.with_config(new, running=True).rolled_back()
    assert (back.revision, back.settings.queue_timeout, back.rank_resources) == (
        serving.revision,
        9,
        serving.rank_resources,
    )
    assert back.with_config(new, running=True).settings.dtype == "float32"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"max-model-len": 64}, "max-model-len cannot change"),
        ({"model": "n"}, "model cannot change"),
        ({"dtpe": "float32"}, "did you mean 'dtype'"),
        ({"port": 1}, "whole fleet"),
        ({"min_replicas": 3, "max_replicas": 2}, "above max-replicas"),
        ({"replicas": 9, "max_replicas": 4}, "between min_replicas"),
        ({"prefill_replicas": 9, "max_prefill_replicas": 4}, "between min_prefill_replicas"),
        ({"min_prefill_replicas": 3, "max_prefill_replicas": 2}, "above max-prefill-replicas"),
        ({"kv_store": ["file:///etc"]}, "only the config"),
        ({"speculative": "/etc"}, "only the config"),
        ({"quantization": "int8", "calibration": "/etc/passwd"}, "only the config"),
        ({"speculative": "ngram", "max_num_seqs": 1}, "must be above 1"),
        ({"kv_store_write": "back"}, "needs a kv-store"),
    ],
)
def test_a_bad_change(values, cause):
    with pytest.raises(ShoalError, match=cause):
        TargetState.from_settings(config()).with_admin_changes(values)
