"""`shoal bench` and `shoal eval TASK`, and the programs that they are built on, against a real fleet."""

import csv
import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from shoal.ops.capacity.stage import (
    LatencySLO,
    RequestSample,
    best_stage,
    next_sweep_rate,
    replicas_needed,
    stage_caveats,
    summarize_stage,
)
from shoal.ops.cli.main import main
from tests.support.models.checkpoints import PROSE
from tests.support.services.server import SHOAL, serving

TARGET = LatencySLO(1.0, 0.1, 0.95)


def queued(rate, capacity, seconds=20):
    """Returns a stage's result on a server that takes its requests one at a time."""
    samples = []
    free = 0
    for n in range(max(5, int(rate * seconds))):
        began = n / rate
        free = max(free, began) + 1 / capacity
        samples.append(RequestSample(began, free, free - began, 0.01, 100, 25, 10))
    return summarize_stage("constant", rate, samples, 2, TARGET)


def test_a_sweep_closes_in_on_the_capacity_and_sizes_a_fleet_by_it():
    stages = [replace(queued(1, 37), profile="concurrent")]
    while len(stages) < 12:
        stages.append(queued(next_sweep_rate(stages), 37))
    assert 36 < (best := best_stage(stages)).rate < 38 and best.cached_share == 0.25
    assert [replicas_needed(rate, replace(best, rate=37)) for rate in (1, 37, 38, 370)] == [1, 2, 3, 20]
    assert next_sweep_rate([queued(1, 0.5)]) is best_stage([queued(1, 0.5)]) is None


def test_throughput_leaves_out_the_wait_for_the_last_requests():
    slow = [RequestSample(n / 2, n / 2 + 20, 0.1, 0.1, output_tokens=128) for n in range(60)]
    assert summarize_stage("constant", 2, slow, 1, TARGET).tokens_per_second == pytest.approx(256)
    assert queued(200, 100).tokens_per_second == pytest.approx(100 * 10)


def test_a_stage_says_why_it_may_mislead():
    stage = queued(2, 37)
    assert list(stage_caveats(stage, 20, 40, 40)) == []
    lost, repeated = stage_caveats(stage, 20, 42, 39)
    assert "no result for 2 more" in lost and "39 prompts were repeated" in repeated
    assert "few requests" in next(stage_caveats(replace(stage, profile="concurrent", level=14), 20, 40, 0))
    assert "only seem" in next(stage_caveats(replace(stage, backlog_grew=True, latency_p50=7), 20, 40, 0))


