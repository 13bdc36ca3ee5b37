"""Weights to push, and what a fresh start from them answers."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

import torch

from shoal.engine.request import Request, SamplingParams
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import new_engine, run

PROMPT = list(range(40, 80))


def ask(prompt=PROMPT, tokens=12, seed=7, **fields):
    sampling = {"max_new_tokens": tokens, "sampling_seed": seed, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | fields


def scored(result):
    return [(token, logprob) for logprob, token, _ in result["meta_info"]["output_token_logprobs"]]


def request(prompt=PROMPT, tokens=12, seed=7, output=()):
    return Request("r", prompt, SamplingParams(tokens, seed=seed, logprobs=0), output=list(output))


def pairs(outputs):
    return [(output.token, output.score.logprob) for output in outputs]


@dataclass
class Weights:
    folder: Path
    model: torch.nn.Module

    @functools.cached_property
    def _engine(self):
        return new_engine(self.folder, kv_cache_memory_bytes=8 << 20, cpu_threads=1)

    def fresh(self, **asked):
        return pairs(run(self._engine, request(**asked))["r"])


def versions(parent, family="llama", **overrides):
    """Each is a new random model of one shape."""
    for seed in itertools.count(100):
        folder = parent / f"step-{seed}"
        yield Weights(folder, tiny_checkpoint(folder, family, seed=seed, shard="400KB", **overrides))
