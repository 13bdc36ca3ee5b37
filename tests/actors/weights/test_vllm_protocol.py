"""The calls that TRL, SkyRL and prime-rl make to vLLM, replayed in their order against one fleet."""

import base64
import contextlib
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import psutil
import pytest
import torch

from shoal.actors.weights.stateless.nccl import _NcclUniqueId
from tests.support.models.checkpoints import TINY_VOCAB
from tests.support.services.server import HttpTestReply, serving, wait_for
from tests.support.training import vllm_trainer as wire
from tests.support.training.weight_versions import PROMPT, generate_body, weight_versions

BUFFER_BYTES = 20_000
GENERATE = "/inference/v1/generate"
KEEP = "/pause?mode=keep&clear_cache=false"
SAMPLING = {"max_tokens": 12, "seed": 7, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def new(folder):
    return weight_versions(folder, "qwen3_moe").__next__


@pytest.fixture(scope="module")
def running(folder, new):
    flags = ["--served-model-name", "policy", "--logprobs-mode", "processed_logprobs", "--allow-path", folder]
    with serving(
        new().folder, *flags, "--api-key", "secret", "--kv-cache-memory-bytes", "48MiB", key="secret"
    ) as server:
        yield server


@pytest.fixture
def fleet(running):
    yield running
    assert running.call("/is_paused").json == {"is_paused": False}


@pytest.fixture
def trainer(fleet):
    with contextlib.closing(wire.StatelessTrainer(fleet)) as trainer:
        yield trainer


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def post(fleet, path, body=b""):
    reply = fleet.call(path, body)
    assert reply.status == 200, reply.data
    return reply.json


def rpc(method, **kwargs):
    return {"method": method, "kwargs": kwargs}


def generate(fleet, path=GENERATE, **sampling):
    return post(fleet, path, {"token_ids": PROMPT, "sampling_params": SAMPLING | sampling})["choices"][0]


def served(fleet):
    return [(entry["token_id"], entry["logprob"]) for entry in generate(fleet)["logprobs"]["content"]]


def begin_long_call(fleet, pool, tokens=400, **fields):
    """Starts a streamed call, and returns the future of its tokens and finish reason once it has its first token."""
    body = {"token_ids": PROMPT, "sampling_params": SAMPLING | {"max_tokens": tokens}, "stream": True} | fields
    connection = fleet.send(GENERATE, body)
    reply = connection.getresponse()
    first = reply.readline()

    def finish():
        with contextlib.closing(connection):
            choices = [chunk["choices"][0] for chunk in HttpTestReply(200, None, first + reply.read()).chunks]
        return [token for choice in choices for token in choice["token_ids"]], choices[-1]["finish_reason"]

    return pool.submit(finish)


def update(fleet, trainer, tensors, broadcasts, update_info=None):
    """Makes vLLM's three calls of an update, and returns the last two replies."""
    post(fleet, "/start_weight_update")
    body = {"update_info": wire.listing(tensors) if update_info is None else update_info}
    return trainer.send("/update_weights", body, broadcasts), fleet.call("/finish_weight_update", b"")


def test_trl_syncs_in_chunks_and_then_without_listing_the_tensors_again(fleet, trainer, new):
    config = fleet.call("/server_info?config_format=json").json["vllm_config"]
    assert config["weight_transfer_config"] and config["model_config"]["quantization"] is None
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert fleet.call("/get_world_size").json == {"world_size": 1}
    packing = {"packed": True, "packed_buffer_size_bytes": BUFFER_BYTES, "packed_num_buffers": 2}
    trainer.join("/init_weight_transfer_engine", trainer.init_body(**packing, use_load_plan=False, vllm_version="0.35"))
    for update_info in (None, {"names": [], "dtype_names": [], "shapes": []}):
        weights = new()
        tensors = weights.model.state_dict()
        replies = update(fleet, trainer, tensors, wire.chunks(tensors, BUFFER_BYTES), update_info)
        assert [reply.status for reply in replies] == [200, 200]
        assert post(fleet, "/reset_prefix_cache") == {"success": True}
        post(fleet, "/reset_encoder_cache")
        body = {"prompt": [PROMPT], "return_token_ids": True, "return_tokens_as_token_ids": True, "top_k": 0}
        (choice,) = post(fleet, "/v1/completions", body | SAMPLING)["choices"]
        logprobs = choice["logprobs"]
        expected = [(f"token_id:{token}", logprob) for token, logprob in weights.fresh()]
        assert list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)) == expected
    post(fleet, "/shutdown_weight_transfer_engine")
    post(fleet, "/shutdown_weight_transfer_engine")
    assert "/init_weight_transfer_engine" in fleet.call("/update_weights", {"update_info": wire.listing(tensors)}).error


