"""The CPU's Kimi delta attention against the reference."""

import torch

from shoal.kernels.check.cases.glm import kimi_delta_workload
from shoal.kernels.interface.shapes import RecurrentLayerShape
from shoal.kernels.reference.backend import ReferenceBackend


def test_outputs_and_states_match_the_reference(cpu):
    """A head of 80 has both a wide strip of the state and a narrow one."""
    rule = RecurrentLayerShape(3, 3, 80, 80, taps=4, delta=True, together=1, min_log_decay=-5.0)
    results = []
    for backend in (cpu, ReferenceBackend(torch.float32)):
        torch.manual_seed(0)
        results.append([part.float() for part in kimi_delta_workload(backend, [(9, 9), (1, 1), (2, 17)], rule).run()])
    tolerance = 1e-4 if cpu.activation_dtype == torch.float32 else 2e-2
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
