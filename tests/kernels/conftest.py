import pytest
import torch

from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.cpu.native import ISA_NAMES, supported_isas


@pytest.fixture(params=[(isa, dtype) for isa in ISA_NAMES for dtype in (torch.float32, torch.bfloat16)], ids=str)
def cpu(request):
    isa, dtype = request.param
    if isa not in supported_isas():
        pytest.skip(f"this CPU cannot run {isa}")
    torch.manual_seed(0)
    return CpuBackend(dtype, isa, threads=3)
