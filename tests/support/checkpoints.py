"""Small seeded checkpoints, and assertions against transformers' models of them."""

from pathlib import Path

import torch

from shoal.ops.seeded.checkpoints import edit_json, oracle_logprobs, save_seeded, tiny_checkpoint
from shoal.ops.seeded.shapes import BOS, EOS, HYBRIDS, MIXTURES, TINY_SHAPE, TINY_TABLE, TINY_TEMPLATE, TINY_VOCAB

__all__ = [
    "BOS",
    "EOS",
    "HYBRIDS",
    "MIXTURES",
    "PROSE",
    "TINY_SHAPE",
    "TINY_TABLE",
    "TINY_TEMPLATE",
    "TINY_VOCAB",
    "assert_scored_as",
    "edit_json",
    "logprobs",
    "oracle_logprobs",
    "save_seeded",
    "tiny_checkpoint",
]

PROSE = (Path(__file__).parents[1] / "data/prose.txt").read_text()


def logprobs(outputs):
    """Of a request's prompt, if it was scored, and then of its output."""
    return torch.tensor([score.logprob for score in [*outputs[0].start.prompt_scores, *(o.score for o in outputs)]])


def assert_scored_as(oracle, prompt, outputs, vocab_size=TINY_VOCAB):
    expected = oracle_logprobs(oracle, prompt + [output.token for output in outputs], vocab_size)
    torch.testing.assert_close(logprobs(outputs), expected, atol=3e-4, rtol=0)