def test_skyrl_syncs_whole_tensors_while_the_model_is_paused_and_half_asleep(fleet, trainer, new, pool):
    trainer.join("/init_weight_transfer_engine", trainer.init_body())
    weights = new()
    tensors = weights.model.state_dict()
    running_call = begin_long_call(fleet, pool)
    post(fleet, KEEP)
    post(fleet, "/collective_rpc", rpc("skyrl_sleep_for_weight_sync", offload_kv=True))
    post(fleet, "/collective_rpc", rpc("skyrl_wake_for_weight_sync", tags=["weights"]))
    post(fleet, "/collective_rpc", rpc("skyrl_start_weight_update", is_checkpoint_format=True))
    update_info = wire.listing(tensors) | {"packed": True, "packed_buffer_size_bytes": BUFFER_BYTES}
    call = rpc("update_weights_nccl", update_info=update_info)
    assert trainer.send("/collective_rpc", call, wire.whole_tensors(tensors, BUFFER_BYTES)).status == 200
    post(fleet, "/collective_rpc", {"method": "skyrl_finish_weight_update"})
    post(fleet, "/collective_rpc", rpc("skyrl_wake_for_weight_sync", tags=["kv_cache"]))
    post(fleet, "/reset_prefix_cache", {"reset_running_requests": True})
    assert fleet.call("/is_paused").json["is_paused"] and not running_call.done()
    post(fleet, "/resume")
    assert running_call.result()[1] == "length"
    assert served(fleet) == weights.fresh()


def test_prime_rl_syncs_from_a_folder_and_then_by_broadcast_and_a_refused_layer_changes_nothing(fleet, trainer, new):
    from_folder = new()
    post(fleet, "/prime-rl" + KEEP)
    post(fleet, "/prime-rl/update_weights", {"weight_dir": str(from_folder.folder)})
    post(fleet, "/prime-rl/resume")
    assert served(fleet) == from_folder.fresh()

    group = {"host": "127.0.0.1", "port": trainer.port, "rank_offset": 0, "inference_world_size": 1, "timeout": 1200}
    trainer.join("/init_broadcaster", group | {"quantize_in_weight_transfer": False})
    weights = new()
    tensors = weights.model.state_dict()
    spoilt = list(tensors)[8]
    for sent, status, expected in [
        (tensors | {spoilt: torch.full_like(tensors[spoilt], math.nan)}, 400, from_folder),
        (tensors, 200, weights),
    ]:
        post(fleet, KEEP)
        assert trainer.send("/update_weights", {"weight_dir": "/unused"}, wire.prime_rl_layers(sent)).status == status
        post(fleet, "/resume")
        assert served(fleet) == expected.fresh()


