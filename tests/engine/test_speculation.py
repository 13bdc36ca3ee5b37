"""With any drafter the output is that of none. And since a broken drafter would pass that, each is held to its
definition too."""

import json
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import shoal
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.cache import hybrid
from shoal.engine.request import Request, SamplingParams
from shoal.engine.sequence import Sequence
from shoal.engine.speculation.cost_model import StepCostModel
from shoal.engine.speculation.drafter import DraftToken
from shoal.engine.speculation.ngram import NgramDrafter
from shoal.models.config import read_model_config
from shoal.models.speculation.config import read_draft_config
from shoal.ops.seeded.draft_heads import save_gemma4_assistant
from shoal.ops.seeded.shapes import GEMMA4_E2B
from tests.support.harness.engines import PaddedCpuBackend, new_engine, output_bits, run_requests
from tests.support.harness.local_fleet import LocalFleet, async_test, finish_streams, start_streams
from tests.support.harness.rank_processes import RankProcesses
from tests.support.harness.weight_updates import WeightUpdateHarness
from tests.support.marks import long
from tests.support.models import draft_heads
from tests.support.models.adapters import load_adapters, make_peft_model, store_adapter
from tests.support.models.checkpoints import EOS, TINY_VOCAB, edit_json, tiny_checkpoint
from tests.support.models.images import image_request, noise_image

PROMPT = random.Random(0).choices(range(256), k=75)
GREEDY = Request("greedy", PROMPT, SamplingParams(40, temperature=0, logprobs=2))
SAMPLED = Request("sampled", PROMPT[:50], SamplingParams(40, seed=1, top_k=30, logprobs=1, frequency_penalty=0.3))
# A seeded model has little to say twice, and a seeded head is rarely right. Among few tokens both happen.
NARROW = Request("narrow", PROMPT, SamplingParams(60, seed=2, logprobs=0, logit_bias={7: 30, 9: 30}))
REQUESTS = [GREEDY, SAMPLED, NARROW]
ROOMY = {"max_model_len": 336, "max_num_seqs": 16, "kv_cache_memory_bytes": 16 << 20}
FIXED = ROOMY | {"speculative_length": "fixed", "num_speculative_tokens": 3}
HEADS = {
    "eagle": "llama",
    "eagle3": "llama",
    "mtp deepseek": "deepseek_v3",
    "mtp qwen": "qwen3_next",
    "mtp mimo": "mimo",
    "mtp glm": "glm_moe_dsa",
    "mtp nemotron": "nemotron_3",
    "mtp minimax": "minimax_m3",
    "assistant": "gemma4_text",
    "assistant e2b": "gemma4_text",
}
TARGET_SHAPES = {
    "eagle3": {"num_hidden_layers": 8},
    "assistant e2b": GEMMA4_E2B | {"vocab_size": 336, "vocab_size_per_layer_input": 336},
}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 12}


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    made = {}

    def make(name):
        if name not in made:
            root = tmp_path_factory.mktemp("drafter")
            folder, shape = root / "target", TARGET_SHAPES.get(name, {})
            target = tiny_checkpoint(folder, HEADS.get(name, "llama"), **shape).requires_grad_(False)
            flag, definition = {"ngram": "ngram", "model": str(folder)}.get(name, str(root / "head")), None
            if name.startswith("mtp"):
                flag, definition = "mtp", draft_heads.add_mtp_head(target, folder)
            elif name.startswith("assistant"):
                definition = save_gemma4_assistant(target, root / "head", **CLUSTERS if "e2b" in name else {})
            elif name in HEADS:
                definition = (draft_heads.save_eagle if name == "eagle" else draft_heads.save_eagle3_with_reference)(
                    target, root / "head"
                )
            quiet = {key: output_bits(own) for key, own in run_requests(new_engine(folder, **ROOMY), *REQUESTS).items()}
            made[name] = SimpleNamespace(folder=folder, flag=flag, definition=definition, quiet=quiet, target=target)
        return made[name]

    return make


def all_bits(outputs):
    return {name: output_bits(own) for name, own in outputs.items()}


