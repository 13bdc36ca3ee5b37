import asyncio
import os
import shutil
from pathlib import Path

import pytest

from shoal.actors.storage import checkpoint_transfer
from shoal.configs.engine import EngineConfig
from tests.support.models.checkpoints import tiny_checkpoint


@pytest.fixture
def donor_of(tmp_path):
    """Gives where each of two ranks would load from, after `meanwhile` has happened to the donor's folder."""
    tiny_checkpoint(folder := tmp_path / "model", shard="200KB")
    original = {path.name: path.read_bytes() for path in folder.iterdir()}

    async def obtain(meanwhile):
        donor = await checkpoint_transfer.serve_checkpoint(folder, "127.0.0.1")
        meanwhile(folder)
        asking = (
            checkpoint_transfer.fetch_checkpoint(EngineConfig(model=str(folder)), [donor], tmp_path / "store")
            for _ in range(2)
        )
        (first, source), (second, _) = await asyncio.gather(*asking)
        assert first == second
        return Path(first.model), source, original

    return lambda meanwhile: asyncio.run(obtain(meanwhile))


def test_files_that_the_node_has_are_not_copied(donor_of, tmp_path):
    assert donor_of(lambda folder: None)[:2] == (tmp_path / "model", None)


def replace_weights(folder):
    shutil.rmtree(folder)
    tiny_checkpoint(folder, seed=1, shard="200KB")


@pytest.mark.parametrize("meanwhile", [shutil.rmtree, replace_weights])
def test_the_running_weights_come_even_if_the_checkpoint_is_gone_or_replaced(donor_of, meanwhile):
    folder, source, original = donor_of(meanwhile)
    assert source == "127.0.0.1" and len(original) > 6
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == original


def test_a_file_that_was_written_over_is_not_passed_on(donor_of, tmp_path):
    assert donor_of(lambda folder: os.truncate(max(folder.glob("*.safetensors")), 9))[:2] == (tmp_path / "model", None)
    assert [path.suffix for path in (tmp_path / "store").iterdir()] == [".lock"]
