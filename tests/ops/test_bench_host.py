"""That the benchmark of the host runs and adds up. No speed is asserted."""

import re
import subprocess
import sys

import pytest

from shoal.ops.bench.host import REQUEST_KINDS

COMMAND = [sys.executable, "-m", "shoal.ops.bench.host"]


@pytest.mark.long
@pytest.mark.exhaustive
def test_it_runs_every_kind_of_request_through_two_gateways(real_folder):
    sizes = ["--gateways", "2", "--streams", "16", "--output-tokens", "24", "--rounds", "2", "--step-ms", "5"]
    output = subprocess.check_output([*COMMAND, "--tokenizer", real_folder, *sizes], text=True)
    rows = [line.split() for line in output.splitlines()[1:] if not line.startswith(" ")]
    assert [row[:3] for row in rows] == [[kind, "2", "32"] for kind in REQUEST_KINDS]
    for row in rows:
        tokens_per_event, gateways, engine, _, capacity = map(float, row[4:])
        assert 1 <= tokens_per_event <= 24 and engine > 0
        assert 0.99 <= capacity * gateways / 1e6 <= 2.01  # from one gateway doing all the work, to equal halves
    shares = list(map(int, re.findall(r"had (\d+)% of the streams", output)))
    assert len(shares) == 2 * len(REQUEST_KINDS) and sum(shares[:2]) == pytest.approx(100, abs=1)


def test_it_refuses_a_load_of_nothing():
    result = subprocess.run([*COMMAND, "--streams", "0"], capture_output=True, text=True)
    assert result.returncode == 2 and "1 or more" in result.stderr
