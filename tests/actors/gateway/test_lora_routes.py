"""Adapters in a running fleet, over HTTP."""

import asyncio
import json
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

import shoal
from shoal.models.lora.peft import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE
from tests.support.models.adapters import make_peft_model, randomize_lora
from tests.support.models.checkpoints import TINY_VOCAB, oracle_logprobs, tiny_checkpoint
from tests.support.services.server import wait_for

PROMPT = list(range(40, 80))
ASK = {"prompt": PROMPT, "max_tokens": 6, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def pair(seeded, tmp_path_factory):
    """Two adapters' folders, each with its oracle."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    return [(folder, make_peft_model(seeded("llama")[1], folder, seed=seed)) for seed, folder in enumerate(folders)]


@pytest.fixture
def trainer(server):
    """Afterwards, no adapter is left."""
    client = shoal.Client(f"127.0.0.1:{server.port}", model="tiny", api_key=server.key)
    yield client
    for name in listed(server):
        client.unload_adapter(name)


def listed(server):
    return {entry["id"]: entry for entry in server.call("/v1/models").json["data"] if "parent" in entry}


def load(server, name, folder, route="/v1/load_lora_adapter", **fields):
    return server.call(route, {"model": "tiny", "lora_name": name, "lora_path": str(folder)} | fields)


def outcome(choices):
    pairs = (zip(c["token_ids"], c["logprobs"]["token_logprobs"], strict=True) for c in choices if c["logprobs"])
    return [pair for chunk in pairs for pair in chunk]


def complete(server, model, **fields):
    reply = server.call("/v1/completions", ASK | {"model": model} | fields)
    assert reply.status == 200 and reply.json["model"] == model, reply.data
    return outcome(reply.json["choices"][:1])


def is_of(oracle, made):
    expected = oracle_logprobs(oracle, PROMPT + [token for token, _ in made], TINY_VOCAB)[-len(made) :]
    return [logprob for _, logprob in made] == pytest.approx(expected.tolist(), abs=1e-3)


def begin(server, model, tokens):
    """The result reads the stream to its end."""
    reply = server.send("/v1/completions", ASK | {"model": model, "max_tokens": tokens, "stream": True}).getresponse()
    first = reply.readline()
    return lambda: outcome(
        json.loads(line[6:])["choices"][0] for line in (first + reply.read()).splitlines() if b"{" in line
    )


def test_load_use_replace_and_unload(server, trainer, pair):
    (first, first_oracle), (second, second_oracle) = pair
    assert load(server, "team/a", first).data.startswith(b"Success")
    assert listed(server)["team/a"]["parent"] == server.client().models.retrieve("team/a").parent == "tiny"
    assert is_of(first_oracle, complete(server, "team/a")) and not is_of(first_oracle, complete(server, "tiny"))
    chat = server.client().chat.completions.create(model="team/a", messages=[{"role": "user", "content": "a"}], n=16)
    assert (chat.model, len(chat.choices)) == ("team/a", 16)

    assert "load_inplace" in load(server, "team/a", second).error
    assert load(server, "team/a", second, load_inplace=True).status == 200
    again = server.call("/v1/completions", ASK | {"model": "team/a"}).json
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert is_of(second_oracle, outcome(again["choices"]))

    begin(server, "team/a", 150)  # and is dropped
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "team/a"}).status == 200
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "team/a"}).status == 404
    assert server.call("/v1/completions", ASK | {"model": "team/a"}).status == 404


def test_a_request_ends_on_the_adapter_that_it_began_with(server, trainer, pair):
    (first, _), (second, second_oracle) = pair
    trainer.update_adapter("a", first)
    quiet = complete(server, "a", max_tokens=150)
    with ThreadPoolExecutor() as pool:
        trainer.pause("retract")
        try:
            held = pool.submit(complete, server, "a", max_tokens=150)
            wait_for(lambda: server.call("/v1/loads?model=tiny").json["loads"][0]["num_waiting_reqs"])
            trainer.update_adapter("a", second)
            newer = pool.submit(complete, server, "a")
            wait_for(lambda: server.call("/v1/loads?model=tiny").json["loads"][0]["num_waiting_reqs"] == 2)
            trainer.unload_adapter("a")
        finally:
            trainer.resume()
        assert held.result() == quiet and is_of(second_oracle, newer.result())


def test_sglangs_routes_and_generate(server, trainer, pair):
    loaded = load(server, "a", pair[0][0], "/load_lora_adapter", pinned=True).json
    assert loaded["success"] and loaded["loaded_adapters"] == {"a": str(pair[0][0])}
    wait_for(lambda: server.replicas("tiny")[0]["adapters"] == ["a"])
    wait_for(lambda: server.metric("vllm:lora_requests_info", 0, max_lora="16", running_lora_adapters=""))

    body = {
        "model": "tiny",
        "input_ids": [PROMPT] * 2,
        "return_logprob": True,
        "sampling_params": {"max_new_tokens": 4},
    }
    ours, plain = (result["meta_info"] for result in server.call("/generate", body | {"lora_path": ["a", None]}).json)
    assert is_of(pair[0][1], [(token, logprob) for logprob, token, _ in ours["output_token_logprobs"]])
    assert ours["adapter_id"] == loaded["adapter_id"] and "adapter_id" not in plain
    assert server.call("/generate", body | {"lora_path": "b"}).status == 400
    assert (
        server.call("/generate", {"text": "a", "lora_path": "a"}).json["meta_info"]["adapter_id"] == ours["adapter_id"]
    )
    assert complete(server, "tiny:a") == complete(server, "tiny", lora_path="a") == complete(server, "a")
    refused = server.call("/admin/configure", {"model": "tiny", "settings": {"max-loras": 0}})
    assert refused.status == 400 and b"unloaded first" in refused.data
    assert server.call("/unload_lora_adapter", {"lora_name": "a"}).json["loaded_adapters"] == {}
    refused = server.call("/unload_lora_adapter", {"lora_name": "a"})
    assert (refused.status, refused.json["success"]) == (400, False) and "no adapter" in refused.json["error_message"]


def test_a_trainer_pushes_its_peft_model(server, trainer, seeded):
    model = make_peft_model(seeded("llama")[1], target_modules=["q_proj", "down_proj", "embed_tokens"], use_rslora=True)
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"]))
    ids = set()
    for step in range(2):
        randomize_lora(model, step)
        ids.add(adapter := trainer.update_adapter("policy", model))
        (rollout,) = trainer.generate(PROMPT, lora_path="policy", max_tokens=5, ignore_eos=True)
        assert rollout.adapter_id == adapter and is_of(
            model, list(zip(rollout.token_ids, rollout.logprobs, strict=True))
        )
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
    config = model.peft_config["default"]
    later = shoal.AsyncClient(f"127.0.0.1:{server.port}", model="tiny", api_key=server.key)
    assert asyncio.run(later.update_adapter("policy", tensors, config=config)) == adapter and len(ids) == 2
    with pytest.raises(shoal.ClientError, match="DoRA"):
        trainer.update_adapter("policy", make_peft_model(seeded("llama")[1], use_dora=True))
    with pytest.raises(TypeError, match="a PEFT model"):
        trainer.update_adapter("policy", seeded("llama")[1])


def test_what_is_refused_changes_nothing(server, trainer, pair, tmp_path):
    trainer.update_adapter("a", pair[0][0])
    before = listed(server), complete(server, "a")
    torn, stray, linked = (shutil.copytree(pair[1][0], tmp_path / name) for name in ("torn", "stray", "linked"))
    os.truncate(torn / PEFT_WEIGHTS_FILE, 5000)
    (stray / PEFT_WEIGHTS_FILE).write_bytes(
        (stray / PEFT_WEIGHTS_FILE).read_bytes().replace(b"self_attn", b"self_attm")
    )
    (linked / PEFT_CONFIG_FILE).unlink()
    (linked / PEFT_CONFIG_FILE).symlink_to(__file__)
    make_peft_model(tiny_checkpoint(tmp_path / "wider", hidden_size=144), other := tmp_path / "other")
    causes = {torn: "torn", stray: "matches no layer", other: "another model", linked: "--allow-path"}
    for folder, cause in (causes | {os.path.dirname(__file__): "--allow-path", tmp_path / "none": "no folder"}).items():
        reply = load(server, "a", folder, load_inplace=True)
        assert reply.status == 400 and cause in reply.error
    for name, model in (("smol", "tiny"), ("tiny", "tiny"), ("a", "smol"), ("a\n", "tiny"), ("b", None)):
        assert load(server, name, pair[1][0], model=model).status == 400
    push = "/load_lora_adapter_from_tensors"
    assert "pickle" in server.call(push, {"lora_name": "b", "serialized_tensors": "gASV"}).error
    assert (
        PEFT_CONFIG_FILE
        in server.call(f"{push}?model=tiny&lora_name=b", (pair[1][0] / PEFT_WEIGHTS_FILE).read_bytes()).error
    )
    assert "load_lora" in server.call("/admin/configure", {"model": "tiny", "settings": {"lora-modules": "b=/"}}).error
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "a"}, {"Origin": "http://elsewhere"}).status == 403
    assert (listed(server), complete(server, "a")) == before


def test_pins_leave_room_for_one_more(server, trainer, seeded):
    model = make_peft_model(seeded("llama")[1], target_modules=["v_proj"])
    for number in range(16):
        randomize_lora(model, number)
        trainer.update_adapter(str(number), model, pinned=True)
    randomize_lora(model, 16)
    with pytest.raises(shoal.ClientError, match="unpin one"):
        trainer.update_adapter("free", model)
    trainer.update_adapter("0", model)  # and stays pinned
    randomize_lora(model, 17)
    trainer.update_adapter("0", model, pinned=False)
    assert is_of(model, complete(server, "0"))


@pytest.mark.long
def test_five_hundred_adapters_with_room_for_sixteen(server, trainer, seeded):
    model = make_peft_model(seeded("llama")[1], target_modules=["v_proj"])
    tensors = peft.get_peft_model_state_dict(model)
    config = model.peft_config["default"]
    names = map(str, range(500))

    def push(name, version=0):
        own = {key: tensor * (1 + int(name) / 100 + version) for key, tensor in tensors.items()}
        return trainer.update_adapter(name, own, config=config)

    def ask(seed):
        rng = random.Random(seed)
        seen = []
        while not done.is_set():
            (rollout,) = trainer.generate(PROMPT, lora_path=str(rng.randrange(500)), max_tokens=4, temperature=0)
            seen.append((rollout.adapter_id, tuple(rollout.logprobs)))
        return seen

    done = threading.Event()
    loads = server.replicas("tiny")[0]["adapter_loads"]
    with ThreadPoolExecutor(24) as pool:
        ids = set(pool.map(push, names))
        asking = [pool.submit(ask, seed % 12) for seed in range(24)]
        try:
            for version in range(1, 20):
                ids.add(push(str(version), 10 * version))
                assert len(server.replicas("tiny")[0]["adapters"]) <= 16
            wait_for(lambda: server.replicas("tiny")[0]["adapter_loads"] > loads + 200)
        finally:
            done.set()
        seen = {pair for future in asking for pair in future.result()}
    assert len(ids) == 519 and {adapter for adapter, _ in seen} <= ids
    assert len(seen) == len(dict(seen)) == len({logprobs for _, logprobs in seen}) > 100


@pytest.mark.long
def test_adapters_reach_every_replica_and_outlast_replicas_controllers_and_clusters(nodes, seeded, pair, tmp_path):
    (folder, base) = seeded("llama")
    state = tmp_path / "state"
    flags = ["--tensor-parallel-size", 2, "--state-dir", state, "--lora-modules", f"given={pair[0][0]}"]
    with nodes.serving(folder, *flags, "--served-model-name", "m") as server:
        trainer = shoal.Client(f"127.0.0.1:{server.port}")
        trainer.update_adapter("pushed", pair[1][1])
        assert is_of(pair[0][1], complete(server, "given"))
        quiet = complete(server, "pushed", max_tokens=200)
        (first,) = server.replicas()

        (nodes.plugin / "slow").touch()
        try:
            rest = begin(server, "pushed", 200)
            trainer.update_adapter("pushed", pair[0][1])
            os.kill(first["pids"][1], signal.SIGKILL)
        finally:
            (nodes.plugin / "slow").unlink()
        assert rest() == quiet and server.replicas()[0]["id"] != first["id"]

        nodes.kill_controller()
        wait_for(lambda: server.call("/admin/status").status == 200)
        trainer.update_adapter("third", pair[1][1])
        assert complete(server, "third", max_tokens=200) == quiet
        trainer.unload_adapter("third")

        trainer.update_weights({"model.norm.weight": base.model.norm.weight * 2})
        assert not is_of(pair[0][1], updated := complete(server, "pushed")) and updated != complete(server, "m")
        wait_for(lambda: len(list(state.glob("adapters/*/*.safetensors"))) == 1)
    with nodes.serving(folder, "--tensor-parallel-size", 2, "--state-dir", state, "--served-model-name", "m") as server:
        assert list(listed(server)) == ["pushed"] and complete(server, "pushed") == updated
