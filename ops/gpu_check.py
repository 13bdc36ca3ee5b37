"""A seeded Llama 8B and a seeded mixture through the whole engine on a GPU: against transformers, and timed.

It needs torch, Triton and transformers, and no Ray, pydantic, network or build.
"""

import argparse
import contextlib
import functools
import gc
import random
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import Output, Part, Request, SamplingParams
from shoal.kernels.cuda.flash_infer import why_unavailable
from shoal.models.adapter_file import open_adapter, write_adapter
from shoal.models.checkpoint import Checkpoint

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
MIXTURE = {  # four layers of Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_hidden_layers": 4,
    "head_dim": 128,
    "norm_topk_prob": True,
    "max_position_embeddings": 8192,
}
MAX_DISTANCE = 0.15  # both sides round to bfloat16; a wrong kernel gives about ten times this
AIM = 0.8  # of the memory bandwidth, in single-stream decode on an H100

_SCORED = SamplingParams(max_tokens=24, top_k=50, top_p=0.9, repetition_penalty=1.1, logprobs=2, prompt_logprobs=0)


def seeded_checkpoint(folder: Path, shape: dict[str, Any], device: str) -> Any:
    """Saves the model, and returns it as the oracle."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**{"model_type": "llama"} | shape)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    Tokenizer(WordLevel({str(i): i for i in range(shape["vocab_size"])}, "0")).save(str(folder / "tokenizer.json"))
    return model.eval()


def _add_update(a: Tensor, b: Tensor, module: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + inputs[0] @ a.T @ b.T


@dataclass(frozen=True)
class Trial:
    engine: Engine
    oracle: Any
    adapter: str = ""  # that its requests use

    @contextlib.contextmanager
    def adapted(self) -> Iterator["Trial"]:
        """With a seeded adapter of rank 16 on every linear layer, in the oracle too."""
        factors: dict[str, Any] = {}
        bank = self.engine.runner.model.adapters
        with contextlib.ExitStack() as stack:
            for name, module in self.oracle.named_modules():
                if isinstance(module, torch.nn.Linear):
                    a = torch.randn(16, module.in_features) * float(module.weight.detach().std())
                    b = torch.randn(module.out_features, 16) / 12  # so the product is a third of the weight
                    factors |= {f"{name}.A": a.numpy(), f"{name}.B": b.numpy()}
                    add = functools.partial(_add_update, a.to(module.weight), b.to(module.weight))
                    stack.enter_context(module.register_forward_hook(add))
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "adapter")
            bank.put(0, bank.pack(open_adapter(path, adapter := write_adapter(factors, path))))
            self.engine.lodging.offer({adapter: 0})
            yield replace(self, adapter=adapter)

    def distance(self) -> float:
        """The mean distance from transformers' logprobs, over ragged prompts and what follows them."""
        return max(self._distance([1, 15, 16, 17, 255, 300, 700]), self._distance(list(range(3, 83, 2))))

    def _distance(self, lengths: list[int]) -> float:
        """The requests end one after another, so the batch passes down through the graphs' sizes."""
        requests = [
            replace(request, sampling=replace(request.sampling, max_tokens=8 + i))
            for i, request in enumerate(self._requests(lengths, _SCORED))
        ]
        gaps = []
        results = self._finish(requests)
        for request in requests:
            outputs = results[request.id]
            assert outputs[0].start
            scores = [*outputs[0].start.prompt_scores, *(output.score for output in outputs if output.score)]
            tokens = torch.tensor([*request.prompt, *(output.token for output in outputs)], device=self.oracle.device)
            with torch.no_grad():
                logprobs = self.oracle(tokens[None]).logits[0, :-1].float().log_softmax(-1)
            gaps.append(logprobs.gather(1, tokens[1:, None])[:, 0].cpu() - torch.tensor([s.logprob for s in scores]))
        # The prompts' rows far outnumber the decoded ones, and must not hide them.
        decoded = torch.cat([gap[len(request.prompt) - 1 :] for gap, request in zip(gaps, requests, strict=True)])
        return max(float(torch.cat(gaps).abs().mean()), float(decoded.abs().mean()))

    def same_bits(self) -> bool:
        """Alone, in a crowd, and resumed, which puts decoded tokens through prefill."""
        probe, *crowd = self._requests([500, *range(1, 300, 10)], replace(_SCORED, prompt_logprobs=None))

        def bits(salt: str, made: list[int], others: list[Request]) -> list[tuple[int | None, object]]:
            outputs = self._finish([*others, replace(probe, cache_salt=salt, output=made)])[probe.id]
            return [(output.token, output.score) for output in outputs]

        alone = bits("alone", [], [])
        made = [token for token, _ in alone[:15] if token is not None]
        return bits("crowd", [], crowd) == alone and bits("resumed", made, []) == alone[15:]

    def sleep_and_wake(self) -> int:
        """Gives the bytes that the sleep freed. Waking loads the weights in place, as an update does."""
        runner = self.engine.runner
        before = runner.ops.free_memory()
        runner.set_asleep(set(get_args(Part)))
        freed = runner.ops.free_memory() - before
        runner.set_asleep(set())
        runner.model.plan_refill(Checkpoint(runner.card.headers), runner.card.headers.keys())()
        self.engine.renew(keep=False)
        return freed

    def decode_rate(
        self, streams: int, steps: int, watch: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> float:
        """Tokens a second once every stream is past its prompt of 128."""
        requests = self._requests([128] * streams, SamplingParams())
        for request in requests:
            self.engine.add(request)
        if not any(len(self.engine.step()) == streams for _ in range(streams + 4)):
            raise RuntimeError(f"{streams} streams never ran together: {self.engine.stats()}")
        with watch():
            began = time.perf_counter()
            tokens = sum(len(self.engine.step()) for _ in range(steps))
            seconds = time.perf_counter() - began
        for request in requests:
            self.engine.abort(request.id)
        self._finish([])
        if tokens != streams * steps:
            raise RuntimeError(f"{streams} streams made {tokens} tokens in {steps} steps")
        return tokens / seconds

    def prefill_rate(self, length: int) -> float:
        requests = self._requests([length] * 4, SamplingParams(max_tokens=1))
        began = time.perf_counter()
        self._finish(requests)
        return 4 * length / (time.perf_counter() - began)

    def bytes_per_token(self, keys: int) -> int:
        """What single-stream decode must read: the weights that a token meets, and its keys and values."""
        spec = self.engine.card.spec
        weights = sum(map(spec.active_weights, spec.layers)) + spec.vocab_size * spec.width
        cached = keys * len(spec.layers) * spec.kv_heads * spec.kv_per_head
        item = self.engine.ops.dtype.itemsize
        return int(
            weights * self.engine.card.weight_bytes(item) + cached * (1 if self.engine.card.plan.cache else item)
        )

    def _requests(self, lengths: list[int], sampling: SamplingParams) -> list[Request]:
        ids = range(self.engine.card.vocab_size)
        requests = (Request(str(i), random.choices(ids, k=n), replace(sampling, seed=i)) for i, n in enumerate(lengths))
        return [replace(own, adapter=self.adapter, sparse_from=len(own.prompt)) for own in requests]

    def _finish(self, requests: list[Request]) -> dict[str, list[Output]]:
        for request in requests:
            self.engine.add(request)
        results = defaultdict(list)
        while self.engine.busy:
            for output in self.engine.step():
                results[output.id].append(output)
        return results


def check(
    config: EngineConfig, oracle: Any, bandwidth: float, watch: Callable[[], contextlib.AbstractContextManager[None]]
) -> bool:
    """`watch` surrounds steady decode. Speed is reported, and never fails the check."""
    random.seed(0)
    began = time.perf_counter()
    trial = Trial(Engine(config), oracle)
    stats = trial.engine.stats()
    print(f"  {trial.engine.ops.numerics}: up in {time.perf_counter() - began:.0f} s, {stats.kv_pages} KV pages")
    passed = _measure(trial, config, bandwidth, watch)
    with trial.adapted() as adapted:
        print("  with an adapter:")
        passed &= _measure(adapted, config, bandwidth, watch)
    freed, distance = trial.sleep_and_wake(), trial.distance()
    print(f"  sleep freed {freed >> 20} MiB; the distance after waking is {distance:.4f}")
    return passed and distance <= MAX_DISTANCE


def _measure(
    trial: Trial, config: EngineConfig, bandwidth: float, watch: Callable[[], contextlib.AbstractContextManager[None]]
) -> bool:
    distance = trial.distance()
    print(f"  mean logprob distance from transformers: {distance:.4f} (at most {MAX_DISTANCE})")
    passed = distance <= MAX_DISTANCE
    if config.deterministic:
        passed &= (same := trial.same_bits())
        print(f"  the same bits alone, in a crowd and resumed: {same}")
    if config.speculative:  # its steps make no fixed number of tokens
        print(f"  {(drafts := trial.engine.stats().drafts)}")
        return passed and drafts.accepted > 0
    solo, batched = trial.decode_rate(1, 128, watch), trial.decode_rate(64, 64, watch)
    share = solo * trial.bytes_per_token(192) / bandwidth
    print(f"  decode, 1 stream: {solo:.1f} tokens/s, {share:.1%} of {bandwidth / 1e9:.0f} GB/s (the aim is {AIM:.0%})")
    print(f"  decode, 64 streams: {batched:.0f} tokens/s; prefill: {trial.prefill_rate(2048):.0f} tokens/s")
    return passed


@contextlib.contextmanager
def _no_waiting() -> Iterator[None]:
    """Makes torch raise at any call that would wait for the whole stream."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _failures(shape: dict[str, Any], variants: dict[str, Any], bandwidth: float, began: float) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        oracle = seeded_checkpoint(Path(folder), shape, "cuda")
        print(f"{torch.cuda.get_device_name()}, {oracle.num_parameters() / 1e9:.1f}B parameters")
        for name, settings in variants.items():
            print(f"{name} (at {time.perf_counter() - began:.0f} s)", flush=True)
            config = EngineConfig(model=folder, device="cuda", **settings)
            config = replace(config, speculative=config.speculative and folder)
            watch = contextlib.nullcontext if config.cpu_offload_gb else _no_waiting  # it reads its experts' use
            try:
                passed = check(config, oracle, bandwidth, watch)
            except Exception:  # time on a GPU is scarce, so the others are still tried
                traceback.print_exc()
                passed = False
            if not passed:
                yield name
            gc.collect()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.gpu_check", description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a GPU with under 48 GB (%(default)s)")
    shape = LLAMA_8B | {"num_hidden_layers": parser.parse_args().layers}
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    from shoal.kernels.check.running import memory_bandwidth

    variants: dict[str, dict[str, Any]] = {
        "graphs": {"attention_backend": "triton"},
        "no graphs": {"attention_backend": "triton", "enforce_eager": True},
        "deterministic": {"deterministic": True},
    }
    if obstacle := why_unavailable():
        print(f"FlashInfer is left out: {obstacle}")
    else:
        variants["FlashInfer"] = {"attention_backend": "flashinfer"}
    mixtures: dict[str, dict[str, Any]] = {
        "mixture": {"attention_backend": "triton"},
        "mixture, deterministic": {"deterministic": True},
        "mixture, all offloaded": {"attention_backend": "triton", "cpu_offload_gb": 64},
        "mixture, int8": {"quantization": "int8", "kv_cache_dtype": "int8"},
        "mixture, drafting for itself": {"deterministic": True, "speculative": "itself", "speculative_length": "fixed"},
        "mixture, sparse and offloaded": {"deterministic": True, "sparse_attention": "gsa", "sparse_budget": 0.95}
        | {"sparse_min_tokens": 256, "sparse_offload_bytes": 1 << 30, "kv_cache_memory_bytes": 512 << 20},
    }
    began, bandwidth = time.perf_counter(), memory_bandwidth()
    failed = [*_failures(shape, variants, bandwidth, began), *_failures(MIXTURE, mixtures, bandwidth, began)]
    print(f"failed: {', '.join(failed)}" if failed else "passed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
