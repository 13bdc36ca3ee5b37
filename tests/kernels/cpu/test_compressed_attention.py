"""The CPU's kernels for DeepSeek-V4's attention and routing, against the reference."""

from functools import partial

import pytest
import torch

from shoal.kernels.check.cases.compressed_attention import compressed_attention_workload, sqrt_softplus_workload
from shoal.kernels.reference.backend import ReferenceBackend

# The long sequence has more than one split of entries at the lowest rate.
LAYER = partial(compressed_attention_workload, chunks=[(5, 5), (1, 1100), (3, 128), (2, 48)], heads=35, size=48)
WORKLOADS = {
    "sparse": partial(LAYER, rate=4, top=270),
    "heavy": partial(LAYER, rate=128, top=0),
    "a rate that does not divide a page": partial(LAYER, rate=3, top=0),
    "routing": partial(sqrt_softplus_workload, experts=21),
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_kernels_match_the_reference(cpu, workload):
    results = []
    for backend in (cpu, ReferenceBackend(cpu.dtype)):
        torch.manual_seed(0)
        results.append(WORKLOADS[workload](backend).run())
    tolerance = 1e-4 if cpu.dtype == torch.float32 else 4e-2
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, check_dtype=False)
