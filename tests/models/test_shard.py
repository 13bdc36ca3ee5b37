import itertools
from dataclasses import replace

import pytest

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout, read_parallel_layout
from shoal.models.config import read_model_config
from shoal.models.shard import ModelShard


@pytest.fixture(scope="module")
def spec(seeded):
    return read_model_config(EngineConfig(model=str(seeded("dots1")[0]))).spec


@pytest.mark.parametrize(("queries", "kv"), [(9, 3), (8, 8), (7, 1), (10, 2), (28, 4)])
def test_any_number_of_parts_has_each_query_head_once_beside_its_kv_head(spec, queries, kv):
    spec = replace(spec, num_query_heads=queries, num_kv_heads=kv, intermediate_size=1000, moe=None)
    for parts in range(1, queries + 1):
        shards = [ModelShard(spec, ParallelLayout(tp_size=parts), rank) for rank in range(parts)]
        for whole, cuts in (
            (queries, [shard.query_heads for shard in shards]),
            (1000, [shard.mlp_channels(1000) for shard in shards]),
            (spec.vocab_size, [shard.vocab for shard in shards]),
        ):
            assert all(cuts) and [*itertools.chain(*cuts)] == [*range(whole)]
        for shard in shards:
            group = len(shard.query_heads) // len(shard.kv_heads)
            assert [q // (queries // kv) for q in shard.query_heads] == [
                head for head in shard.kv_heads for _ in range(group)
            ]


@pytest.mark.parametrize("vocab", [100, 10**6])
def test_any_number_of_stages_has_each_layer_once(spec, vocab):
    spec = replace(spec, layers=spec.layers * 3, vocab_size=vocab)
    for stages in range(1, 10):
        cuts = [ModelShard(spec, ParallelLayout(pp_size=stages), rank).layers for rank in reversed(range(stages))]
        assert all(cuts) and [*itertools.chain(*cuts)] == [*range(9)]


EP = {"enable_expert_parallel": True, "tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 7}, "more than the 6 attention heads"),
        ({"tensor_parallel_size": 6}, "too many for an MLP of width 80"),
        ({"pipeline_parallel_size": 4}, "more than the 3 layers"),
        ({"pipeline_parallel_size": 2, "async_scheduling": True}, "overlap steps already"),
        ({"data_parallel_size": 2}, "use --replicas"),
        (EP | {"data_parallel_size": 1000}, "up to 1024 ranks"),
        (EP | {"redundant_experts": 13}, "at most 12"),
        ({"redundant_experts": 1, "enable_expert_parallel": True}, "--redundant-experts needs"),
        ({"enable_dbo": True, "tensor_parallel_size": 2}, "--enable-dbo needs"),
        ({"all2all_backend": "deepep"}, "--all2all-backend needs"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(spec, settings, cause):
    with pytest.raises(StartupError, match=cause):
        ModelShard(spec, read_parallel_layout(EngineConfig(model="m", **settings)), 0)
