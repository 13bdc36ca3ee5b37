"""Weights to push, and what a fresh start from them answers."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

import torch

from shoal.engine.request import Request, SamplingParams
from tests.support.harness.engines import new_engine, run_requests
from tests.support.models.checkpoints import tiny_checkpoint

PROMPT = list(range(40, 80))


def generate_body(prompt=PROMPT, tokens=12, seed=7, **fields):
    sampling = {"max_new_tokens": tokens, "sampling_seed": seed, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | fields


def reply_token_logprobs(result):
    return [(token, logprob) for logprob, token, _ in result["meta_info"]["output_token_logprobs"]]


def make_engine_request(prompt=PROMPT, tokens=12, seed=7, output=()):
    return Request("r", prompt, SamplingParams(tokens, seed=seed, logprobs=0), output=list(output))


def output_token_logprobs(outputs):
    return [(output.token, output.logprob.logprob) for output in outputs]


@dataclass
class SeededWeights:
    folder: Path
    model: torch.nn.Module

    @functools.cached_property
    def _engine(self):
        return new_engine(self.folder, kv_cache_memory_bytes=8 << 20, cpu_threads=1)

    def fresh(self, **request_fields):
        return output_token_logprobs(run_requests(self._engine, make_engine_request(**request_fields))["r"])


def weight_versions(parent, family="llama", **overrides):
    """Yields an endless series of random models of the same shape."""
    for seed in itertools.count(100):
        folder = parent / f"step-{seed}"
        yield SeededWeights(folder, tiny_checkpoint(folder, family, seed=seed, shard="400KB", **overrides))
