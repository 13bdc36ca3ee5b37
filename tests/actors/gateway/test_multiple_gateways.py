"""A fleet with two gateways and two tenants: what a gateway misses while it is frozen, and what tenants can see."""

import contextlib
import json
import select
import time

import pytest

import shoal
from shoal.actors.gateway import lease, watchdog
from tests.support.models.adapters import make_peft_model
from tests.support.services.gateways import (
    PinnedGatewayConnection,
    find_processes,
    frozen,
    gateway_processes,
    has_ended,
)
from tests.support.services.server import HttpTestClient, serving, wait_for

ASK = {"model": "tiny", "prompt": list(range(40, 60)), "max_tokens": 4, "temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def adapters(seeded, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        make_peft_model(seeded("llama")[1], folder, seed=seed)
    return folders


@pytest.fixture(scope="module")
def fleet(seeded, adapters, tmp_path_factory):
    tenants = json.dumps([{"name": name, "key": f"{name}-key"} for name in ("acme", "zenith")])
    flags = ["--served-model-name", "tiny", "--gateways", 2, "--kv-cache-memory-bytes", "16MiB"]
    flags += ["--admin-key", "admin", "--tenants", tenants, "--allow-path", tmp_path_factory.getbasetemp()]
    flags += ["--lora-modules", f"configured={adapters[0]}", "--lora-tenants", "configured=acme"]
    with serving(seeded("llama")[0], *flags, key="admin") as server:
        yield server


@pytest.fixture
def sides(fleet):
    """A connection to each gateway, and the processes that pause when the second one's machine does."""
    wait_for(lambda: len(find_processes(fleet.process, watchdog.__name__)) == 2)
    first, second = gateway_processes(fleet.process)
    with (
        contextlib.closing(PinnedGatewayConnection(fleet, first)) as awake,
        contextlib.closing(PinnedGatewayConnection(fleet, second)) as stale,
    ):
        yield awake, stale, [*second.children(), second]


def tenant(fleet, name):
    return HttpTestClient(fleet.port, f"{name}-key")


def load(caller, name, folder, **fields):
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
    return caller.call("/v1/load_lora_adapter", body | fields)


def logprobs(reply):
    assert reply.status == 200, reply.data
    return reply.json["choices"][0]["logprobs"]["token_logprobs"]


def listed(caller):
    return {entry["id"] for entry in caller.call("/v1/models").json["data"]}


def test_a_gateway_that_missed_a_swap_answers_with_the_new_adapter(sides, adapters):
    awake, stale, machine = sides
    ask = ASK | {"model": "swapped"}
    assert load(awake, "swapped", adapters[0]).status == 200
    old = logprobs(stale.call("/v1/completions", ask))
    with frozen(*machine):
        assert load(awake, "other", adapters[0]).status == 200  # this one would reach it unasked, as it wakes
        assert load(awake, "swapped", adapters[1]).status == 200
        stale.send("/v1/completions", ask)
    assert logprobs(stale.reply()) == logprobs(awake.call("/v1/completions", ask)) != old


def test_a_gateway_that_missed_changes_waits_for_the_controller(fleet, sides, adapters, seeded):
    awake, stale, machine = sides
    (controller,) = find_processes(fleet.process, "ray::Controller")
    assert load(awake, "gone", adapters[0]).status == 200
    with contextlib.ExitStack() as controller_down:
        with frozen(*machine):
            assert load(awake, "other", adapters[1]).status == 200
            assert awake.call("/v1/unload_lora_adapter", {"lora_name": "gone"}).status == 200
            for label in ("first", "second"):
                update = {"model_path": str(seeded("llama")[0]), "weight_version": label}
                assert awake.call("/update_weights_from_disk", update).status == 200
            controller_down.enter_context(frozen(controller))
            stale.send("/v1/completions", ASK | {"model": "gone"})
        assert select.select([stale], [], [], 1.5) == ([], [], [])
    assert stale.reply().status == 404
    assert stale.call("/get_weight_version").json == {"weight_version": "second"}


def test_a_frozen_controller_drops_no_gateway_and_holds_up_no_call(fleet, sides):
    awake, other, _ = sides
    (controller,) = find_processes(fleet.process, "ray::Controller")
    quiet = logprobs(awake.call("/v1/completions", ASK))
    with frozen(controller):
        time.sleep(lease.LEASE_SECONDS + 1)
        assert logprobs(awake.call("/v1/completions", ASK)) == logprobs(other.call("/v1/completions", ASK)) == quiet


def test_tenants_names_and_totals_need_the_admin_key(fleet):
    assert tenant(fleet, "acme").call("/v1/completions", ASK | {"model": "configured"}).status == 200
    wait_for(lambda: fleet.metric("shoal_tenant_tokens_total", tenant="acme", default=0))
    for caller in (HttpTestClient(fleet.port, None), tenant(fleet, "zenith")):
        reply = caller.call("/metrics")
        assert reply.status == 200 and b"vllm:generation_tokens_total" in reply.data
        assert b"acme" not in reply.data and b"configured" not in reply.data


@pytest.mark.parametrize("how", ["configured", "loaded", "pushed"])
def test_an_adapter_that_is_bound_to_one_tenant_does_not_exist_for_another(fleet, adapters, seeded, how):
    if how == "loaded":
        assert load(fleet, how, adapters[0], tenants=["acme"]).status == 200
        assert load(fleet, how, adapters[1]).status == 200  # a replacement keeps the binding
    elif how == "pushed":
        client = shoal.Client(f"127.0.0.1:{fleet.port}", api_key=fleet.key)
        client.update_adapter(how, make_peft_model(seeded("llama")[1]), tenants=["acme"])
    for caller in (fleet, tenant(fleet, "acme")):
        assert how in listed(caller)
        assert caller.call("/v1/completions", ASK | {"model": how}).status == 200

    def answers(name):
        calls = [
            (f"/v1/models/{name}", None),
            ("/v1/completions", ASK | {"model": name}),
            ("/v1/completions", ASK | {"model": f"tiny:{name}"}),
            ("/v1/completions", ASK | {"lora_path": name}),
            ("/v1/responses", {"model": name, "input": "a"}),
            ("/generate", {"text": "a", "lora_path": name}),
            ("/tokenize", {"model": name, "prompt": "a"}),
        ]
        replies = [tenant(fleet, "zenith").call(*call) for call in calls]
        assert all(reply.status in (400, 404) for reply in replies)
        return [(reply.status, reply.error.replace(name, "NAME")) for reply in replies]

    assert how not in listed(tenant(fleet, "zenith"))
    assert answers(how) == answers("absent")


def test_a_binding_names_real_tenants_and_can_be_lifted(fleet, adapters):
    refusal = load(fleet, "lifted", adapters[0], tenants=["acne"])
    assert refusal.status == 400 and "'acne'" in refusal.error
    assert load(fleet, "lifted", adapters[0], tenants=["acme"]).status == 200
    assert load(fleet, "lifted", adapters[0], tenants=[]).status == 200
    assert "lifted" in listed(tenant(fleet, "zenith"))


def test_a_frozen_gateway_is_killed_and_replaced(fleet):
    victim = gateway_processes(fleet.process)[0]
    # A dying process loses its title before it closes its share of the port, so wait until it is really gone.
    doomed = [victim, *victim.children()]
    with frozen(victim):
        wait_for(lambda: all(map(has_ended, doomed)), 40)  # Serve alone takes over 90 s
    wait_for(lambda: len(find_processes(fleet.process, watchdog.__name__)) == 2)
    for gateway in gateway_processes(fleet.process):
        with contextlib.closing(PinnedGatewayConnection(fleet, gateway)) as connection:
            assert connection.call("/v1/completions", ASK).status == 200


@pytest.mark.parametrize(
    ("silent_seconds", "cpu_seconds", "hung"), [(4, 0, False), (6, 0.03, True), (20, 2, False), (60, 60, True)]
)
def test_a_gateway_that_is_only_overloaded_gets_longer(silent_seconds, cpu_seconds, hung):
    assert watchdog.is_hung(silent_seconds, cpu_seconds) == hung
