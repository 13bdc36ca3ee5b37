"""`make gpu-check`, with the CPU standing where the GPU would."""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from shoal.engine.engine import Engine
from shoal.kernels.check.roofline import GpuRoofline
from shoal.kernels.cpu.backend import CpuBackend
from shoal.models.families import ENCODERS, FAMILIES
from shoal.models.families.vision import VISION_FAMILIES
from shoal.ops.gpu_check import model_case
from shoal.ops.gpu_check.catalog import all_checks
from shoal.ops.gpu_check.check import (
    GpuCheck,
    GpuCheckContext,
    GpuCheckResult,
    SpeedupAim,
    StepTimingResult,
    WrongResultError,
)
from shoal.ops.gpu_check.checks.families import decoder_case
from shoal.ops.gpu_check.checks.steps import StepTimer
from shoal.ops.gpu_check.comparison import trimmed_mean_error
from shoal.ops.gpu_check.model_case import ModelCheckCase, check_model_case
from shoal.ops.gpu_check.oracles import TransformersOracle, gpu_libraries_hidden
from shoal.ops.gpu_check.pool import GpuCheckBudget, GpuCheckPool, next_check
from shoal.ops.gpu_check.report import GpuCheckReport
from shoal.ops.gpu_check.timing.footprint import bfloat16_footprint
from shoal.ops.gpu_check.timing.roofline import (
    H200_ROOFLINE,
    LONG_PROMPTS,
    ONE_STREAM,
    TIMED_STEP_SHAPES,
    aim_ms,
    floor_ms,
)
from shoal.ops.gpu_check.timing.timed_model import TIMED_LLAMA, TIMED_MOE
from tests.support.harness.engines import PaddedCpuBackend, new_engine
from tests.support.marks import exhaustive
from tests.support.models.checkpoints import TINY_VOCAB, tiny_checkpoint

ROOT = Path(__file__).parents[2]
CHECKS = {check.name: check for check in all_checks("cpu", layers=32)}


@pytest.fixture
def check_context(tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield GpuCheckContext("cpu", tmp_path, tmp_path, report=print, acquire_gpu=lambda: None)
    torch.set_num_threads(threads)


def make_gpu_check(arguments, **environment):
    command = ["make", "gpu-check", f"PYTHON={environment.pop('python', sys.executable)}", f"ARGS={arguments}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_every_native_family_has_a_check():
    assert {name.split()[-1] for name in CHECKS} >= {*FAMILIES, *VISION_FAMILIES, *ENCODERS}


@pytest.mark.parametrize(
    "name",
    [
        "family gpt_oss",
        "adapters, qwen3_moe",
        "images, qwen3_vl",
        "pooling, roberta",
        "sleep, wake and reload",
        "int8 weights, llama",
        *map(exhaustive, ["family deepseek_v32", "family qwen3_next", "images, smolvlm", "pooling, qwen3"]),
        *map(exhaustive, ["drafter ngram, llama", "drafter eagle3, llama", "drafter mtp, deepseek_v3", "no graphs"]),
        *map(exhaustive, ["int8 KV", "sparse attention, double", "blend", "rerope", "offloaded weights"]),
        *map(exhaustive, ["fp8 weights, with adapters", "int4 weights, after an update"]),
        *map(exhaustive, ["transformers fallback, olmoe", "layers of Qwen3-30B-A3B", "not deterministic"]),
        exhaustive("two ranks, data-parallel with spread experts"),
    ],
)
def test_a_check_passes(check_context, name):
    found = CHECKS[name].run(check_context)
    distances = re.findall(r"(\S+) of (\S+) in b?float", found)
    assert distances and all(0 < float(distance) <= float(bound) < 0.5 for distance, bound in distances)
    assert "the same bits" in found or name == "offloaded weights"


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.01), (torch.bfloat16, 1.2)], ids=str)
def test_a_spoilt_model_fails(check_context, dtype, factor):
    model = tiny_checkpoint(check_context.folder)
    model.model.layers[1].self_attn.k_proj.weight.data *= factor
    case = ModelCheckCase(check_context.folder, TransformersOracle(model, TINY_VOCAB), dtypes=(dtype,))
    with pytest.raises(WrongResultError, match=f"in {dtype}, the prompts are .* from transformers"):
        check_model_case(lambda _: case, check_context)


