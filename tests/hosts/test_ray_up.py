"""The real `ray up`, with cluster/hosts.yaml, over two hosts. The tests are one story, and run in order."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch
import yaml

import shoal
from shoal.models.loading.hub import read_json
from tests.support.models.real import chat_model
from tests.support.services.hosts import namespaced_hosts, run_command
from tests.support.services.server import HttpTestClient, wait_for

ROOT = Path(__file__).parents[2]
ASK = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0, "max_tokens": 12}

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def site(real_folder):
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
    memory = (840 << 20) + (real_folder / "model.safetensors").stat().st_size  # for one rank a host, and no more
    with namespaced_hosts(folder, memory, 2) as (head, worker, key):
        fleet = yaml.safe_load((ROOT / "cluster/fleet.yaml").read_text())
        fleet["models"][0] |= {"model": chat_model(), "tensor-parallel-size": 2, "kv-cache-memory-bytes": "256MiB"}
        (folder / "fleet.yaml").write_text(yaml.dump(fleet | {"shutdown-timeout": 12}))
        cluster = yaml.safe_load((ROOT / "cluster/hosts.yaml").read_text())
        cluster["auth"] = {"ssh_user": "root", "ssh_private_key": str(key)}
        cluster["file_mounts"]["~/fleet.yaml"] = str(folder / "fleet.yaml")
        cluster["min_workers"] = 0  # so that only the pending group can bring the worker in
        (folder / "hosts.yaml").write_text(yaml.dump(cluster))
        environment = os.environ | {"HOME": str(folder), "RAY_TMPDIR": str(folder), "TMPDIR": str(folder)}

        def make(target):
            run_command("make", target, f"CLUSTER={folder}/hosts.yaml", "ARGS=--yes", cwd=ROOT, env=environment)

        def ray(verb, *arguments):
            command = [ROOT / ".venv/bin/ray", verb, folder / "hosts.yaml", *arguments]
            return run_command(*command, cwd=ROOT, env=environment, stdout=PIPE, text=True).stdout

        on_head = functools.partial(ray, "exec")

        make("up")
        keys = dict(re.findall(r"SHOAL_(\w+)_KEY=(\S+)", (head.home / ".shoal-keys").read_text()))
        client, admin = (HttpTestClient(8000, keys[name], head.address) for name in ("API", "ADMIN"))
        yield SimpleNamespace(**locals())
    shutil.rmtree(folder)


def answer(endpoint):
    return endpoint.call("/v1/chat/completions", ASK).json["choices"][0]["message"]["content"]


def runs_a_replica(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        # During some calls, Ray puts the actor's name before its class in the title.
        return re.match("ray::.*ServeReplica:.*:Replica", " ".join(process.cmdline()))


def test_it_ends_with_a_group_on_both_hosts_serving(site):
    (replica,) = site.admin.replicas()
    assert replica["state"] == "ready" and sorted(replica["nodes"]) == [site.head.address, site.worker.address]
    assert "Paris" in answer(site.client)
    assert HttpTestClient(8000, None, site.head.address).call("/v1/models").status == 401
    assert f"{chat_model()}: 1 of 1 replicas ready" in site.on_head("shoal status")


def test_a_new_config_reaches_the_running_fleet_and_fails_no_request(site):
    """It replaces the gateway too. With no room for two replicas, a call waits longer than an old gateway would."""
    config = site.folder / "fleet.yaml"
    fleet = yaml.safe_load(config.read_text().replace("tensor-parallel-size", "pipeline-parallel-size"))
    config.write_text(yaml.dump(fleet | {"gateways": 2, "room-timeout": 2}))
    site.ray("rsync-up", config, "~/fleet.yaml")
    ask = {"prompt": "Once", "max_tokens": 12, "ignore_eos": True}
    with site.client.pestered(ask) as statuses:
        site.on_head("shoal serve --config ~/fleet.yaml")
    assert set(statuses) == {200}
    (replica,) = site.admin.replicas()
    assert len(replica["nodes"]) == 2 and "tp2" not in replica["numerics"]
    wait_for(lambda: sum("Gateway" in name for host in (site.head, site.worker) for name in host.programs()) == 2)


def test_the_state_outlives_the_cluster(site, real_folder):
    """With the weights and the adapter that were pushed. The first stage, which they change, is on the worker."""

    def logprobs(model=None):
        reply = site.client.call("/v1/completions", {"model": model, "prompt": "Once", "temperature": 0, "logprobs": 0})
        return reply.json["choices"][0]["logprobs"]["token_logprobs"]

    config = read_json(real_folder / "config.json")
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    before = logprobs()
    name = "model.layers.0.input_layernorm.weight"
    reply = site.admin.call("/update_weights_from_tensor", safetensors.torch.save({name: torch.full([width], 0.01)}))
    assert reply.json["success"], reply.error
    key = "model.layers.0.mlp.down_proj.lora_{}.weight".format
    factors = {key("A"): torch.ones(1, inner), key("B"): torch.linspace(-1, 1, width)[:, None]}
    trainer = shoal.Client(f"{site.head.address}:8000", admin_key=site.keys["ADMIN"])
    trainer.update_adapter("tuned", factors, config={"r": 1, "lora_alpha": 1})
    pushed = logprobs()
    tuned = logprobs("tuned")
    trainer.wait_until_durable()
    site.on_head("shoal scale --max-replicas 3")
    site.make("up")  # which stops Ray and starts it anew
    (model,) = site.admin.call("/admin/status").json["models"]
    assert (model["max_replicas"], model["weight_version"]) == (3, "1")
    assert logprobs("tuned") == tuned != logprobs() == pushed != before
    assert site.admin.call("/rollback_weights", {}).json["weight_version"] == "default" and logprobs() == before


def test_serve_deploy_builds_a_fleet_and_serve_shutdown_removes_it(site):
    site.on_head("shoal stop")
    assert not site.head.listens(8000)
    config = yaml.safe_load((ROOT / "cluster/serve.yaml").read_text())
    config["http_options"]["host"] = "0.0.0.0"
    small = {"kv-cache-memory-bytes": "256MiB", "max-model-len": 4096}
    config["applications"][0]["args"] |= {"model": chat_model(), **small}
    config["applications"][0]["runtime_env"] = {"env_vars": {"OF_THE_USER": "kept"}}
    (site.head.home / "serve.yaml").write_text(yaml.dump(config))
    site.on_head("serve deploy ~/serve.yaml")
    wait_for(lambda: site.head.listens(8000) and site.client.call("/health").status == 200)
    assert "Paris" in answer(site.client)
    family = [process for host in (site.head, site.worker) for process in host.process.children(recursive=True)]
    replicas = wait_for(lambda: list(filter(runs_a_replica, family)))  # Ray rewrites a process's title at each call
    assert all(process.environ().get("OF_THE_USER") == "kept" for process in replicas)
    chunks = site.client.call("/v1/chat/completions", ASK | {"stream": True}).chunks
    assert "Paris" in "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert site.client.call("/v1/completions", {"prompt": ""}).status == 400
    site.admin.wait_until_quiet()
    leaver = site.client.send("/v1/completions", {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True})
    wait_for(site.admin.load)
    leaver.close()
    site.admin.wait_until_idle()

    site.on_head("serve shutdown --yes")
    wait_for(
        lambda: not any(re.match("ray::(Serve|Controller)", n) for h in (site.head, site.worker) for n in h.programs())
    )


def test_ray_down_removes_it_all(site):
    site.on_head("shoal serve --config ~/fleet.yaml")
    assert site.head.programs() and site.worker.programs()
    site.make("down")
    assert not site.head.listens(8000)
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not site.head.programs() and not site.worker.programs(), 240)
    assert (site.head.programs(), site.worker.programs()) == ([], [])