def test_a_group_outlives_the_controller_and_the_update_that_was_under_way_does_not(fleet, trainer, new):
    trainer.join("/init_weight_transfer_engine", trainer.init_body())
    before = served(fleet)
    weights = new()
    tensors = weights.model.state_dict()
    broadcasts = wire.one_by_one(tensors)
    post(fleet, "/start_weight_update")
    reply = trainer.post_in_background("/update_weights", {"update_info": wire.listing(tensors)})
    trainer.broadcast(broadcasts[:3])
    processes = psutil.Process(fleet.process.pid).children(recursive=True)
    next(process for process in processes if "ray::Controller" in str(process.cmdline())[:20]).kill()
    assert reply.result().status == 503
    trainer.broadcast(broadcasts[3:])
    wait_for(lambda: fleet.call("/reset_prefix_cache", b"").status == 200)
    assert fleet.call("/finish_weight_update", b"").status != 200
    assert served(fleet) == before

    assert [reply.status for reply in update(fleet, trainer, tensors, broadcasts)] == [200, 200]
    assert served(fleet) == weights.fresh()


def test_a_call_that_is_refused_spoils_its_update(fleet, trainer, new):
    trainer.join("/init_weight_transfer_engine", trainer.init_body())
    before = served(fleet)
    tensors = new().model.state_dict()
    no_handle = {"names": ["a"], "ipc_handles_pickled": base64.b64encode(pickle.dumps([{}])).decode()}
    for update_info, cause in [(no_handle, "has no handle"), ({"names": ["a"]}, "one length")]:
        post(fleet, "/start_weight_update")
        body = {"update_info": wire.listing(tensors)}
        assert trainer.send("/update_weights", body, wire.one_by_one(tensors)).status == 200
        assert cause in fleet.call("/update_weights", {"update_info": update_info}).error
        assert cause in fleet.call("/finish_weight_update", b"").error
    post(fleet, "/start_weight_update")
    assert trainer.send("/update_weights", body, wire.one_by_one(tensors)).status == 200
    assert fleet.call("/update_weights", b"{").status == fleet.call("/finish_weight_update", b"").status == 400
    assert served(fleet) == before