def test_a_last_bit_that_depends_on_the_batch_fails(check_context, monkeypatch):
    class Varying(CpuBackend):
        def rms_norm(self, hidden, weight, eps):
            return super().rms_norm(hidden, weight, eps + 3e-9 * len(hidden))

    monkeypatch.setattr(model_case, "Engine", lambda config, backend: Engine(config, Varying(torch.float32, threads=1)))
    case = replace(decoder_case("llama", check_context), dtypes=(torch.float32,), settings={"enforce_eager": True})
    with pytest.raises(WrongResultError, match="the bits differ alone"):
        check_model_case(lambda _: case, check_context)


def test_a_distance_forgives_a_rare_outlier_and_no_nan():
    assert trimmed_mean_error(torch.tensor([-0.5] * 99 + [9.0])) == 0.5
    assert trimmed_mean_error(torch.tensor([0.0] * 90 + [9.0] * 10)) > 0.5
    assert trimmed_mean_error(torch.tensor([0.0] * 99 + [torch.nan])) == torch.inf


def test_flash_linear_attention_is_hidden_only_for_a_while(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", pytest)
    with gpu_libraries_hidden(), pytest.raises(ImportError):
        __import__("fla")
    assert __import__("fla") is pytest


def test_floors_are_those_of_the_h200_and_aims_follow_them():
    """These floors were worked out apart from this code, when the aims were set."""
    footprint = bfloat16_footprint(TIMED_LLAMA.spec)
    floors = [floor_ms(kind, footprint, H200_ROOFLINE) for kind in TIMED_STEP_SHAPES]
    assert floors == pytest.approx([3.4, 3.4, 5.3, 6.8, 7.1, 7.0, 7.0, 4.3, 3.4, 150, 368], rel=0.03)
    narrow = GpuRoofline(H200_ROOFLINE.bytes_per_second / 2, H200_ROOFLINE.flops)
    solo, *_, longest = (
        aim_ms(kind, TIMED_LLAMA.spec, floor_ms(kind, footprint, narrow)) for kind in TIMED_STEP_SHAPES
    )
    assert (solo, longest) == pytest.approx((8.0, 510.0))


def test_floors_follow_the_bytes_that_are_read_and_the_fp8_rate():
    fp8 = replace(bfloat16_footprint(TIMED_LLAMA.spec), dense_bytes=8_030_000_000, uses_fp8_units=True)
    assert floor_ms(ONE_STREAM, fp8, H200_ROOFLINE) == pytest.approx(1.8, rel=0.01)
    assert floor_ms(LONG_PROMPTS, fp8, H200_ROOFLINE) == pytest.approx(78, rel=0.01)
    # One token reads 12 layers of 57 million parameters, with 8 experts of 128 in each, and a head of 311 million.
    moe = bfloat16_footprint(TIMED_MOE.spec)
    assert floor_ms(ONE_STREAM, moe, H200_ROOFLINE) == pytest.approx(0.445, rel=0.01)


@pytest.mark.parametrize(
    "kind", [kind.scaled_for_cpu() for kind in TIMED_STEP_SHAPES if kind.streams], ids=lambda kind: kind.name
)
def test_overlapped_steps_are_timed_only_when_every_stream_is_in_them(tiny_folder, kind):
    engine = new_engine(tiny_folder, PaddedCpuBackend(torch.float32), max_num_seqs=64, kv_cache_memory_bytes=32 << 20)
    assert StepTimer(engine).steady_seconds(kind) > 0
    assert engine.stats().running == engine.stats().preemptions == 0


def test_streams_that_do_not_fit_in_a_step_are_not_timed(tiny_folder):
    engine = new_engine(tiny_folder, max_num_seqs=2, kv_cache_memory_bytes=32 << 20)
    with pytest.raises(WrongResultError, match="never ran in one step"):
        StepTimer(engine).steady_seconds(TIMED_STEP_SHAPES[2].scaled_for_cpu())


def test_the_longest_check_starts_unless_it_would_leave_cores_without_memory():
    large = GpuCheck("large", str, estimated_seconds=60, memory_gib=8)
    small = [GpuCheck(str(seconds), str, seconds, memory_gib=2) for seconds in (10, 30, 20)]
    assert next_check([*small, large], free_jobs=3, free_gib=12) is large
    assert next_check([*small, large], free_jobs=3, free_gib=11) is small[1]
    assert next_check([large, replace(large, estimated_seconds=1)], free_jobs=3, free_gib=11) is large
    assert next_check([large], free_jobs=3, free_gib=7) is None
    assert next_check(small, free_jobs=0, free_gib=7) is None


def run_pool(scratch, checks, limit=60):
    """Forks, since a new interpreter could not import this file's functions."""
    return list(
        GpuCheckPool(multiprocessing.get_context("fork"), "cpu", scratch, GpuCheckBudget(3, 10, limit)).run(checks)
    )


def test_a_check_that_dies_or_raises_or_cannot_run_spoils_no_other(tmp_path):
    def die(check_context):
        os.write(2, b"an illegal memory access\n")
        os._exit(3)

    checks = [
        GpuCheck("dies", die, 3, 1),
        GpuCheck("raises", lambda _: {}["key"], 2, 1),
        GpuCheck("passes", lambda _: "all well", 1, 1),
        GpuCheck("hindered", die, 1, 1, skip_reason="it needs ray"),
        GpuCheck("huge", die, 1, 11),
    ]
    results = {result.name: (result.status, result.detail) for result in run_pool(tmp_path, checks)}
    assert results["dies"] == ("failed", "its process ended with code 3\nan illegal memory access")
    assert results["raises"][0] == "failed" and "KeyError: 'key'" in results["raises"][1]
    assert results["passes"] == ("passed", "all well")
    assert results["hindered"] == ("skipped", "it needs ray")
    assert results["huge"] == ("skipped", "it needs 11 GiB of 10 free")
    assert not list(tmp_path.iterdir())


def test_a_check_that_hangs_is_ended_with_its_children(tmp_path):
    def hang(check_context):
        check_context.report(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)

    child, result = run_pool(tmp_path, [GpuCheck("hangs", hang, 1, 1)], limit=3)
    assert result.status == "failed" and result.detail.startswith("it did not end within 3 s")
    assert "in hang" in result.detail
    while psutil.pid_exists(int(child)) and psutil.Process(int(child)).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)


