"""The trainer's client, installed by itself, has all that it imports."""

import json
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.services.environments import ROOT, build_client_wheel, new_environment
from tests.support.services.server import serving

CLIENT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]

IMPORT_ALL = """
import importlib, importlib.util, pkgutil, shoal.client
for module in pkgutil.walk_packages(shoal.client.__path__, "shoal.client."):
    importlib.import_module(module.name)
print([name for name in ("ray", "transformers", "pydantic") if importlib.util.find_spec(name)])
"""

ASK_FOR_THE_ENGINE = """
import shoal
shoal.Client, shoal.AsyncClient
try:
    shoal.LLM
except ImportError as error:
    print(error)
"""

TRAIN = """
import json, sys, torch, shoal
seen = []
with shoal.Client(sys.argv[1]) as client:
    for step, transport in enumerate(["http", "shared_memory", "gloo"]):
        client.update_weights({"model.norm.weight": torch.full([96], step + 2.0)}, transport, transport=transport)
        (rollout,) = client.generate([[40, 41, 42]], max_new_tokens=1, temperature=0)
        seen.append([client.weight_version(), rollout.logprobs[0]])
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_client_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def env(wheel, tmp_path):
    """Gives an environment that has the client and its dependencies, and nothing else."""
    env = new_environment(tmp_path / "env")
    env.install(wheel)
    env.borrow(*CLIENT["dependencies"])
    return env


def test_the_client_imports_without_torch_and_all_its_modules_with_it(env):
    assert "needs the full package" in env.run(ASK_FOR_THE_ENGINE)
    env.borrow("torch")
    assert env.run(IMPORT_ALL) == "[]"


@pytest.mark.long
def test_the_client_updates_a_fleet_over_each_transport(env, tiny_folder):
    env.borrow("torch")
    with serving(tiny_folder) as server:
        seen = dict(json.loads(env.run(TRAIN, f"http://127.0.0.1:{server.port}")))
    assert list(seen) == ["http", "shared_memory", "gloo"] and len(set(seen.values())) == 3


def test_the_client_has_the_version_and_the_floors_of_the_full_package():
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (CLIENT["version"], CLIENT["requires-python"]) == (full["version"], full["requires-python"])
    ranges = {requirement.name: set(requirement.specifier) for requirement in map(Requirement, full["dependencies"])}
    for requirement in map(Requirement, CLIENT["dependencies"]):
        assert set(requirement.specifier) <= ranges[requirement.name], requirement