def test_a_trainer_that_uses_nccl_is_told_at_once_that_there_is_no_gpu(fleet, trainer):
    reply = trainer.post_in_background("/init_weight_transfer_engine", trainer.init_body())
    store = trainer.open_store()
    store.set("broadcast_from/0/0", pickle.dumps(_NcclUniqueId()))
    assert "does not run on a GPU" in reply.result().error


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/init_weight_transfer_engine", {"init_info": {"packed": True}}, "packed=False"),
        ("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1, "world_size": 2}}, "master_address"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/collective_rpc", {"method": "reload_weights"}, "no method"),
        ("/update_weights", {"weight_dir": "/"}, "--allow-path"),
        ("/pause?mode=later", b"", "mode"),
        ("/wake_up?tags=weights&tags=other", b"", "tags"),
        (GENERATE, {"token_ids": [1], "sampling_params": {"bad_words": ["a"]}}, "bad_words"),
        (GENERATE, {"token_ids": [TINY_VOCAB + 1000], "sampling_params": {}}, "token"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(fleet, path, body, cause):
    reply = fleet.call(path, body)
    assert reply.status == 400 and cause in reply.error


def test_packing_is_never_guessed(fleet, trainer):
    body = trainer.init_body(packed=True, packed_buffer_size_bytes=BUFFER_BYTES)
    assert "--trainer-vllm-version" in fleet.call("/init_weight_transfer_engine", body).error


def test_the_control_routes_are_guarded(fleet):
    paths = ["/init_weight_transfer_engine", "/update_weights", "/pause", "/sleep", "/collective_rpc"]
    paths += ["/init_broadcaster", "/skyrl/v1/load_lora_adapter", "/prime-rl/load_lora_adapter", "/prime-rl/pause"]
    for path in paths:
        assert fleet.call(path, {}, {"Authorization": "Bearer wrong"}).status == 401
        assert fleet.call(path, {}, {"Origin": "http://pages.example"}).status == 403
    trl_default = {"Host": f"0.0.0.0:{fleet.port}"}
    assert fleet.call("/reset_prefix_cache", b"", trl_default).status == 200
    assert fleet.call("/reset_prefix_cache", b"", trl_default | {"Origin": "null"}).status == 403
    assert fleet.call("/flush_cache", headers=trl_default).status == 403


def test_a_pause_waits_for_running_calls_or_aborts_them(fleet, pool):
    running_call = begin_long_call(fleet, pool)
    post(fleet, "/pause?mode=wait")
    assert running_call.result(timeout=10)[1] == "length"
    held = pool.submit(served, fleet)
    wait_for(lambda: fleet.call("/v1/loads").json["loads"][0]["num_waiting_reqs"])
    post(fleet, "/resume")
    assert held.result()

    running_call = begin_long_call(fleet, pool, request_id="mine")
    post(fleet, KEEP)
    post(fleet, "/abort_requests", {"request_ids": ["mine"]})
    assert running_call.result()[1] == "abort"
    post(fleet, "/resume")


def test_a_sleep_aborts_running_calls_and_lasts_until_every_tag_has_woken(fleet, pool):
    before = served(fleet)
    running_call = begin_long_call(fleet, pool)
    post(fleet, KEEP)
    post(fleet, "/sleep?level=2")
    assert running_call.result()[1] == "abort"
    assert post(fleet, "/wake_up?tags=weights")["status"] == "sleeping"
    assert fleet.call("/is_sleeping").json == {"is_sleeping": True}
    assert post(fleet, "/wake_up?tags=kv_cache")["status"] == "awake"
    assert served(fleet) == before


def test_generate_gives_the_sampling_mask_that_its_logprobs_are_normalized_over(fleet):
    choice = generate(fleet, top_k=3, logprobs=3, output_kind=2)
    positions = zip(choice["token_ids"], choice["logprobs"]["content"], choice["sampling_mask"], strict=True)
    for token, entry, mask in positions:
        assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
        assert sorted(top["token_id"] for top in entry["top_logprobs"]) == sorted(mask)
        assert sum(math.exp(top["logprob"]) for top in entry["top_logprobs"]) == pytest.approx(1, abs=1e-4)


def test_generate_scores_a_prompt_and_gives_skyrl_the_routed_experts(fleet):
    expected = post(fleet, "/generate", generate_body(return_routed_experts=True, logprob_start_len=0))["meta_info"]
    scored = post(fleet, GENERATE, {"token_ids": PROMPT, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 1}})
    first_entries = [entry and next(iter(entry.values()))["logprob"] for entry in scored["prompt_logprobs"]]
    assert first_entries == [logprob for logprob, *_ in expected["input_token_logprobs"]]

    packed = generate(fleet, "/skyrl/v1/generate")["routed_experts"]
    assert (packed["dtype"], packed["shape"][0]) == ("uint8", len(PROMPT) + 11)
    experts = np.frombuffer(base64.b64decode(packed["data"]), np.uint8).reshape(packed["shape"])
    assert experts.astype(np.int32).tobytes() == base64.b64decode(expected["routed_experts"])


@pytest.mark.parametrize("path", ["/skyrl/v1/load_lora_adapter", "/prime-rl/load_lora_adapter"])
def test_an_adapter_replaces_the_one_of_its_name(fleet, folder, new, path):
    model = new().model
    replies = []
    for seed in (1, 2):
        adapter = folder / f"adapter-{seed}"
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        with_adapter = peft.get_peft_model(model, config)
        with_adapter.save_pretrained(adapter)
        model = with_adapter.unload()
        assert fleet.call(path, {"lora_name": "tuned", "lora_path": str(adapter)}).status == 200
        replies.append(post(fleet, GENERATE, {"model": "tuned", "token_ids": PROMPT, "sampling_params": SAMPLING}))
    assert replies[0]["choices"][0]["logprobs"] != replies[1]["choices"][0]["logprobs"]