@pytest.mark.parametrize("loop", ["plain", "overlapped and padded"])
@pytest.mark.parametrize("name", ["ngram", "model", *HEADS])
def test_greedy_and_sampled_outputs_are_those_of_no_drafter(drafters, name, loop):
    own, backend = drafters(name), None if loop == "plain" else PaddedCpuBackend(torch.float32)
    engine = new_engine(own.folder, backend, speculative=own.flag, max_num_batched_tokens=50, **FIXED)
    for _ in ("cold", "warm"):
        assert all_bits(run_requests(engine, *REQUESTS)) == own.quiet
    drafts = engine.stats().drafts
    assert drafts.num_accepted_tokens > 10 and engine.stats().kv_usage == 0
    if name == "model":  # it is the model itself, with the same noise and penalties
        assert drafts.num_accepted_tokens == drafts.num_draft_tokens > 180


@pytest.mark.parametrize("name", HEADS)
def test_a_head_drafts_as_its_definition_does_also_on_a_prefix_that_it_has_seen(drafters, name, monkeypatch):
    own, seen, rows = drafters(name), [], []
    engine = new_engine(own.folder, speculative=own.flag, max_num_batched_tokens=50, **FIXED)
    drafter = engine.runner.drafter
    sample, note = drafter._sample, drafter._record_progress

    def spy(tips, logits):
        (tip,) = tips
        seen.append((tip.tokens.tolist(), len((tip.draft.parent or tip).tokens), logits[0].clone()))
        return sample(tips, logits)

    monkeypatch.setattr(drafter, "_sample", spy)
    monkeypatch.setattr(drafter, "_record_progress", lambda tip, span: (rows.append(span), note(tip, span)))
    for _ in ("cold", "warm"):
        rows.clear()
        run_requests(engine, replace(NARROW, sampling=replace(NARROW.sampling, max_tokens=12)))
    assert len(seen) > 15 and rows[0].start == (len(PROMPT) - 1 if name.startswith("assistant") else 64)
    for tokens, real, logits in seen:
        if len(tokens) > real and not real % engine.cache.page_size:
            continue  # a cached page may give the head the target's hidden state in place of its own prediction
        torch.testing.assert_close(logits, own.definition(tokens[:real], tokens[real:])[:TINY_VOCAB], atol=2e-3, rtol=0)


def test_an_assistant_reads_a_quantized_cache(drafters):
    own = drafters("assistant")
    plain, drafting = (
        new_engine(own.folder, kv_cache_dtype="int8", quantization="int8", **settings)
        for settings in (ROOMY, FIXED | {"speculative": own.flag})
    )
    assert all_bits(run_requests(drafting, NARROW)) == all_bits(run_requests(plain, NARROW))
    assert drafting.stats().drafts.num_accepted_tokens > 10


def test_an_assistant_that_cannot_read_the_models_kv_is_refused(drafters, seeded):
    flag = drafters("assistant").flag
    for folder, settings, cause in [
        (drafters("assistant").folder, {"tensor_parallel_size": 2}, "no tensor or pipeline parallelism"),
        (drafters("assistant e2b").folder, {}, "with 331 tokens"),
        (seeded("gemma4_text", sliding_window=20)[0], {}, "KV heads of the assistant's layer 0"),
    ]:
        config = EngineConfig(model=str(folder), speculative=flag, **settings)
        with pytest.raises(StartupError, match=cause):
            read_draft_config(config, read_model_config(config))


def test_minimax_m3s_head_is_found_beside_a_vision_tower(drafters, seeded, tmp_path):
    path = shutil.copytree(seeded("minimax_m3_vl")[0], tmp_path / "copy") / "model.safetensors"
    stored = load_file(drafters("mtp minimax").folder / "model.safetensors")
    save_file(load_file(path) | {f"language_model.{name}": stored[name] for name in stored if ".mtp." in name}, path)
    engine = new_engine(path.parent, speculative="mtp", **FIXED)
    assert all_bits(run_requests(engine, NARROW)) == all_bits(run_requests(new_engine(path.parent, **ROOMY), NARROW))
    assert engine.stats().drafts.num_accepted_tokens > 10


