"""The CPU's block-sparse attention against the reference, for each way in which it reads the chosen keys."""

import pytest
import torch

from shoal.kernels.check.case import new_batch
from shoal.kernels.cpu.backend import CpuBackend
from shoal.kernels.interface.attention import HeadNorms
from shoal.kernels.interface.shapes import BlockSelection, Heads
from shoal.kernels.reference.backend import ReferenceBackend

LENGTH = 400  # with the selections below, the last tokens attend to two splits


def attend(backend, selection, heads):
    """Stores a whole sequence, and returns the chosen blocks and the attention of its last tokens."""
    torch.manual_seed(0)
    ops = backend.block_attention_ops()
    host, whole = new_batch(backend, [(LENGTH, LENGTH)])
    whole.slots = whole.pages[whole.positions // 16] * 16 + whole.positions % 16
    _, last = new_batch(backend, [(9, LENGTH)])
    cache = backend.new_cache(len(host.pages), heads).zero_()
    index_cache = backend.new_zeros(len(host.pages), 16, selection.row_size)
    rotations = torch.randn(LENGTH, heads.size).tanh()
    qkv = torch.randn(LENGTH, (heads.queries + 2 * heads.kv) * heads.size)
    queries = backend.rope_store(qkv, rotations, None, heads, cache, whole)[-9:]
    norms = HeadNorms(torch.randn(selection.size), torch.randn(selection.size), 1e-6)
    qk = torch.randn(LENGTH, (selection.heads + 1) * selection.size)
    index_queries = ops.store_index_keys(qk, rotations, norms, selection, index_cache, whole)[-9:]
    blocks = ops.choose_blocks(index_queries, selection, index_cache, last)
    return blocks, ops.block_attention(queries, blocks, selection, heads, cache, last).float()


@pytest.mark.parametrize("kv_kind", [None, "int8", "fp8"])
@pytest.mark.parametrize(
    "selection",
    [
        BlockSelection(2, 32, 16, block_size=32, top_blocks=8, local_keys=1, pools_keys=False),
        BlockSelection(2, 32, 16, block_size=7, top_blocks=40, local_keys=8, pools_keys=False),
        BlockSelection(3, 48, 8, block_size=4, top_blocks=70, local_keys=0, pools_keys=True),
        BlockSelection(3, 48, 8, block_size=2, top_blocks=140, local_keys=0, pools_keys=True),
    ],
    ids=lambda selection: f"blocks of {selection.block_size}",
)
def test_against_the_reference(selection, kv_kind):
    heads = Heads(6, 2, 32, coded=kv_kind)
    blocks, attended = attend(CpuBackend(torch.float32), selection, heads)
    expected_blocks, expected = attend(ReferenceBackend(torch.float32), selection, heads)
    assert torch.equal(blocks, expected_blocks)
    torch.testing.assert_close(attended, expected, atol=2e-3 if kv_kind else 1e-5, rtol=0)


@pytest.mark.parametrize("block_size", [1, 4])
def test_bfloat16_values_which_share_words(block_size):
    # A choice by rounded scores may differ in a block or two, which moves a mean over 280 keys only a little.
    selection = BlockSelection(3, 48, 8, block_size, top_blocks=280 // block_size, local_keys=0, pools_keys=True)
    attended, expected = (
        attend(backend(torch.bfloat16), selection, Heads(6, 2, 32))[1] for backend in (CpuBackend, ReferenceBackend)
    )
    assert (attended - expected).abs().mean() < 0.05 * expected.abs().mean()
