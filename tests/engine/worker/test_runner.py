import pytest

from tests.support.harness.engines import new_engine


def test_a_new_server_touches_only_the_first_pages_of_a_large_pool(tiny_folder, monkeypatch):
    runner, touched = new_engine(tiny_folder, kv_cache_memory_bytes=64 << 20).runner, []
    monkeypatch.setattr(runner.backend, "prefault", touched.append)
    runner.kv_memory.prefault()
    assert [part.data_ptr() for part in touched] == [
        cache.data_ptr() for cache in runner.kv_memory.pools[0].caches.values()
    ]
    assert sum(part.nbytes for part in touched) == pytest.approx(4 * runner.model.weight_bytes(), rel=0.01)