def test_no_other_check_works_while_one_has_the_gpu(tmp_path):
    def work(name, timed, check_context):
        if timed:
            check_context.acquire_gpu()
        check_context.report(f"{name} begins")
        time.sleep(0.05)
        check_context.report(f"{name} ends")
        return ""

    timed = [GpuCheck(name, partial(work, name, True), 9, 4) for name in ("first", "second", "third")]
    others = [GpuCheck(name, partial(work, name, False), 1, 1) for name in "abcde"]
    remarks = [event for event in run_pool(tmp_path, timed + others) if isinstance(event, str)]
    assert len(remarks) == 16
    for check in timed:
        before = remarks[: remarks.index(f"{check.name} begins")]
        assert sum("begins" in remark for remark in before) == sum("ends" in remark for remark in before)
        assert remarks[len(before) + 1] == f"{check.name} ends"


@pytest.mark.parametrize(
    ("statuses", "passed"),
    [
        (["passed", "skipped"], True),
        (["passed", "failed"], False),
        (["skipped", "skipped"], False),
        (["passed"], False),
    ],
    ids=str,
)
def test_a_run_passes_if_it_is_whole_and_nothing_is_wrong_whatever_its_times(tmp_path, capsys, statuses, passed):
    report = GpuCheckReport("a GPU", 2, tmp_path / "results")
    report.add(StepTimingResult("slow", ms=6.0, floor_ms=3.0, aim_ms=4.0))
    for status in statuses:
        report.add(GpuCheckResult("a check", status, "why"))
    written = json.loads((tmp_path / "results").read_text())
    assert written["passed"] is passed and written["steps"] == {"slow": {"ms": 6.0, "floor_ms": 3.0, "aim_ms": 4.0}}
    assert "missed by 50%" in capsys.readouterr().out
    assert "0 of 1 aims were met" in report.summary()


