"""The CPU's hyper-connections against the reference, and the reference against transformers."""

import pytest
import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Config, DeepseekV4HyperConnection

from shoal.kernels.check.cases.hyper_connection import hyper_connection_workload
from shoal.kernels.interface.hyper_connections import HyperWeights
from shoal.kernels.reference.backend import ReferenceBackend


@pytest.mark.parametrize("num_streams", [3, 4])
def test_the_kernels_match_the_reference(cpu, num_streams):
    results = []
    for backend in (cpu, ReferenceBackend(torch.float32)):
        torch.manual_seed(0)
        results.append(hyper_connection_workload(backend, 7, 48, num_streams).run())
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_the_reference_reads_as_transformers_does():
    torch.manual_seed(0)
    module = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=16))
    for parameter in module.parameters():
        parameter.normal_(std=0.5)
    streams = torch.randn(5, 64)
    post, comb, x = module(streams.view(1, 5, 4, 16))
    weights = HyperWeights(4, module.fn, module.base, module.scale, 1e-6, 1e-6, 20)
    actual = ReferenceBackend(torch.float32).hyper_connection_ops().read_streams(streams, weights)
    torch.testing.assert_close(actual, (x[0], torch.cat([post[0], comb[0].flatten(1)], 1)))
