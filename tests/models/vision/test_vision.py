"""Images in an engine. `test_families.py` holds each family that sees to transformers, and takes it through a fleet."""

import queue
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import save_file

import shoal
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine import encoder_cache
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.families import read_spec
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.hub import download_model
from shoal.models.loading.names import list_weight_targets
from tests.support.harness.engines import new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, async_test
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import WeightUpdateHarness
from tests.support.marks import long
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import assert_logprobs_match
from tests.support.models.images import (
    VISION_VOCAB_SIZE,
    bind_images,
    image_file_bytes,
    image_request,
    noise_image,
    user_messages,
    vision_checkpoint,
)
from tests.support.models.real import REAL_VISION_MODEL

FIRST = noise_image(96, 72)
SECOND = noise_image(96, 72, seed=1)
SMALL = {"kv_cache_memory_bytes": 8 << 20, "max_num_seqs": 4, "max_model_len": 320}


@pytest.fixture(scope="module")
def folder(seeded):
    return seeded("qwen3_vl")[0]


def scored(request):
    return replace(request, sampling=replace(request.sampling, prompt_logprobs=0))


def counting(engine):
    """Gives the list of the files that its tower is given."""
    encode = engine.runner.model.vision_tower.encode
    files = []
    engine.runner.model.vision_tower.encode = lambda data, *rest: (files.append(data), encode(data, *rest))[1]
    engine.reset()
    return files


@async_test
async def test_two_images_of_one_size_miss_each_other_in_the_cache_and_in_a_store(folder, tmp_path, patience):
    first, second = (image_request(folder, "x" * 20, picture, "y" * 25) for picture in (FIRST, SECOND))
    assert first.prompt == second.prompt
    async with LocalFleet(folder, kv_store=f"file://{tmp_path}?timeout=20") as site:
        await site.add("before")
        expected, _ = await site.ask(first)
        await site.retire("before")
        await site.add("after")
        other, cached = await site.ask(second)
        assert cached == 16 and other != expected
        assert await site.ask(first) == (expected, 96)


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_are_read_either_way_round(tmp_path, transposed):
    model = vision_checkpoint(tmp_path, "qwen3_vl_moe")
    tensors = model.state_dict()
    swapped = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name and transposed}
    save_file(tensors | swapped, tmp_path / "model.safetensors")
    request = scored(image_request(tmp_path, FIRST))
    outputs = run_requests(new_engine(tmp_path, **SMALL), request)[request.id]
    assert_logprobs_match(bind_images(model, [FIRST]), request.prompt, outputs, VISION_VOCAB_SIZE)


def test_a_chunk_may_end_anywhere_in_an_image(seeded):
    for family in ("idefics3", "qwen3_vl"):
        folder = seeded(family)[0]
        request = image_request(folder, FIRST)
        results = [
            run_requests(new_engine(folder, max_num_batched_tokens=n, **SMALL), request)[request.id]
            for n in (1, 7, 512)
        ]
        assert output_bits(results[0]) == output_bits(results[1]) == output_bits(results[2])


def test_an_image_is_encoded_once_and_not_at_all_if_its_kv_is_cached(folder, monkeypatch):
    engine = new_engine(folder, **SMALL)
    files = counting(engine)
    requests = [image_request(folder, text, FIRST, "y" * 20) for text in "abc"]
    run_requests(engine, *requests[:2])
    run_requests(engine, requests[2])
    assert len(files) == 1
    monkeypatch.setattr(encoder_cache, "CACHE_BYTES", 48 * 3 * 96 * 4)  # one image's
    run_requests(engine, image_request(folder, SECOND))
    run_requests(engine, requests[0])
    assert len(files) == 2
    run_requests(engine, image_request(folder, "d", FIRST))
    assert len(files) == 3


def test_text_goes_on_while_a_tower_works_and_its_failure_ends_only_that_request(folder):
    woken = threading.Semaphore(0)
    gate = threading.Event()
    engine = Engine(EngineConfig(model=str(folder), **SMALL), wake=woken.release)
    good, bad, dropped = (image_request(folder, noise_image(40, 40, seed)) for seed in range(3))
    encode = engine.runner.model.vision_tower.encode
    files = []

    def held(data, *rest):
        gate.wait()
        files.append(data)
        return encode(data[: 9 if data == bad.images[0].data else None], *rest)

    engine.runner.model.vision_tower.encode = held
    engine.reset()
    assert list(run_requests(engine, good, bad, dropped, Request("text", [1], SamplingParams(9)))) == ["text"]
    engine.abort_request(dropped.id)
    gate.set()
    assert all(woken.acquire(timeout=60) for _ in range(3))
    outputs = run_requests(engine)
    assert len(outputs[good.id]) == 8 and "image 1 could not be encoded" in outputs[bad.id][0].error
    assert len(files) == 2 and engine.stats().kv_usage == 0


