"""`python -m shoal.kernels.check` with no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shoal.kernels.cuda
from tests.support.marks import exhaustive, long

# Stands for a machine that has neither of these packages.
WITHOUT_RAY_OR_PYDANTIC = """
import runpy, sys
sys.modules.update(ray=None, pydantic=None)
runpy.run_module("shoal.kernels.check", run_name="__main__")
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("dtype", [long("bfloat16"), exhaustive("float16"), exhaustive("float32")])
def test_every_kernel_compiles_for_every_chip_within_its_shared_memory(dtype):
    command = [sys.executable, "-c", WITHOUT_RAY_OR_PYDANTIC, "--json", "--dtype", dtype]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    results = json.loads(done.stdout)
    assert [
        result
        for result in results
        if result["status"] != ("skipped" if "FlashInfer" in result["kernel"] else "compiled")
    ] == []
    assert done.returncode == 0

    sources = "".join(path.read_text() for path in Path(shoal.kernels.cuda.__file__).parent.rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)", sources))
    assert len(kernels) >= 15
    for chip in ("sm_80", "sm_89", "sm_90", "sm_100"):
        details = " ".join(result["detail"] for result in results if result["kernel"].endswith(f"[{dtype}, {chip}]"))
        assert set(re.findall(r"\w+_kernel", details)) == kernels


def test_a_kernel_over_the_shared_memory_fails():
    program = (
        "import dataclasses\n"
        "from shoal.kernels.check import case, cases, compile_only\n"
        "target = dataclasses.replace(compile_only.H200, shared_memory_bytes=1024)\n"
        "chosen = [each for each in cases.all_cases(case.LLAMA_8B) if each.name == 'linear 1 rows']\n"
        "print(*(result.status for result in compile_only.compile_cases(chosen, target)))"
    )
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=compiling, text=True).split() == ["failed"] * 3


COMPILE_WITH_TILE = """
import sys
from shoal.kernels.check import case, cases, compile_only
from shoal.kernels.cuda.attention import tile_configs as tiles, triton_attention as attention
from shoal.kernels.cuda.runtime.tuning import KernelVariants
tile = tiles.AttentionTile(*map(int, sys.argv[1:]))
attention.tiling_variants = lambda *_: KernelVariants(tiles.AttentionTiling(tile, tile, tile, tile))
chosen = [each for each in cases.all_cases(case.LLAMA_8B) if each.name == "attention decode 1"]
results = compile_only.compile_cases(chosen, compile_only.H200, compile_only.DTYPES[:1])
print(*(f"{result.status}: {result.detail}" for result in results))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("tile", "verdict"),
    [
        ("64 4 5", "compiled: "),
        ("16 2 3", "failed: no kernel uses wgmma"),
        ("64 2 3", "has a product of 64 rows or more without wgmma"),
        ("64 4 1", "failed: attention_kernel has no pipelined loads"),
        ("128 4 3", "failed: attention_kernel spills"),
    ],
)
def test_a_hot_kernel_fails_without_wgmma_or_pipelined_loads_or_with_spills(tile, verdict):
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    assert verdict in subprocess.check_output(
        [sys.executable, "-c", COMPILE_WITH_TILE, *tile.split()], env=compiling, text=True
    )