def test_a_growing_backlog_or_one_failure_misses_the_target_whatever_the_times():
    overloaded = queued(110, 100, seconds=5)
    assert overloaded.within_target == 1 and overloaded.backlog_grew and not overloaded.meets_target
    samples = [RequestSample(n, n + 1, 0.1, 0.01) for n in range(99)]
    assert summarize_stage("poisson", 1, samples, 1, TARGET).meets_target
    assert not summarize_stage("poisson", 1, [*samples, RequestSample(99, 99, error="429")], 1, TARGET).meets_target


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench --profile poisson", "--rate goes with"),
        ("bench --streams 4", "--streams goes with"),
        ("bench --column a", "need --data"),
        ("bench --data a.csv --prompt-tokens 5", "for synthetic prompts"),
        ("bench --data absent.csv", "cannot read absent.csv"),
        ("eval absent.yaml", "no task file"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_request(arguments, cause, capsys):
    assert main(arguments.split()) == 1 and cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def fleet(real_folder):
    with serving(real_folder, "--served-model-name", "smol", "--dtype", "float32", "--api-key", "k", key="k") as server:
        yield server


def run(*command, folder):
    program = SHOAL if command[0] == "shoal" else [Path(sys.executable).with_name(command[0])]
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "SHOAL_API_KEY": "k",
        "OPENAI_API_KEY": "k",
    }
    done = subprocess.run(
        [*program, *map(str, command[1:])], cwd=folder, env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.long
@pytest.mark.exhaustive
def test_unmodified_guidellm_has_no_failed_request(fleet, real_folder, tmp_path):
    flags = ["--backend", f"kind=openai_http,target=http://127.0.0.1:{fleet.port},api_key=k"]
    flags += ["--tokenizer", f"kind=huggingface_auto,model={real_folder}", "--profile", "kind=concurrent,streams=2"]
    flags += [
        "--data",
        "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--constraint",
        "kind=max_requests,count=8",
    ]
    run("guidellm", "run", *flags, "--output", "kind=json,path=out.json", "--disable-console", folder=tmp_path)
    metrics = json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["metrics"]
    assert metrics["request_totals"] == {"successful": 8, "errored": 0, "incomplete": 0, "total": 8}
    assert metrics["output_token_count"]["successful"]["mean"] == 8


@pytest.mark.long
@pytest.mark.exhaustive
def test_a_sweep_reports_cache_hits_and_replicas_and_feeds_the_simulator(fleet, tmp_path):
    flags = ["--url", f"127.0.0.1:{fleet.port}", "--output-tokens", 8, "--slo-ttft", 100, "--slo-tpot", 100]
    sweep = ["--steps", 2, "--seconds", 12, "--prompt-tokens", 16, "--prefix-tokens", 96, "--plan-rate", 1000]
    printed = run("shoal", "bench", *flags, *sweep, "--output", "out", folder=tmp_path)
    results = json.loads((tmp_path / "out/bench.json").read_text())
    single_stream, constant = results["stages"]
    assert [(s["profile"], s["failed"], s["replicas"], s["output_tokens"]) for s in (single_stream, constant)] == [
        ("concurrent", 0, 1, 8),
        ("constant", 0, 1, 8),
    ]
    assert 0.3 < constant["cached_share"] < 0.9 and constant["level"] == single_stream["rate"]
    assert results["prefix"] == {"tokens": 96, "count": 1} and constant["cached_tokens"] >= 80
    assert f"1000 requests a second: {results['replicas_needed']}." in printed
    with (tmp_path / "out/bench.csv").open() as file:
        assert [float(row["rate"]) for row in csv.DictReader(file)] == [single_stream["rate"], constant["rate"]]
    assert (tmp_path / "out/latency-and-throughput.png").read_bytes().startswith(b"\x89PNG")
    assert "Simulated: 60 requests" in run(
        "shoal", "simulate", "out", "--rate", 0.1, "--arrivals", "constant", folder=tmp_path
    )

    (tmp_path / "own.csv").write_text("Nr;Frage\r\n1;one two\r\n\r\n2;three four\r\n", "utf-8-sig")
    extra = ["--data", "own.csv", "--column", "Frage", "--route", "completions", "--profile", "poisson", "--rate", 3]
    run("shoal", "bench", *flags, *extra, "--seconds", 2, "--output", "own", folder=tmp_path)
    (stage,) = json.loads((tmp_path / "own/bench.json").read_text())["stages"]
    assert (stage["calls"], stage["failed"], stage["prompt_tokens"], stage["output_tokens"]) == (6, 0, 2, 8)


def write_tasks(folder):
    """Each kind of request that lm-eval makes, on sentences from the prose."""
    rng = random.Random(0)
    words = PROSE.split()
    starts = [rng.randrange(len(words) - 20) for _ in range(6)]
    rows = [
        {
            "text": " ".join(words[n : n + 12]),
            "choices": [words[n + 12], *rng.sample(words, 2)],
            "next": words[n + 12],
        }
        for n in starts
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    kinds = {
        "multiple_choice": {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {"doc_to_text": "text", "doc_to_target": "next"}
        | {"generation_kwargs": {"until": ["."], "max_gen_toks": 8}},
    }
    for kind, extra in kinds.items():
        (folder / f"{kind}.yaml").write_text(json.dumps({"task": f"own_{kind}", "output_type": kind} | common | extra))
    return [f"{kind}.yaml" for kind in kinds]


def test_requests_that_starve_until_a_concurrent_stage_ends_miss_the_target():
    served = [RequestSample(0, 20, 0.1, 0.01)] * 16
    running, starved = ([RequestSample(0, 30, ttft, 0, cut_off=True)] * 48 for ttft in (0.1, 30))
    assert summarize_stage("concurrent", 64, served + running, 1, TARGET).meets_target
    stage = summarize_stage("concurrent", 64, served + starved, 1, TARGET)
    assert (stage.within_target, stage.calls, stage.failed, stage.meets_target) == (0.25, 16, 0, False)


def about(value):
    return pytest.approx(value, rel=2e-4, abs=1e-3) if isinstance(value, float) else value


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, list | tuple) else [value]


@pytest.mark.long
@pytest.mark.exhaustive
def test_lm_eval_scores_local_tasks_through_the_fleet_as_through_transformers(
    fleet, real_folder, tmp_path, monkeypatch
):
    import datasets
    import lm_eval
    import transformers
    from lm_eval.tasks import TaskManager

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    tasks = write_tasks(tmp_path)
    url = f"http://127.0.0.1:{fleet.port}"

    def score(backend, **arguments):
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(backend, arguments, tasks, device="cpu", task_manager=manager, bootstrap_iters=0)

    # The model's own adds nothing, which would hide a mistake.
    transformers.AutoTokenizer.from_pretrained(real_folder, add_bos_token=True).save_pretrained(words := "words")
    assert len(transformers.AutoTokenizer.from_pretrained(words).encode("a")) == 2
    reference = score("hf", pretrained=str(real_folder), tokenizer=words, dtype="float32")
    route = f"{url}/v1/completions"
    plain = score("local-completions", model="smol", base_url=route, tokenizer=words, add_bos_token=True)
    table = run("shoal", "eval", *tasks, "--url", url, "--tokenizer", words, "--output", "out", folder=tmp_path)
    assert "own_multiple_choice" in table and "Stderr" in table
    for actual in (plain, json.loads((tmp_path / "out/eval.json").read_text())):
        assert actual["samples"].keys() == reference["samples"].keys() and len(reference["samples"]) == 3
        for task, samples in reference["samples"].items():
            answers, expected = (
                leaves([sample["resps"] for sample in run_samples])
                for run_samples in (actual["samples"][task], samples)
            )
            assert answers == list(map(about, expected))
            scores = {name: value for name, value in reference["results"][task].items() if "stderr" not in name}
            assert {name: actual["results"][task][name] for name in scores} == {
                name: about(v) for name, v in scores.items()
            }


@pytest.mark.long
@pytest.mark.exhaustive
def test_gsm8k_and_mmlu_run_by_name_and_a_file_may_hold_a_group(fleet, tmp_path):
    """On stand-ins for their data, in folders that have the names of the data sets."""
    sums = {"question": "What is 1 + 1?", "answer": "1 + 1 = 2\n#### 2"}
    choice = {"question": "Which is a colour?", "choices": ["red", "dog", "sky", "run"], "answer": 0}
    for name, config, row in (("openai/gsm8k", "main", sums), ("cais/mmlu", "anatomy", choice)):
        (folder := tmp_path / name).mkdir(parents=True)
        (folder / "rows.jsonl").write_text((json.dumps(row) + "\n") * 6)
        files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "dev", "test")]
        (folder / "README.md").write_text(
            f"---\nconfigs: {json.dumps([{'config_name': config, 'data_files': files}])}\n---\n"
        )
    flags = ["--url", f"127.0.0.1:{fleet.port}", "--limit", 2, "--num-fewshot", 3, "--output", "out"]
    group = {"group": "own", "task": ["mmlu_anatomy"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "group.yaml").write_text(json.dumps(group))
    run("shoal", "eval", "gsm8k", "group.yaml", *flags, folder=tmp_path)
    results = json.loads((tmp_path / "out/eval.json").read_text())["results"]
    assert results["gsm8k"]["exact_match,strict-match"] == results["mmlu_anatomy"]["acc,none"] == 1
    assert results["own"]["acc,none"] == 1