def test_a_request_keeps_its_room_while_its_image_is_encoded_and_an_abort_stops_the_tower(folder):
    least = new_engine(folder, **SMALL).runner.kv_memory.spec.min_bytes
    engine = Engine(EngineConfig(model=str(folder), **SMALL | {"kv_cache_memory_bytes": least}), wake=int)
    encode = engine.runner.model.vision_tower.encode
    begun = threading.Event()
    gate = threading.Event()
    ends = queue.Queue()

    def held(*arguments):
        begun.set()
        gate.wait()
        with pytest.raises(CancelledError):
            encode(*arguments)
        ends.put("cancelled")

    engine.runner.model.vision_tower.encode = held
    engine.reset()
    engine.add_request(Request("text", [1] * 200, SamplingParams(50), priority=1))
    engine.step()
    request = image_request(folder, FIRST, "y" * 200)
    engine.add_request(request)
    for _ in range(20):
        engine.step()
    assert begun.wait(60) and engine.stats().preemptions == 1
    engine.abort_request(request.id)
    gate.set()
    assert ends.get(timeout=60) and len(run_requests(engine)["text"]) == 49


def test_weights_can_be_written_while_the_tower_works(folder):
    runner = new_engine(folder, cpu_threads=2, **SMALL).runner
    done = threading.Event()
    refill = runner.model.prepare_reload(Checkpoint(runner.model_config.headers), runner.model_config.headers.keys())
    file = image_file_bytes(FIRST)
    with ThreadPoolExecutor(1) as thread:
        results = [thread.submit(runner.model.vision_tower.encode, file, False, done) for _ in range(20)]
        while not results[-1].done():
            refill()
    assert (results[0].result() == results[-1].result()).all()


def test_a_trainer_may_name_only_the_decoder_and_a_config_may_leave_out_its_defaults(seeded):
    model_config = read_model_config(EngineConfig(model=str(seeded("qwen3_5")[0])))
    assert list_weight_targets(model_config)["model.norm.weight"].parts == ("model.language_model.norm.weight",)
    spec = read_spec({"model_type": "smolvlm", "text_config": {"hidden_size": 2048, "head_dim": 64}})
    assert (spec.num_query_heads, spec.num_kv_heads) == (32, 32)


@async_test
async def test_new_weights_reach_the_tower_and_empty_its_cache(folder, tmp_path):
    request = image_request(folder, noise_image(40, 40))
    async with WeightUpdateHarness(folder, tmp_path) as bench:
        run_requests(bench.engine, request)
        await bench.push(vision_checkpoint(tmp_path / "new", "qwen3_vl", seed=1))
        assert output_bits(run_requests(bench.engine, request)[request.id]) == output_bits(
            run_requests(new_engine(tmp_path / "new"), request)[request.id]
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", [ReferenceBackend, TritonBackend])
def test_other_devices_run_the_tower_in_plain_torch(seeded, backend):
    folder, model = seeded("qwen3_vl")
    picture = noise_image(36, 24)
    request = scored(image_request(folder, picture))
    request = replace(request, sampling=replace(request.sampling, max_tokens=2))
    outputs = run_requests(new_engine(folder, backend(torch.float32, "cpu"), **SMALL), request)[request.id]
    assert_logprobs_match(bind_images(model, [picture]), request.prompt, outputs, VISION_VOCAB_SIZE)


def test_an_adapter_in_a_pipeline_and_none_on_the_tower(seeded, tmp_path):
    folder, model = seeded("qwen3_vl")
    oracle = make_peft_model(model, tmp_path / "good", target_modules=["q_proj", "down_proj"])
    with RankProcesses(folder, pipeline_parallel_size=2, max_num_batched_tokens=30, **SMALL) as ranks:
        (adapter,) = load_adapters(ranks, store_adapter(tmp_path / "good", folder))
        request = replace(scored(image_request(folder, FIRST)), adapter=adapter)
        assert_logprobs_match(
            bind_images(oracle, [FIRST]), request.prompt, ranks.run(request)[request.id], VISION_VOCAB_SIZE
        )
    make_peft_model(model, tmp_path / "bad", target_modules=["qkv"])
    with pytest.raises(StartupError, match="a vision tower cannot be adapted"):
        store_adapter(tmp_path / "bad", folder)


def drawn(shape, colour):
    picture = Image.new("RGB", (500, 120), "white")
    getattr(ImageDraw.Draw(picture), shape)((200, 10, 300, 110), fill=colour)
    return picture


@pytest.mark.parametrize("splits", [False, long(True)])
def test_the_real_smolvlm_describes_pictures_as_under_transformers(splits):
    pictures = [drawn("ellipse", "red"), drawn("rectangle", "blue")][: 2 - splits]
    question = "What shape and colour do you see?"
    folder = download_model(REAL_VISION_MODEL)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    parts = [*[{"type": "image"}] * len(pictures), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    given = processor(text=text, images=pictures, do_image_splitting=splits, return_tensors="pt")
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = oracle.generate(**given, max_new_tokens=16, do_sample=False)[0].tolist()
    messages = user_messages(*pictures, question, detail="high" if splits else "low")
    (reply,) = shoal.LLM(REAL_VISION_MODEL, dtype="float32").chat(messages, max_tokens=16, temperature=0)
    print(reply.text)
    assert reply.prompt_token_ids + reply.token_ids == expected
    assert "red" in reply.text.lower() or not splits
