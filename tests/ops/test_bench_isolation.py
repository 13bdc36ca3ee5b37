"""That the benchmark of heavy calls runs. No speed is asserted."""

import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "shoal.ops.bench.isolation"]


@pytest.mark.long
@pytest.mark.exhaustive
def test_it_runs_the_chosen_rows(real_folder):
    sizes = ["--at-once", "1", "2", "--streams", "2", "--burst", "50", "--seconds", "12"]
    rows = ["--rows", "detokenize", "burst"]
    output = subprocess.check_output([*COMMAND, "--tokenizer", real_folder, *sizes, *rows], text=True)
    _, _, *lines, verdict = output.splitlines()
    assert [line.split()[:2] for line in lines] == [["detokenize", "1"], ["detokenize", "2"], ["burst", "50"]]
    assert all(float(line.split()[3]) > 0 for line in lines)  # the plain streams were running
    assert verdict.startswith("Over 250 ms or over the budget:")


def test_it_refuses_a_burst_of_nothing():
    result = subprocess.run([*COMMAND, "--burst", "0"], capture_output=True, text=True)
    assert result.returncode == 2 and "1 or more" in result.stderr
