"""The settings for a gateway's memory, silent clients and the tenants of adapters, as flags and as config keys."""

import json

import pytest

from shoal.configs.errors import StartupError
from shoal.ops.cli import main

TENANTS = json.dumps([{"name": "a", "key": "1"}, {"name": "b", "key": "2"}])
FLEET = ["m", "--admin-key", "k", "--tenants", TENANTS, "--lora-modules", "x=/x", "y=/y"]


@pytest.fixture
def load(tmp_path):
    def load(given):
        if isinstance(given, str):
            (tmp_path / "fleet.yaml").write_text(given)
            given = ["--config", str(tmp_path / "fleet.yaml")]
        flags = vars(main._parser().parse_args(["serve", *FLEET, *given]))
        del flags["command"]
        return main.settings_from_flags(flags)

    return load


@pytest.mark.parametrize(
    "given",
    [
        ["--lora-tenants", "x=a", "--lora-tenants", "x=b", "--lora-tenants", "y=b"],
        ["--lora-tenants", "x=a", "x=b", "y=b"],
        "lora-tenants: {x: [a, b], y: b}",
        "lora_tenants: [x=a, x=b, y=b]",
    ],
    ids=str,
)
def test_adapters_are_bound_to_tenants(load, given):
    (model,) = load(given).models
    assert (model.tenants_of("x"), model.tenants_of("y")) == ({"a", "b"}, {"b"})


@pytest.mark.parametrize(
    "given",
    [
        ["--gateway-memory-bytes", "512MiB", "--client-timeout", "2.5"],
        "gateway-memory-bytes: 0.5GiB\nclient-timeout: 2.5",
    ],
    ids=str,
)
def test_a_gateways_limits(load, given):
    settings = load(given)
    assert (settings.gateway_memory_bytes, settings.client_timeout) == (512 << 20, 2.5)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["--lora-tenants", "x"], "NAME=TENANT"),
        (["--lora-tenants", "x=c"], "not among the tenants"),
        (["--lora-tenants", "z=a"], "not among the lora-modules"),
        ("lora-tenants: {x: []}", "at least one tenant"),
        (["--gateway-memory-bytes", "lots"], "gateway-memory-bytes cannot be 'lots'"),
        (["--gateway-memory-bytes", "1KiB"], "gateway-memory-bytes cannot be"),
        (["--client-timeout", "0"], "client-timeout cannot be '0'"),
    ],
    ids=str,
)
def test_a_mistake_in_them_is_named(load, given, cause):
    with pytest.raises(StartupError, match=cause):
        load(given)
