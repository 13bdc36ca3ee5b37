"""Embeddings and heads, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

import shoal
from shoal.configs.errors import StartupError
from shoal.engine.request import PoolingParams, Request
from shoal.kernels.cpu import native
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.loading.hub import download_model
from shoal.ops.seeded.shapes import TINY_TEMPLATE
from tests.support.fakes.fake_cuda_graphs import FakeGraphBackend
from tests.support.harness.engines import PaddedCpuBackend, new_engine, run_requests
from tests.support.harness.rank_processes import RankProcesses
from tests.support.models.adapters import make_peft_model
from tests.support.models.checkpoints import PROSE, edit_json, tiny_checkpoint
from tests.support.models.real import REAL_EMBEDDER, REAL_RERANKER

PROMPTS = [[(7 * i + n) % 250 + 2 for i in range(n)] for n in (1, 5, 16, 33, 300)]
SENTENCES = [*PROSE.split(". ")[:12], "Ünïcode 語", PROSE]
CLASSIFIER = {"kind": "AutoModelForSequenceClassification", "num_labels": 3}
SHAPES = {"distilbert": {"hidden_dim": 176}, "qwen3": {"pad_token_id": 0}, "qwen3_moe": {"pad_token_id": 0}}


def vectors(engine, prompts=PROMPTS, second=None):
    requests = [Request(str(i), prompt, pooling=PoolingParams(second)) for i, prompt in enumerate(prompts)]
    outputs = engine.run(*requests) if isinstance(engine, RankProcesses) else run_requests(engine, *requests)
    return np.stack([np.frombuffer(outputs[request.id][0].pooled, np.float32) for request in requests])


@torch.no_grad()
def logits(model):
    return np.stack([model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS])


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert", "qwen3", "qwen3_moe"])
def test_a_classifier_matches_transformers_whatever_its_batch(seeded, family):
    folder, model = seeded(family, **CLASSIFIER, **SHAPES.get(family, {}))
    engine = new_engine(folder)
    together = vectors(engine)
    np.testing.assert_allclose(together, logits(model), atol=2e-4)
    assert np.array_equal(together, [vectors(engine, [prompt])[0] for prompt in PROMPTS])
    tight = new_engine(
        folder, PaddedCpuBackend(torch.float32), max_model_len=300, max_num_batched_tokens=300, max_num_seqs=4
    )
    assert np.array_equal(together, vectors(tight))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", [*native.supported_isas(), "reference", "triton"])
def test_an_encoder_reads_a_pair_on_every_backend(seeded, backend):
    folder, model = seeded("bert", **CLASSIFIER)
    fake = {"reference": ReferenceBackend(torch.float32), "triton": FakeGraphBackend(torch.float32)}.get(backend)
    engine = new_engine(folder, fake, cpu_isa="auto" if fake else backend, enforce_eager=bool(fake), max_model_len=64)
    with torch.no_grad():
        expected = model(torch.tensor(PROMPTS[3:4]), token_type_ids=(torch.arange(33) >= 9).long()[None]).logits
    np.testing.assert_allclose(vectors(engine, PROMPTS[3:4], second=9), expected, atol=2e-4)


def test_an_encoder_runs_on_several_ranks(seeded):
    folder, model = seeded("bert", **CLASSIFIER)
    with RankProcesses(folder, tensor_parallel_size=2, pipeline_parallel_size=2) as ranks:
        np.testing.assert_allclose(vectors(ranks), logits(model), atol=2e-4)


def test_an_encoder_takes_an_adapter(tmp_path):
    model = tiny_checkpoint(tmp_path / "base", "bert", kind="AutoModel")
    peft = make_peft_model(model, tmp_path / "lora", target_modules=["query", "intermediate.dense", "output.dense"])
    with torch.no_grad():
        expected = peft(torch.tensor(PROMPTS[3:4])).last_hidden_state.mean(1)
    llm = shoal.LLM(tmp_path / "base")
    np.testing.assert_allclose(llm.embed(PROMPTS[3:4], adapter=tmp_path / "lora", normalize=False), expected, atol=2e-4)
    make_peft_model(peft.unload(), tmp_path / "head", target_modules=["pooler.dense"])
    with pytest.raises(ValueError, match="only the layers can be adapted"):
        llm.embed("a", adapter=tmp_path / "head")


def test_a_generative_model_is_converted_and_uses_its_prefix_cache(seeded):
    folder, model = seeded("llama")
    llm = shoal.LLM(folder, convert="embed", max_num_batched_tokens=48)
    with torch.no_grad():
        last = torch.stack([model.model(torch.tensor([prompt])).last_hidden_state[0, -1] for prompt in PROMPTS])
    cold = llm.embed(PROMPTS)
    np.testing.assert_allclose(cold, torch.nn.functional.normalize(last), atol=1e-5)
    assert llm.embed(PROMPTS) == cold
    with pytest.raises(ValueError, match="does not generate text"):
        llm.generate("a")
    with pytest.raises(ValueError, match="--convert embed"):
        shoal.LLM(folder).embed("a")


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_every_pooling_mode_dense_layers_and_prompts(tmp_path, family):
    base = tmp_path / "base"
    tiny_checkpoint(base, family, kind="AutoModel")
    edit_json(base / "tokenizer_config.json", pad_token="</s>", tokenizer_class="PreTrainedTokenizerFast")
    if family == "bert":  # with a template, texts go through that
        edit_json(base / "tokenizer_config.json", chat_template=None)
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    stack = [modules.Transformer(str(base), max_seq_length=90), modules.Pooling(96, modes), modules.Dense(576, 40)]
    stack += [modules.Normalize(), modules.Dense(40, 24, False, torch.nn.GELU())]
    oracle = SentenceTransformer(
        modules=stack, prompts={"query": "Q: ", "document": "D: "}, default_prompt_name="document"
    )
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    llm = shoal.LLM(tmp_path / "saved")
    for name in (None, "query"):
        actual = llm.embed(SENTENCES, prompt_name=name, truncate_prompt_tokens=-1)
        np.testing.assert_allclose(actual, oracle.encode(SENTENCES, prompt_name=name), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "tokens", "generation_prompt"),
    [("qwen3", (121, 110), False), ("gemma2", (121, 110), True), ("granitemoe", (121,), True)],
)
def test_a_reranker_on_a_decoder_scores_by_its_logits(tmp_path, family, tokens, generation_prompt):
    base = tmp_path / "base"
    tiny_checkpoint(base, family, attn_logit_softcapping=None)
    template = TINY_TEMPLATE + "{% if add_generation_prompt %}answer:{% endif %}"
    edit_json(base / "tokenizer_config.json", pad_token="</s>", chat_template=template)
    processing = {"chat_template": {"add_generation_prompt": True}} if generation_prompt else None
    decoder = modules.Transformer(str(base), transformer_task="text-generation", processing_kwargs=processing)
    oracle = CrossEncoder(modules=[decoder, LogitScore(*tokens)], prompts={"web": "Judge."}, default_prompt_name="web")
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    expected = [oracle.predict(("Which?", document)) for document in SENTENCES[:5]]
    np.testing.assert_allclose(shoal.LLM(tmp_path / "saved").score("Which?", SENTENCES[:5]), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_real_embedder_matches_sentence_transformers(dtype):
    expected = SentenceTransformer(str(download_model(REAL_EMBEDDER))).encode(SENTENCES)
    llm = shoal.LLM(REAL_EMBEDDER, dtype=dtype)
    assert (np.array(llm.embed(SENTENCES, truncate_prompt_tokens=-1)) * expected).sum(1).min() > 0.999
    with pytest.raises(ValueError, match=r"input \d+ has \d+ tokens.*is 256"):
        llm.embed(SENTENCES)


def test_the_real_reranker_matches_sentence_transformers():
    llm = shoal.LLM(REAL_RERANKER)
    oracle = CrossEncoder(str(download_model(REAL_RERANKER)))
    for query, documents in ((SENTENCES[2][:60], SENTENCES), (PROSE[:1500], [PROSE * 2, "short"])):
        actual = llm.score(query, documents, truncate_prompt_tokens=-1)
        expected = oracle.predict([(query, d) for d in documents])
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        assert np.array_equal(np.argsort(actual), np.argsort(expected))


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({"modules.json": {"a": 1}}, {}, "no list of modules"),
        ({"modules.json": [{"type": "x.Pooling", "path": "../p"}]}, {}, "no plain subfolder"),
        ({"modules.json": [{"type": "x.Router", "path": "r"}]}, {}, "Router module"),
        (
            {"modules.json": [{"type": "x.Pooling", "path": "p"}], "p/config.json": {"pooling_mode": "median"}},
            {},
            "median",
        ),
        ({}, {"convert": "none"}, "no head"),
        ({}, {"max_num_batched_tokens": 64}, "at least its context"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, files, flags, cause):
    tiny_checkpoint(tmp_path, "bert", kind="AutoModel")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=cause):
        shoal.LLM(tmp_path, **flags)