@pytest.mark.parametrize("order", [1, -1], ids=["bfloat16 first", "bfloat16 last"])
def test_a_quantized_step_is_judged_by_the_time_of_bfloat16(tmp_path, capsys, order):
    report = GpuCheckReport("a GPU", 2, tmp_path / "results")
    plain = StepTimingResult("plain", ms=6.0, floor_ms=3.0, aim_ms=4.5)
    quantized = StepTimingResult("fp8", ms=3.75, floor_ms=2.0, aim_ms=3.0, speedup=SpeedupAim("plain", 1.5))
    for timing in [plain, quantized][::order]:
        report.add(timing)
    assert json.loads((tmp_path / "results").read_text())["steps"]["fp8"] == {"ms": 3.75, "floor_ms": 2, "aim_ms": 4}
    assert capsys.readouterr().out.count("fp8: 3.75 ms against bfloat16's 6, 1.60 times as fast; aim 1.5, met") == 1
    assert "1 of 2 aims were met" in report.summary()


@pytest.mark.parametrize(
    ("name", "aims", "numerics"),
    [
        ("Qwen3-30B-A3B, int4", [0.85] * 5, "/int4-"),
        ("Llama 3.1 8B, fp8 in blocks", [1.5] * 5, "/fp8-"),
        ("Llama 3.1 8B, fp8 KV", [1.0], "/fp8-kv-"),
    ],
)
def test_a_quantized_model_is_timed_in_its_format(check_context, name, aims, numerics):
    events = []
    assert numerics in CHECKS[f"steps, {name}"].run(replace(check_context, report=events.append))
    assert [event.speedup.factor for event in events if isinstance(event, StepTimingResult)] == aims


def test_the_command_times_every_kind_of_step_and_writes_them(tmp_path):
    only = "--only '8B, bfloat16' --only '8B, int4' --only FlashInfer"
    done = make_gpu_check(f"--device cpu {only} --json {tmp_path}/results")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed, 0 failed, 2 skipped" in done.stdout and done.stdout.count("times as fast") == 5
    written = json.loads((tmp_path / "results").read_text())
    assert list(written) == ["commit", "gpu", "passed", "steps"] and written["passed"] is True
    assert re.fullmatch("[0-9a-f]{40}|unknown", written["commit"])
    assert [name for name in written["steps"] if "int4" not in name] == [kind.name for kind in TIMED_STEP_SHAPES]
    solo = written["steps"][ONE_STREAM.name]
    assert written["steps"][f"Llama 3.1 8B, int4: {ONE_STREAM.name}"]["aim_ms"] == solo["ms"] / 1.7
    assert solo["aim_ms"] > solo["floor_ms"]
    for step in written["steps"].values():
        assert list(step) == ["ms", "floor_ms", "aim_ms"]
        assert min(step.values()) > 0


@pytest.fixture
def bare_machine(tmp_path):
    """The environment of a Python that has no Shoal, and so no built kernels, and no Ray, pydantic or git either."""
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not re.search(
            "shoal|^(ray|pydantic|msgspec|peft|llguidance|zstandard|redis|starlette|uvicorn|fla)", entry.name
        ):
            (tmp_path / entry.name).symlink_to(entry)
    (tmp_path / "make").symlink_to(shutil.which("make"))
    return {"python": f"{sys.executable} -S", "PYTHONPATH": str(tmp_path), "PATH": str(tmp_path)}


def test_it_runs_from_a_plain_checkout_with_no_build_ray_or_pydantic(bare_machine, tmp_path):
    arguments = f"--device cpu --only offloaded\\ weights --only serve --json {tmp_path}/results"
    done = make_gpu_check(arguments, **bare_machine)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed, 0 failed, 2 skipped" in done.stdout and "it needs ray, pydantic, msgspec" in done.stdout
    assert json.loads((tmp_path / "results").read_text())["commit"] == "unknown"


@pytest.mark.long
@pytest.mark.exhaustive
def test_a_plain_checkout_checks_kernels_and_says_when_there_is_no_gpu(bare_machine):
    done = make_gpu_check("--device cpu --only part\\ 1", **bare_machine)
    assert done.returncode == 0 and "cases match the reference" in done.stdout, done.stdout + done.stderr
    done = make_gpu_check("", **bare_machine)
    assert done.returncode and "torch finds no GPU" in done.stderr


@pytest.mark.long
@pytest.mark.exhaustive
def test_a_server_takes_every_load():
    done = make_gpu_check("--device cpu --only serve\\ Qwen")
    assert done.returncode == 0 and done.stdout.count("tokens/s") == 5, done.stdout + done.stderr
