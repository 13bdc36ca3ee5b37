from pathlib import Path

import pytest

from shoal.configs.errors import StartupError
from shoal.ops.cli.main import settings_from_flags

PLAIN = "model: m\nport: 9000\napi-key: 0123\ntrust-network: yes\nkv_cache_memory_bytes: 2GiB\nmax-model-len: null\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("SHOAL_API_KEY", raising=False)

    def load(content, **flags):
        (tmp_path / "fleet.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return settings_from_flags({"config": tmp_path / "fleet.yaml", **flags})

    return load


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", " \r\n\r\n"),
        f"# mine\n---\nversion: 1\n{PLAIN}",
    ],
    ids=["plain", "bom", "utf-16", "crlf", "versioned"],
)
def test_a_file_as_people_save_it(load, content):
    settings = load(content)
    assert (settings.port, settings.api_key, settings.trust_network) == (9000, "0123", True)
    assert [(m.name, m.kv_cache_memory_bytes, m.max_model_len) for m in settings.models] == [("m", 2 << 30, None)]


def test_flags_beat_the_environment_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("SHOAL_API_KEY", "environment")
    assert load(PLAIN).api_key == "environment"
    assert load(PLAIN, api_key="flag").api_key == "flag"


def test_a_models_entry_beats_the_top_level_and_a_flag_beats_both(load):
    content = "replicas: 2\nmodels:\n  - a\n  - {model: b, replicas: 3}\n"
    assert [(model.name, model.replicas) for model in load(content).models] == [("a", 2), ("b", 3)]
    assert [model.replicas for model in load(content, replicas="5").models] == [5, 5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no model was given"),
        ("- a", "key: value"),
        ("model: a\nport: 1\nport: 2", "line 3: 'port' is given twice"),
        ("model: a\nmax-model-len: 9\nmax_model_len: 8", "given twice"),
        ("model: a\n  port: 1", "line 2"),
        (b"model: caf\xe9", "not UTF-8"),
        ("model: a\nport: eighty", "port cannot be 'eighty'"),
        ("model: a\nreplicas: 0", "replicas cannot be '0'"),
        ("model: a\ndtype: fp16", "'bfloat16'"),
        ("model: a\nkv-cache-memory-bytes: lots", "such as 4GiB"),
        ("model: a\napi-key:", "api-key must be"),
        ("model: a\nversion: 2", "format version 2"),
        ("models: [{model: a, dtpye: auto}]", "did you mean 'dtype'"),
        ("models: [{model: a, port: 1}]", "of the whole fleet"),
        ("models: [a, a]", "two models are named 'a'"),
        ("models: []", "one entry for each model"),
        ("model: a\nmin-replicas: 3\nmax-replicas: 2", "above max-replicas"),
        ("model: a\ndetach: true", "needs --ray-address"),
        ("model: a\nwait-for-nodes: true", "needs --ray-address"),
        ("model: a\ntenants: [{name: t, key: k}]", "need an admin-key"),
        ("model: a\nadmin-key: k\ntenants: [{name: t, key: k}]", "a key of its own"),
        ("model: a\ntenants: [{name: t, key: k}, {name: t, key: l}]", "the same name"),
        ("model: a\ntenants: [{name: t, key: k, wieght: 2}]", "may have weight"),
        ("model: a\ntenants: [{name: t, key: k, weight: 0}]", "tenant 1: weight cannot be '0'"),
        ("model: a\ntenants: [{name: t, key: a b}]", "tenant 1: key must be printable"),
        ("model: a\ntenants: t", "must be a list"),
        ("model: a\nmodels: [b]", "not both"),
        ("model: a\nlora-modules: [folder]", "NAME=FOLDER"),
        ("model: a\nlora-modules: [b=x, b=y]", "'b' has the name of"),
        ("models: [a, {model: b, lora-modules: {a: x}}]", "'a' has the name of"),
        ("model: a\nlora-modules: {b: x}\npinned-loras: c", "not among the lora-modules"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, content, cause):
    with pytest.raises(StartupError) as caught:
        load(content)
    assert cause in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("modules", ["{sql: /a=b, 7: org/name}", "[sql=/a=b, 7=org/name]"])
def test_adapters_are_a_mapping_or_a_list(load, modules):
    (model,) = load(f"model: m\nlora-modules: {modules}\npinned-loras: sql").models
    assert (model.lora_sources, model.pinned_loras) == ({"sql": "/a=b", "7": "org/name"}, ("sql",))


def test_the_example_loads():
    settings = settings_from_flags({"config": Path(__file__).parents[2] / "configs/two-models.yaml"})
    assert [(model.name, model.max_model_len) for model in settings.models] == [("small", 4096), ("large", 4096)]
