"""Lists the kernel calls that are checked, with their names, sizes and speed requirements."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shoal.kernels.check import workloads
from shoal.kernels.check.case import CaseSizes, KernelCase, SpeedRequirement
from shoal.kernels.check.cases.block_attention import block_attention_cases
from shoal.kernels.check.cases.collective import collective_cases
from shoal.kernels.check.cases.compressed_attention import compressed_attention_cases
from shoal.kernels.check.cases.gated_residual import gated_residual_cases
from shoal.kernels.check.cases.gemma import gemma_cases
from shoal.kernels.check.cases.glm import glm_cases
from shoal.kernels.check.cases.hyper_connection import hyper_connection_cases
from shoal.kernels.check.cases.long_context import long_context_cases
from shoal.kernels.check.cases.moe import expert_inputs_workload, moe_workload
from shoal.kernels.check.cases.quantized_kv import quantized_kv_cases
from shoal.kernels.check.cases.quantized_weight import quantized_weight_cases
from shoal.kernels.check.cases.query_scale import query_scale_cases
from shoal.kernels.interface.shapes import Heads, RecurrentLayerShape, Routing

_Chunks = list[tuple[int, int]]  # (new tokens, total length) for each sequence of a step


def all_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    """Yields every case at the given sizes. Neighbouring cases share compiled kernels."""
    steps = {
        "decode 1": [(1, sizes.context_len)],
        f"decode {sizes.num_decode_seqs}": [
            (1, sizes.context_len - 7 * i % sizes.context_len) for i in range(sizes.num_decode_seqs)
        ],
        "prefill": [(sizes.num_prefill_tokens, sizes.num_prefill_tokens), (1, 17), (33, sizes.context_len)],
    }
    yield from _rowwise_cases(sizes)
    yield from _product_cases(sizes)
    yield from _attention_cases(sizes, steps)
    yield from gemma_cases(sizes)
    yield from gated_residual_cases(sizes)
    yield from query_scale_cases(sizes)
    yield from block_attention_cases(sizes)
    yield from _recurrent_cases(sizes)
    yield from glm_cases(sizes)
    yield KernelCase(
        "gates, caps and add_normed",
        partial(workloads.elementwise_workload, num_tokens=sizes.num_decode_seqs, width=sizes.hidden_size),
    )
    yield from hyper_connection_cases(sizes)
    yield from compressed_attention_cases(sizes)
    yield from _encoder_cases(sizes)
    yield from _moe_cases(sizes)
    yield from _lora_cases(sizes)
    yield from quantized_weight_cases(sizes)
    yield from quantized_kv_cases(sizes, steps)
    yield from long_context_cases(sizes)
    yield from collective_cases(sizes)
    yield KernelCase(
        "fetch", partial(workloads.fetch_workload, size=3 * sizes.hidden_size * sizes.moe_intermediate_size)
    )
    yield from _sampling_cases(sizes)


def _rowwise_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    yield KernelCase("feed", partial(workloads.pending_tokens_workload, num_tokens=sizes.num_decode_seqs))
    for num_tokens in (1, sizes.num_prefill_tokens):
        yield KernelCase(
            f"rms_norm {num_tokens} rows",
            partial(workloads.norm_workload, num_tokens=num_tokens, width=sizes.hidden_size),
            speed="streaming",
        )
    for num_tokens, normed in ((1, False), (sizes.num_prefill_tokens, True)):
        yield KernelCase(
            f"rope_store {num_tokens} rows",
            partial(workloads.rope_workload, num_tokens=num_tokens, heads=sizes.heads, normed=normed),
            speed="streaming",
        )
    yield KernelCase(
        "query and key norms across heads",
        partial(workloads.qk_norm_workload, num_tokens=sizes.num_decode_seqs, heads=sizes.heads),
    )


def _product_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    qkv = (sizes.heads.queries + 2 * sizes.heads.kv) * sizes.heads.size
    shapes = {
        "linear": (qkv, sizes.hidden_size),
        "gated_linear": (2 * sizes.intermediate_size, sizes.hidden_size),
        "linear_add": (sizes.hidden_size, sizes.intermediate_size),
    }
    for op, (outputs, inputs) in shapes.items():
        product = partial(workloads.product_workload, op=op, outputs=outputs, inputs=inputs, bias=op == "linear")
        for num_tokens in (1, 32, 64, sizes.num_prefill_tokens):
            # With few outputs, a few rows take tiles that are too narrow for wgmma.
            speed: SpeedRequirement = "streaming" if op == "linear_add" and num_tokens == 1 else "wgmma"
            yield KernelCase(f"{op} {num_tokens} rows", partial(product, num_tokens=num_tokens), speed=speed)
        yield KernelCase(
            f"{op} {sizes.num_prefill_tokens} rows, in a graph",
            partial(product, num_tokens=sizes.num_prefill_tokens, in_graph=True),
        )
        yield KernelCase(
            f"{op} {sizes.num_prefill_tokens} rows, not deterministic",
            partial(product, num_tokens=sizes.num_prefill_tokens),
            invariant=False,
        )
    logits = partial(
        workloads.product_workload,
        op="linear",
        num_tokens=1,
        outputs=sizes.vocab_size,
        inputs=sizes.hidden_size,
        bias=False,
    )
    yield KernelCase("linear, logits", logits, speed="wgmma")


def _attention_cases(sizes: CaseSizes, steps: dict[str, _Chunks]) -> Iterator[KernelCase]:
    for step, chunks in steps.items():
        plain = partial(workloads.attention_workload, chunks=chunks, heads=sizes.heads)
        yield KernelCase(
            f"attention {step}", plain, speed="streaming" if step == f"decode {sizes.num_decode_seqs}" else "wgmma"
        )
        yield KernelCase(f"attention {step}, FlashInfer", plain, flashinfer=True)
    samples = [(1, sizes.context_len - i % 7) for i in range(24)]
    shared = partial(workloads.attention_workload, chunks=samples, heads=sizes.heads, common_keys=sizes.context_len - 7)
    yield KernelCase("attention decode 24, with a shared prefix", shared, speed="wgmma")
    # The other ends of what is served: the widest head with every option, and a narrow one with an odd group.
    widest = replace(sizes.heads, size=256, window=sizes.context_len // 3, soft_cap=5.0)
    for label, heads in (("wide, windowed, capped", widest), ("narrow", Heads(9, 3, 64))):
        for step in ("decode 1", "prefill"):
            unusual = partial(workloads.attention_workload, chunks=steps[step], heads=heads)
            yield KernelCase(f"attention {step}, {label}", unusual, speed="wgmma" if step == "prefill" else "streaming")
            yield KernelCase(f"attention {step}, {label}, FlashInfer", unusual, flashinfer=True)

    # One sequence's tokens straddle the end of a chunk, and the other's chunk begins inside a later split.
    chunked = replace(sizes.heads, window=sizes.context_len - 10, chunked=True)
    chunks = [(33, sizes.context_len), (1, sizes.context_len)]
    yield KernelCase("attention in chunks", partial(workloads.attention_workload, chunks=chunks, heads=chunked))

    for step in ("decode 1", "prefill"):
        with_sinks = partial(
            workloads.attention_workload,
            chunks=steps[step],
            heads=replace(sizes.heads, window=sizes.context_len // 2),
            with_sinks=True,
        )
        yield KernelCase(f"attention {step}, with sinks", with_sinks)
        yield KernelCase(
            f"latent attention {step}",
            partial(workloads.mla_workload, chunks=steps[step], sizes=sizes),
            speed="streaming",
        )
        yield KernelCase(
            f"latent attention {step}, with an indexer",
            partial(workloads.mla_workload, chunks=steps[step], sizes=sizes, indexed=True),
        )


def _recurrent_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    delta = RecurrentLayerShape(
        sizes.heads.queries, sizes.heads.kv, sizes.heads.size, sizes.heads.size, taps=4, delta=True, together=1
    )
    mamba = replace(delta, delta=False, together=sizes.heads.group, gate_first=True, step_limits=(0.1, 2.0), taps=3)
    for label, rule in (("delta rule", delta), ("Mamba-2", mamba)):
        for step, chunks in (
            ("decode", [(1, 9)] * sizes.num_decode_seqs),
            ("prefill", [(sizes.num_prefill_tokens // 4,) * 2, (1, 1), (2, 17)]),
        ):
            yield KernelCase(f"{label} {step}", partial(workloads.recurrence_workload, chunks=chunks, rule=rule))


def _encoder_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    whole = [(sizes.num_prefill_tokens // 4, sizes.num_prefill_tokens // 4), (1, 1), (33, 33)]
    yield KernelCase(
        "attention, encoder", partial(workloads.attention_workload, chunks=whole, heads=Heads(12, 12, 32, causal=False))
    )
    yield KernelCase(
        "layer_norm, gelu and pool", partial(workloads.encoder_layers_workload, chunks=whole, width=sizes.hidden_size)
    )


def _moe_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    grouped = Routing(6, sigmoid=True, groups=4, top_groups=2, normalize=False, scale=2.5)
    by_best = Routing(4, groups=4, top_groups=2, best_alone=True)
    for label, routing in (("softmax", Routing(8)), ("sigmoid, grouped", grouped), ("softmax, grouped", by_best)):
        yield KernelCase(
            f"route {label}",
            partial(
                workloads.route_workload, num_tokens=sizes.num_decode_seqs, experts=sizes.num_experts, routing=routing
            ),
        )
    yield KernelCase(
        "place", partial(workloads.place_workload, num_tokens=sizes.num_decode_seqs, experts=sizes.num_experts)
    )
    for num_tokens in (1, sizes.num_decode_seqs, sizes.num_prefill_tokens // 8, sizes.num_prefill_tokens):
        speed: SpeedRequirement = "wgmma" if num_tokens > sizes.num_decode_seqs else "streaming"
        yield KernelCase(
            f"experts {num_tokens} rows", partial(moe_workload, num_tokens=num_tokens, sizes=sizes), speed=speed
        )
    yield KernelCase(
        "experts with biases", partial(moe_workload, num_tokens=sizes.num_decode_seqs, sizes=sizes, biased=True)
    )
    ungated = partial(moe_workload, num_tokens=sizes.num_decode_seqs, sizes=sizes, gated=False, adapted=True)
    yield KernelCase("experts without gates, with adapters", ungated)
    yield KernelCase(
        "experts' weighted inputs",
        partial(expert_inputs_workload, num_tokens=sizes.num_decode_seqs, width=sizes.hidden_size),
    )


def _lora_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    for num_tokens in (sizes.num_decode_seqs, sizes.num_prefill_tokens):
        yield KernelCase(
            f"adapters {num_tokens} rows", partial(workloads.lora_workload, num_tokens=num_tokens, sizes=sizes)
        )
    yield KernelCase(
        "adapters, gated", partial(workloads.lora_gated_workload, num_tokens=sizes.num_decode_seqs, sizes=sizes)
    )
    yield KernelCase(
        "adapters, embedding", partial(workloads.lora_embedding_workload, num_tokens=sizes.num_decode_seqs, sizes=sizes)
    )
    yield KernelCase(
        "adapters, experts", partial(moe_workload, num_tokens=sizes.num_decode_seqs, sizes=sizes, adapted=True)
    )


def _sampling_cases(sizes: CaseSizes) -> Iterator[KernelCase]:
    # The settings are the temperature, top-k, top-p and min-p.
    for label, settings in {"greedy": (0, 0, 1, 0), "plain": (1, 0, 1, 0), "filtered": (0.7, 20, 0.8, 0.01)}.items():
        yield KernelCase(
            f"sample {label}",
            partial(
                workloads.sample_workload, num_tokens=sizes.num_decode_seqs, vocab=sizes.vocab_size, settings=settings
            ),
            speed="streaming",
        )
    yield KernelCase(
        "score", partial(workloads.logprobs_workload, num_tokens=sizes.num_decode_seqs, vocab=sizes.vocab_size)
    )
    yield KernelCase(
        "log normalizers",
        partial(workloads.log_normalizers_workload, num_tokens=sizes.num_decode_seqs, vocab=sizes.vocab_size),
    )
