"""A new replica's copy of the checkpoint that a running one serves."""

import asyncio
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shoal.actors.storage import checkpoint_transfer
from shoal.actors.storage.files import download_file
from shoal.configs.engine import EngineConfig
from tests.support.models.checkpoints import tiny_checkpoint


@pytest.fixture
def fetch_after(tmp_path):
    """Has two workers fetch a served checkpoint, after `meanwhile` has changed the source's folder."""
    tiny_checkpoint(folder := tmp_path / "model", shard="200KB")
    original = {path.name: path.read_bytes() for path in folder.iterdir()}

    async def fetch(meanwhile):
        source = await checkpoint_transfer.serve_checkpoint(folder, "127.0.0.1")
        meanwhile(folder)
        fetches = (
            checkpoint_transfer.fetch_checkpoint(EngineConfig(model=str(folder)), [source], tmp_path / "store")
            for _ in range(2)
        )
        (first, host), (second, _) = await asyncio.gather(*fetches)
        assert first == second
        return Path(first.model), host, original

    return lambda meanwhile: asyncio.run(fetch(meanwhile))


def test_files_that_the_node_has_are_not_copied(fetch_after, tmp_path):
    assert fetch_after(lambda folder: None)[:2] == (tmp_path / "model", None)


def replace_weights(folder):
    shutil.rmtree(folder)
    tiny_checkpoint(folder, seed=1, shard="200KB")


@pytest.mark.parametrize("meanwhile", [shutil.rmtree, replace_weights])
def test_the_running_weights_come_even_if_the_checkpoint_is_gone_or_replaced(fetch_after, meanwhile):
    folder, host, original = fetch_after(meanwhile)
    assert host == "127.0.0.1" and len(original) > 6
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == original
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


def test_a_file_that_was_written_over_is_not_passed_on(fetch_after, tmp_path):
    assert fetch_after(lambda folder: os.truncate(max(folder.glob("*.safetensors")), 9))[:2] == (
        tmp_path / "model",
        None,
    )
    assert [path.suffix for path in (tmp_path / "store").iterdir()] == [".lock"]


def test_only_the_listed_files_are_served_and_only_with_the_secret(tmp_path):
    folder = tmp_path / "model"
    tiny_checkpoint(folder)
    (folder / "notes.txt").write_text("not part of the checkpoint")
    copies = tmp_path / "copies"

    async def main():
        address = (await checkpoint_transfer.serve_checkpoint(folder, "127.0.0.1")).address
        with pytest.raises(OSError):
            await download_file(address, "notes.txt", copies / "unlisted")
        with pytest.raises(OSError):
            await download_file(replace(address, secret=bytes(32)), "config.json", copies / "wrong secret")
        await download_file(address, "config.json", copies / "listed")

    asyncio.run(main())
    assert [path.name for path in copies.iterdir()] == ["listed"]
