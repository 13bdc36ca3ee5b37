"""A real server whose state folder fills, is lost, and is opened under another name."""

import contextlib
import shutil
import subprocess

import psutil
import pytest
import torch

import shoal
from tests.support.models.adapters import make_peft_model
from tests.support.services.server import serving, wait_for

pytestmark = pytest.mark.long


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", folder], check=False).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def answer(server, model):
    reply = server.call(
        "/v1/completions", {"model": model, "prompt": [5, 6], "max_tokens": 4, "seed": 1, "logprobs": 1}
    )
    assert reply.status == 200, reply.data
    return reply.json["choices"][0]["logprobs"]["token_logprobs"]


def is_held_open(server, name):
    with contextlib.suppress(psutil.Error):
        children = server.process.children(recursive=True)
        return any(file.path.endswith(name) for child in children for file in child.open_files())


def test_a_full_disk_a_new_name_and_a_lost_folder(seeded, small_disk):
    (folder, base) = seeded("llama")
    state = small_disk / "state"
    norm = {"model.norm.weight": torch.full_like(base.model.norm.weight, 2)}
    with serving(folder, "--state-dir", state, "--served-model-name", "m", "--pause-timeout", 4) as server:
        trainer = shoal.Client(f"127.0.0.1:{server.port}")
        untrained = answer(server, "m")
        trainer.update_weights(norm)
        trainer.update_adapter("x", make_peft_model(base))
        trained = answer(server, "m"), answer(server, "x")
        response = server.call("/v1/responses", {"model": "m", "input": "a", "max_output_tokens": 1}).json

        assert server.call("/pause_generation", {}).status == 200
        with contextlib.suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(32 << 20))
        refused = server.call("/continue_generation", {})
        assert refused.status == 507 and "No space left" in refused.error
        wait_for(lambda: not server.call("/admin/status").json["models"][0]["paused"], 30)
        assert server.call("/admin/scale", {"replicas": 2}).status == 507
        for change in (
            lambda: trainer.update_weights(base),
            lambda: trainer.update_adapter("x", make_peft_model(base, seed=1)),
        ):
            with pytest.raises(shoal.ClientError, match="No space left") as failure:
                change()
            assert failure.value.status == 507
        assert (answer(server, "m"), answer(server, "x")) == trained and trained[0] != untrained
        (small_disk / "filler").unlink()

    with serving(folder, "--state-dir", state, "--served-model-name", "n") as server:
        assert (answer(server, "n"), answer(server, "x")) == trained
        (replica,) = server.replicas()
        children = server.process.children(recursive=True)
        controller = next(child for child in children if "ray::Controller" in str(child.cmdline())[:20])
        wait_for(lambda: is_held_open(server, "records.sqlite"))
        shutil.rmtree(state.rename(small_disk / "gone"))
        controller.kill()
        wait_for(lambda: "lost version 1" in server.call("/admin/status").data.decode() and server.replicas())
        assert (answer(server, "n"), answer(server, "x")) == trained and server.replicas()[0]["id"] == replica["id"]
        shoal.Client(f"127.0.0.1:{server.port}").update_weights(base)
        assert answer(server, "n") == untrained
        wait_for((state / "records.sqlite").exists, 30)
        assert server.call(f"/v1/responses/{response['id']}").json["output"] == response["output"]