@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", "qwen3_next", "falcon_h1", "deepseek_v32", "qwen3_vl", "olmoe"]
)
def test_every_kind_of_model_takes_right_and_wrong_draft_tokens(seeded, family):
    folder, requests = seeded(family)[0], list(REQUESTS)
    if family == "qwen3_vl":
        chat = image_request(folder, "a", noise_image(60, 40))
        requests.append(replace(NARROW, id="seeing", prompt=chat.prompt, images=chat.images))
    if family == "gpt_oss":
        requests.append(replace(NARROW, id="experts", sampling=replace(NARROW.sampling, return_routed_experts=True)))
    engine = new_engine(folder, speculative=str(seeded("gemma3_text")[0]), **FIXED)
    assert all_bits(run_requests(engine, *requests)) == all_bits(run_requests(new_engine(folder, **ROOMY), *requests))
    assert engine.stats().drafts.num_draft_tokens > engine.stats().drafts.num_accepted_tokens > 10


@pytest.mark.parametrize("length", [29, 30, 31, 32])
def test_a_state_that_is_cached_while_drafting_is_the_right_one(seeded, monkeypatch, length):
    monkeypatch.setattr(hybrid, "CHECKPOINT_INTERVAL_TOKENS", 32)
    prompt, results = [*PROMPT[: length - 12], *[7] * 12], []
    for settings in (ROOMY, FIXED | {"speculative": "ngram"}):
        engine = new_engine(seeded("falcon_h1")[0], **settings)
        run_requests(engine, Request("first", prompt, SamplingParams(40, logit_bias={7: 100})))
        later = run_requests(engine, Request("later", [*prompt, *[7] * 5, 1], GREEDY.sampling))["later"]
        results.append((later[0].prefill.cached_tokens, output_bits(later)))
    assert results[0] == results[1] and results[0][0] == 32


def test_a_head_sees_nothing_of_an_earlier_owner_in_pages_that_came_from_outside(drafters):
    engine = new_engine((own := drafters("eagle3")).folder, speculative=own.flag, **FIXED)
    run_requests(engine, GREEDY)
    features, cache = engine.runner.drafter.draft_model.paged_tensors()[-1], engine.cache
    pages = [page for _ in range(12) for page in cache.allocate_for_transfer(cache.num_pages)]
    used = [page for page in pages if features[page].any()]
    run_requests(engine, Request("any", [1], SamplingParams(1)))
    assert len(used) > 5 and not features[pages].any()


@pytest.mark.parametrize("name", ["model", "eagle3", "mtp qwen", "assistant"])
def test_a_warmup_runs_the_drafter_and_times_a_step_and_leaves_no_trace(drafters, name):
    class WarmingUpBackend(PaddedCpuBackend):
        def kv_room(self, warm_up):
            warm_up()
            return super().kv_room(warm_up)

    own = drafters(name)
    engine, plain = (
        new_engine(own.folder, kind(torch.float32), speculative=own.flag, **FIXED)
        for kind in (WarmingUpBackend, PaddedCpuBackend)
    )
    assert engine.speculator._costs.step_seconds(0) > plain.speculator._costs.step_seconds(0) == 0
    assert all_bits(run_requests(engine, *REQUESTS)) == all_bits(run_requests(plain, *REQUESTS))
    assert engine.stats().drafts == plain.stats().drafts


