import pytest

from shoal.actors.controller.resources import plan_resources
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.ops.architectures import build_checkpoint
from tests.support.models.checkpoints import edit_json, tiny_checkpoint


@pytest.fixture
def context(tiny_copy):
    """On nodes of 2 GiB, for a model whose whole context takes 1.5 GiB."""
    edit_json(tiny_copy / "config.json", max_position_embeddings=1 << 20)

    def plan(nodes, may_wait=False, **flags):
        ((model, _),) = plan_resources(
            [build_model_settings({"model": str(tiny_copy), **flags})], [], [{"memory": 2 << 30}] * nodes, may_wait
        )
        return model.max_model_len

    return plan


def test_the_context_is_shortened_only_if_it_does_not_fit_and_was_not_asked_for(context):
    assert context(2, replicas=2) is None and context(1, replicas=2, may_wait=True) is None
    assert 4096 < context(1, replicas=2) < 1 << 20
    with pytest.raises(StartupError, match="too little memory"):
        context(1, replicas=2, max_model_len=1 << 20)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text", "minicpm3"])
def test_a_shortened_context_leaves_room_for_many_short_sequences(tmp_path, family):
    build_checkpoint(family, tmp_path) if family == "minicpm3" else tiny_checkpoint(tmp_path, family)
    edit_json(tmp_path / "config.json", max_position_embeddings=1 << 22)
    ((model, _),) = plan_resources(
        [build_model_settings({"model": str(tmp_path), "cpu_threads": 1})], [], [{"memory": 1 << 30}], False
    )
    engine = Engine(model)
    for n in range(32):
        engine.add_request(Request(str(n), [n] * 10, SamplingParams(max_tokens=9)))
    engine.step()
    assert model.max_model_len and engine.stats().running == 32


def test_ranks_that_fit_the_cluster_but_not_its_nodes_are_refused(context):
    with pytest.raises(StartupError, match=r"up to 1\.1 GiB each, and the cluster has 4\.0 GiB, up to 2\.0 GiB"):
        context(2, pipeline_parallel_size=3, kv_cache_memory_bytes="700MiB")


def test_more_ranks_than_gpus(context):
    with pytest.raises(StartupError, match="needs a GPU of its own: 6 in all"):
        context(9, device="cuda", replicas=2, tensor_parallel_size=3)
