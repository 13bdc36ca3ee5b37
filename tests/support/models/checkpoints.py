"""Small seeded checkpoints, and assertions against transformers' models of them."""

from pathlib import Path

import torch

from shoal.ops.seeded.checkpoints import edit_json, oracle_logprobs, save_seeded, tiny_checkpoint
from shoal.ops.seeded.shapes import (
    BOS,
    EOS,
    HYBRID_SHAPES,
    MOE_SHAPES,
    TINY_EMBEDDING_ROWS,
    TINY_SHAPE,
    TINY_TEMPLATE,
    TINY_VOCAB,
)

__all__ = [
    "BOS",
    "EOS",
    "HYBRID_SHAPES",
    "MOE_SHAPES",
    "PROSE",
    "TINY_EMBEDDING_ROWS",
    "TINY_SHAPE",
    "TINY_TEMPLATE",
    "TINY_VOCAB",
    "assert_logprobs_match",
    "edit_json",
    "logprobs_of",
    "oracle_logprobs",
    "save_seeded",
    "tiny_checkpoint",
]

PROSE = (Path(__file__).parents[2] / "data/prose.txt").read_text()


def logprobs_of(outputs):
    """Of a request's prompt, if it was scored, and then of its output."""
    return torch.tensor(
        [score.logprob for score in [*outputs[0].prefill.prompt_logprobs, *(o.logprob for o in outputs)]]
    )


def assert_logprobs_match(oracle, prompt, outputs, vocab_size=TINY_VOCAB):
    expected = oracle_logprobs(oracle, prompt + [output.token for output in outputs], vocab_size)
    torch.testing.assert_close(logprobs_of(outputs), expected, atol=3e-4, rtol=0)