@pytest.mark.parametrize("overlap", [False, True])
def test_with_a_grammar_an_adapter_quantization_and_a_stop_string(drafters, tmp_path, overlap):
    own = drafters("model")
    make_peft_model(own.target, tmp_path, spread=0.03)
    schema = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 6, "maxItems": 9}
    formatted = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    asked = [formatted | {"min_tokens": 60}, formatted | {"stop": "th"}, {"repetition_penalty": 1.3, "n": 2}]

    def answers(**settings):
        llm = shoal.LLM(own.folder, quantization="int8", kv_cache_dtype="int8", async_scheduling=overlap, **settings)
        options = {"adapter": tmp_path, "max_tokens": 150, "seed": 3, "logprobs": 2}
        return [llm.generate("Where?", **options, **more) for more in asked], llm._engine.stats().drafts

    (plain, _), (drafted, drafts) = answers(**ROOMY), answers(speculative=own.flag, **FIXED)
    assert drafted == plain and len(json.loads(plain[0][0].text)) >= 6
    assert drafts.num_draft_tokens > drafts.num_accepted_tokens > 50


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("eagle3", {"pipeline_parallel_size": 2}),
        ("mtp deepseek", {"tensor_parallel_size": 2}),
        long("mtp qwen", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_on_two_ranks(drafters, tmp_path, name, layout):
    own, results = drafters(name), []
    make_peft_model(own.target, tmp_path, target_modules=["o_proj"])
    for settings in (ROOMY, FIXED | {"speculative": own.flag}):
        with RankProcesses(own.folder, **settings, **layout) as ranks:
            (adapter,) = load_adapters(ranks, store_adapter(tmp_path, own.folder))
            results.append(all_bits(ranks.run(*REQUESTS, replace(NARROW, id="adapted", adapter=adapter))))
            accepted = sum(stats.drafts.num_accepted_tokens for stats in ranks.call("stats"))
    assert results[0] == results[1] and accepted > 10


@pytest.mark.parametrize("name", ["model", "mtp qwen"])
@async_test
async def test_a_store_and_a_failover(drafters, tmp_path, patience, name):
    own = drafters(name)
    async with LocalFleet(own.folder, kv_store=f"file://{tmp_path}?timeout=20", speculative=own.flag, **FIXED) as site:
        await site.add("first")
        await site.ask(NARROW)
        await site.retire("first")
        doomed = await site.add("second")
        assert await site.ask(NARROW) == (own.quiet["narrow"], 64)
        await site.add("third")
        streams = await start_streams(site, [NARROW])
        doomed.stop()
        assert await finish_streams(site, streams) == [own.quiet["narrow"]]


@async_test
async def test_an_update_reaches_the_models_own_head_or_leaves_it_and_a_sleep_keeps_it(drafters, tmp_path):
    new = tiny_checkpoint(tmp_path / "new", "deepseek_v3", seed=1)
    async with WeightUpdateHarness(drafters("mtp deepseek").folder, tmp_path, speculative="mtp", **FIXED) as bench:
        staging = bench.weight_store.open_staging(bench.config, bench.model_config)
        await bench.weight_store.add_folder(
            staging, bench.model_config, str(tmp_path / "new"), [str(tmp_path)], lambda: None
        )
        manifest = await bench.weight_store.seal(staging, bench.weight_store.tensors(bench.weight_store.state.current))
        assert "model.layers.3.eh_proj.weight" in bench.weight_store.manifest(manifest).tensors

        draft_heads.add_mtp_head(new, tmp_path / "new")
        await bench.push(load_file(tmp_path / "new/model.safetensors"))
        fresh = new_engine(tmp_path / "new", speculative="mtp", **FIXED)
        for _ in ("awake", "woken"):
            before = bench.engine.stats().drafts.num_accepted_tokens, fresh.stats().drafts.num_accepted_tokens
            assert all_bits(run_requests(bench.engine, *REQUESTS)) == all_bits(run_requests(fresh, *REQUESTS))
            assert (
                bench.engine.stats().drafts.num_accepted_tokens - before[0]
                == fresh.stats().drafts.num_accepted_tokens - before[1]
                > 10
            )
            await bench.apply_state(asleep=frozenset({"weights", "kv_cache"}))
            await bench.apply_state(asleep=frozenset())
            fresh.reset()


def test_ngram_takes_the_longest_and_latest_match_and_its_siblings_under_one_salt():
    def sequence(prompt, output=(), salt=""):
        return Sequence(Request("", prompt, output=list(output), cache_salt=salt), 999)

    drafter, prompt = NgramDrafter(), [1, 2, 3, 4, 9, 2, 3, 5, 8, 2, 3, 6]
    endings = {(2, 3): DraftToken(6, 0), (1, 2, 3): DraftToken(4, 1), (1, 2, 3, 4, 9): DraftToken(2, 2), (7, 3): None}
    for ending, draft_token in endings.items():
        assert NgramDrafter().propose([sequence(prompt, ending)]) == [draft_token]
    assert drafter.propose([sequence([256, 512, 0, 5, 1, 2])]) == [None]  # its last bytes recur, across tokens
    ahead, behind, stranger = (
        sequence(prompt, [20, 21, 22]),
        sequence(prompt, [20, 21]),
        sequence(prompt, [20, 21], "s"),
    )
    assert drafter.propose([ahead, behind, stranger]) == [None, DraftToken(22, 3), None]


@pytest.mark.parametrize("name", ["ngram", "model"])
def test_the_length_follows_acceptance_and_load_down_to_zero(drafters, name):
    own = drafters(name)

    def drafts(sampling, streams):
        engine = new_engine(own.folder, speculative=own.flag, **ROOMY | {"max_num_seqs": 256})
        costs = engine.speculator._costs = StepCostModel(0)
        costs.record_step(1, 1, 0.01), costs.record_step(500, 1, 0.5)  # memory takes as long as ten rows
        costs.record_step = lambda *_: None
        if name == "model":
            engine.runner.drafter.relative_cost = 0.3
            if len(sampling.logit_bias) > 1:
                engine.runner.drafter.draft_model._model.embedding_and_head.norm.weight.neg_()
        run_requests(engine, *(Request(str(n), PROMPT[:9], replace(sampling, seed=n)) for n in range(streams)))
        return engine.stats().drafts

    easy = SamplingParams(100, logit_bias={7: 30})
    hard = replace(easy, logit_bias=dict.fromkeys(range(100, 200), 30))
    assert drafts(easy, 1).num_draft_tokens / drafts(easy, 1).num_drafts > 4
    assert drafts(hard, 1).num_draft_tokens < 60
    assert drafts(replace(easy, max_tokens=20), 120).num_draft_tokens == 0


def test_a_stop_token_or_the_limit_among_the_draft_tokens(drafters):
    own = drafters("model")
    tokens = [token for token, _, _ in own.quiet["greedy"]]
    engine = new_engine(own.folder, speculative=own.flag, **FIXED)
    for count in range(1, 8):
        stopped = replace(GREEDY.sampling, stop_token_ids=frozenset({tokens[count - 1], EOS}))
        for sampling, expected in (
            (stopped, tokens.index(tokens[count - 1]) + 1),
            (SamplingParams(count, temperature=0), count),
        ):
            assert [one.token for one in run_requests(engine, replace(GREEDY, sampling=sampling))["greedy"]] == tokens[
                :expected
            ]


def test_what_cannot_draft_is_refused(drafters, seeded, real_folder, tiny_folder, tmp_path):
    torn = shutil.copytree(drafters("eagle").flag, tmp_path / "torn")
    torch.save({"fc.weight": SimpleNamespace()}, torn / "pytorch_model.bin")
    wide = shutil.copytree(drafters("eagle").flag, tmp_path / "wide")
    edit_json(wide / "config.json", hidden_size=192)

    def varied(**changes):
        edit_json(
            shutil.copytree(drafters("eagle3").flag, folder := tmp_path / min(changes)) / "config.json", **changes
        )
        return str(folder)

    taps = "eagle_aux_hidden_state_layer_ids"
    inputs, outputs = varied(**{taps: [0, 2, 6]}), varied(eagle_config={taps: [0, 2, 6]})
    target = read_model_config(EngineConfig(model=str(drafters("eagle3").folder)))
    assert [
        read_draft_config(EngineConfig(model="", speculative=own), target).aux_layers for own in (inputs, outputs)
    ] == [
        (0, 2, 6),
        (1, 3, 7),
    ]
    for flag, settings, cause in [
        (inputs, {}, "needs three of the model's 3"),
        (varied(norm_before_residual=True), {}, "norm_before_residual set to True"),
        (varied(any=0, eagle_config={taps: 3}), {}, "a list of three"),
        ("mtp", {}, "no multi-token head"),
        (str(tmp_path / "absent"), {}, "there is no folder"),
        (str(real_folder), {}, "its tokenizer is not the model's"),
        (str(seeded("falcon_h1")[0]), {}, "no recurrent layers"),
        (str(torn), {}, "holds more than tensors"),
        (str(wide), {}, "the head has width 192"),
        (drafters("eagle3").flag, {"convert": "embed"}, "makes vectors"),
    ]:
        with pytest.raises(StartupError, match=cause):
            new_engine(tiny_folder, speculative=flag, **settings)
    with pytest.raises(StartupError, match="need speculative"):
        shoal.LLM(tiny_folder, num_speculative_tokens=2)
