import pytest
import ray

from shoal.cluster.resources import reserve
from shoal.configs.engine import StartupError
from shoal.configs.settings import build_settings
from tests.support.checkpoints import edit_json


@pytest.fixture
def plan(tiny_copy, monkeypatch):
    """On nodes of 2 GiB, for a model whose whole context takes 1.5 GiB."""
    edit_json(tiny_copy / "config.json", max_position_embeddings=1 << 20)

    def make(nodes, **flags):
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"memory": 2 << 30}}] * nodes)
        said = []
        ((model, _),) = reserve(build_settings({}, {"model": str(tiny_copy), **flags}), said.append)
        return model.max_model_len, said

    return make


def test_the_context_is_shortened_only_if_it_does_not_fit_and_was_not_asked_for(plan):
    assert plan(2, replicas=2) == (None, [])
    context, (warning,) = plan(1, replicas=2)
    assert 4096 < context < 1 << 20 and warning.endswith(f"--max-model-len is {context}")
    with pytest.raises(StartupError, match="too little memory"):
        plan(1, replicas=2, max_model_len=1 << 20)


def test_ranks_that_fit_the_cluster_but_not_its_nodes_are_refused(plan):
    with pytest.raises(StartupError, match=r"up to 1\.1 GiB each, and the cluster has 4\.0 GiB, up to 2\.0 GiB"):
        plan(2, pipeline_parallel_size=3, kv_cache_memory_bytes="700MiB")
