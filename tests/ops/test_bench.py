"""That the benchmark runs and adds up. No speed is asserted."""

import asyncio
import shlex
import subprocess
import sys

import pytest

from shoal.configs.engine import EngineConfig
from shoal.models.config import read_model_config
from shoal.ops.bench.harness import roofline, workloads
from tests.support.services.server import SHOAL, serving


@pytest.mark.long
@pytest.mark.exhaustive
def test_it_runs_a_peer_in_turn_and_prints_the_ratio(tiny_folder):
    peer = shlex.join([*SHOAL, "serve", str(tiny_folder), "--port", "{port}", "--max-num-seqs", "{streams}"])
    command = ["-m", "shoal.ops.bench", "--model", tiny_folder, "--workloads", "rollout", "--peer", f"twin={peer}"]
    *_, header, row = subprocess.check_output([sys.executable, *command], text=True).splitlines()
    assert header.split()[:3] == ["tokens/s", "shoal", "twin"]
    name, shoal_rate, peer_rate, ratio, limit, share = row.split()
    assert name == "rollout"
    assert float(ratio[:-1]) == pytest.approx(float(shoal_rate) / float(peer_rate), abs=0.01)
    assert float(share[:-1]) == pytest.approx(100 * float(shoal_rate) / float(limit), abs=1)


@pytest.mark.long
@pytest.mark.exhaustive
def test_growth_scales_the_usual_size_and_repeats_the_same_hits():
    command = [sys.executable, "-m", "shoal.ops.bench.growth", "--ways", "prefixes", "--usual-prefixes", "32"]
    work = [line.split(" the work")[0] for line in subprocess.check_output(command, text=True).splitlines()[-6:]]
    assert work[:3] == ["prefixes x1: 1.0x", "prefixes x5: 5.0x", "prefixes x10: 10.0x"]
    assert work[3:] == ["hits x1: 1.0x", "hits x5: 1.0x", "hits x10: 1.0x"]


def test_growth_hands_other_flags_to_the_server_and_reports_its_refusal(tiny_folder):
    command = [sys.executable, "-m", "shoal.ops.bench.growth", "--model", tiny_folder, "--replicsa", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "--replicsa" in result.stderr.partition("did not come up")[2]


def test_a_server_that_cuts_replies_short_fails_the_run(tiny_folder):
    with (
        serving(tiny_folder, "--max-model-len", 100) as server,
        pytest.raises(RuntimeError, match="68 tokens of the 128"),
    ):
        asyncio.run(workloads.run_workload(f"http://127.0.0.1:{server.port}", workloads.WORKLOADS["solo"], 256))


def test_with_free_arithmetic_the_solo_limit_is_one_read_of_the_weights_a_token(real_folder):
    machine = roofline.CpuRoofline(bytes_per_second=30e9, flops=1e30, item_size=2)
    spec = read_model_config(EngineConfig(model=str(real_folder))).spec
    expected = 30e9 / (real_folder / "model.safetensors").stat().st_size
    assert roofline.max_tokens_per_second(machine, spec, workloads.WORKLOADS["solo"]) == pytest.approx(
        expected, rel=0.02
    )
