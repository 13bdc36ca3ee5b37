import contextlib
import functools
import json
import os
import shutil
from dataclasses import replace

import hypothesis
import pytest
import torch

from shoal.actors.policies import kv_loading
from shoal.actors.replica.kv import loader
from shoal.models.loading.hub import download_model
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.real import chat_model
from tests.support.services.ray_nodes import ray_nodes
from tests.support.services.server import serving

# The tests run on the CPU, on a machine with a GPU too. Triton reads its setting as kernels are imported.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's idle threads spin, on cores that the other process needs
    torch.set_num_threads(1)

HEAVY = ("test_real_model", "test_lifetime", "test_whole_api", "test_lost_cluster")
SHARED = {"shared_server": contextlib.ExitStack(), "nodes": contextlib.ExitStack()}

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    from tests.support.fakes.triton_interpreter import emulate_tensor_cores, speed_up_interpreter

    speed_up_interpreter()
    emulate_tensor_cores()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each shared cluster stays in one process, and so does any other file. Tests that take or measure much memory
    run one at a time."""
    items.sort(key=lambda item: [name not in item.fixturenames for name in SHARED])
    for item in items:
        heavy = item.path.stem in HEAVY or "shared_server" in item.fixturenames
        if heavy:
            group = "heavy"
        elif "nodes" in item.fixturenames:
            group = "nodes"
        else:
            group = item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """A shared cluster ends with the last test that needs it, since even an idle one takes processor time."""
    try:
        return (yield)
    finally:
        for name, stack in SHARED.items():
            if name in item.fixturenames and name not in getattr(nextitem, "fixturenames", ()):
                stack.close()


@pytest.fixture(scope="session")
def real_folder():
    return download_model(chat_model())


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint(folder)
    return folder


@pytest.fixture(scope="module")
def quiet(tiny_folder):
    """Gives a function that returns a request's output bits, from an engine that has nothing else to do."""
    engine = new_engine(tiny_folder)
    return lambda request: output_bits(run_requests(engine, replace(request, id="quiet"))["quiet"])


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    """Gives a family's folder and its oracle."""

    from tests.support.models.images import VISION_SHAPES, vision_checkpoint

    @functools.cache
    def make(family, **overrides):
        folder = tmp_path_factory.mktemp(family)
        return folder, (vision_checkpoint if family in VISION_SHAPES else tiny_checkpoint)(folder, family, **overrides)

    return make


@pytest.fixture
def patience(monkeypatch):
    """Lengthens the KV loading timeouts, so that a busy machine does not trip them. A test may undo this."""
    with monkeypatch.context() as patch:
        patch.setattr(kv_loading, "STALL_SECONDS", 30)
        patch.setattr(kv_loading, "MAX_LOOKUP_SECONDS", 30)
        patch.setattr(loader, "lookup_timeout_seconds", lambda *_: 30)
        yield patch


@pytest.fixture
def tiny_copy(tiny_folder, tmp_path):
    """Gives a copy of the tiny checkpoint, which a test may change."""
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def nodes(tmp_path_factory):
    with SHARED["nodes"] as stack:
        yield stack.enter_context(ray_nodes(tmp_path_factory.mktemp("plugin")))


@pytest.fixture(scope="session")
def shared_server(tiny_folder, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "fleet.yaml"
    models = [
        {"model": chat_model(), "served-model-name": "smol", "max-num-seqs": 8, "max-queued-requests": 12},
        {"model": str(tiny_folder), "served-model-name": "tiny", "max-model-len": 200, "max-loras": 16},
    ]
    fleet = {"api-key": "secret", "max-body-bytes": "2MiB", "allow-path": str(tmp_path_factory.getbasetemp())}
    config.write_text(json.dumps(fleet | {"models": models}))
    with SHARED["shared_server"] as stack:
        yield stack.enter_context(serving("--config", config, key="secret"))


@pytest.fixture
def server(shared_server):
    """Gives the shared server. After each test it must still answer, and hold no request and no page."""
    yield shared_server
    assert shared_server.call("/v1/completions", {"model": "tiny", "prompt": "a", "max_tokens": 1}).status == 200
    shared_server.wait_until_idle()
