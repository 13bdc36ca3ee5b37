"""The features that are tried in pairs: how each is turned on, what it does to a fleet, and how that shows."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

EVERYTHING = frozenset({"weights", "kv_cache", "cuda_graph"})
LETTERS = "[a-e]+"
LIKELY_TOKENS = [ord("a"), ord("c")]  # by every call's bias, so that even a seeded drafter is often right
OTHER_POOL_REPLICA = "apart"  # the replica of the other pool


@dataclass(frozen=True, eq=False)
class Feature:
    name: str
    settings: dict = field(default_factory=dict)  # {stock} is the folder of the checkpoints, and {scratch} the fleet's
    body: dict = field(default_factory=dict)  # of a call that generates
    calls: slice = field(default_factory=lambda: slice(None))  # that have that
    family: str = ""
    vectors: bool = False
    one_of: str = ""  # those with the same are alternatives
    decides: bool = False  # it changes bits. Without all the others, a fleet must give the same ones
    slightly: bool = False  # only as rounding does
    before: Callable | None = None  # the calls are sent
    midway: Callable | None = None  # through their streams
    shows: Callable = lambda fleet: True

    def goes_with(self, other):
        alternatives = self.one_of and self.one_of == other.one_of
        return not (alternatives or (self.vectors and other.body) or (other.vectors and self.body))


class EveryThirdProcessor:
    """A logits processor, that keeps every third token from being one of the likely."""

    def __call__(self, prompt, output, logits):
        if len(output) % 3 == 2:
            logits[LIKELY_TOKENS] = -math.inf


async def fill_store(fleet):
    await fleet.start("earlier")
    await fleet.ask_briefly()
    await fleet.retire("earlier")


async def start_prefill_pool(fleet):
    """Texts for vectors never leave it, so then it is the pool that things are done to."""
    fleet.prefills = fleet.setup.vectors
    await fleet.start(OTHER_POOL_REPLICA, prefills=not fleet.prefills)


async def rebalance(fleet):
    group = fleet.replicas[fleet.serving].group
    target = np.roll(group.expert_stats().placement, 1, axis=1)
    group.move_experts(target)
    await fleet.until(lambda: (group.expert_stats().placement == target).all())


async def make_weights(fleet):
    fleet.setup.new_weights()


async def push_weights(fleet, **stance):
    await fleet.converge(version="pushed", manifest=await fleet.stage(fleet.setup.new_weights()), **stance)


async def sleep(fleet, meanwhile=None):
    fleet.gateway.dispatcher.set_pause_mode("retract", asleep=True)
    await fleet.converge(asleep=EVERYTHING)
    if meanwhile:
        await meanwhile(fleet)
    await fleet.converge(asleep=frozenset())
    fleet.gateway.dispatcher.set_pause_mode("none", asleep=False)


async def migrate(fleet):
    await fleet.retire(await fleet.start_successor())


async def fail_over(fleet):
    fleet.kill(await fleet.start_successor())


def every_stream(outcome):
    return lambda fleet: all(
        any(leg.outcome == outcome and leg.replica_id != OTHER_POOL_REPLICA for leg in stream.attempts)
        for stream in fleet.streams
    )


def accepted_drafts(fleet):
    return any(replica.group.stats().drafts.num_accepted_tokens for replica in fleet.replicas.values())


def began_in_the_prefill_pool(fleet):
    ends = {
        (own.attempts[0].replica == OTHER_POOL_REPLICA, own.attempts[-1].replica == OTHER_POOL_REPLICA)
        for own in fleet.streams
    }
    return ends == {(not fleet.prefills, False)}


def used_both_engines(fleet):
    return {lane.number for lane in fleet.gateway.dispatcher.lanes if lane.last_used >= 0} == {0, 1}


def loaded_pages(fleet):
    return any(own.group.kv_store_stats().get(("bytes", "file", "load")) for own in fleet.replicas.values())


def kept_to_letters(fleet):
    return all(re.fullmatch(LETTERS, bytes(output.token for output in own).decode()) for own in fleet.outputs)


def strayed_in_turn(fleet):
    return all(output.token not in LIKELY_TOKENS for output in fleet.outputs[0][2::3])


def drafter(name, source):
    settings = {"speculative": source, "speculative_length": "fixed", "num_speculative_tokens": 2}
    return Feature(name, settings, one_of="drafter", shows=accepted_drafts)


def weight_sync(name, push):
    def shows(fleet):
        return all(own[0].weight_version != own[-1].weight_version for own in fleet.outputs)

    return Feature(name, one_of="sync", before=make_weights, midway=push, shows=shows)


def kind(name, family, **others):
    return Feature(name, family=family, one_of="model", **others)


_SPARSE = {"sparse_attention": "kvstar", "sparse_min_tokens": 128}
_EXPERTS = {"enable_expert_parallel": True}

IMAGES = kind("Images", "qwen3_vl_moe")
ADAPTER = Feature("LoRA", decides=True)
BLEND = Feature("Blend", {"blend": True}, decides=True)
MTP_HEAD = drafter("The model's own head", "mtp")
QUANTIZED_CHECKPOINT = Feature("Quantized checkpoint", shows=lambda fleet: fleet.traits.packed)
MIGRATION = Feature("Migration", midway=migrate, shows=every_stream("moved"))
FAILOVER = Feature("Failover", midway=fail_over, shows=every_stream("lost"))
PREFILL_POOL = Feature(
    "Prefill pool",
    {"prefill_replicas": 1, "prefill_min_tokens": 100},
    before=start_prefill_pool,
    shows=began_in_the_prefill_pool,
)
KEEPING_KV = weight_sync("Weight sync that keeps KV", functools.partial(push_weights, keep_kv=True))
WEIGHT_SYNCS = [
    weight_sync("Weight sync", push_weights),
    KEEPING_KV,
    weight_sync("Weight sync in sleep", functools.partial(sleep, meanwhile=push_weights)),
]

# Those that act on a fleet do so in this order.
FEATURES = [
    Feature("Moving experts", _EXPERTS | {"tensor_parallel_size": 2, "redundant_experts": 2}, midway=rebalance),
    *WEIGHT_SYNCS,
    Feature("Sleep", midway=sleep, shows=every_stream("retracted")),
    MIGRATION,
    FAILOVER,
    Feature("Tensor parallelism", {"tensor_parallel_size": 2}, decides=True, slightly=True),
    Feature("Pipeline stages", {"pipeline_parallel_size": 2}, shows=lambda fleet: fleet.traits.stages == 2),
    Feature(
        "Two micro-batches",
        _EXPERTS | {"tensor_parallel_size": 2, "enable_dbo": True},
        shows=lambda fleet: fleet.traits.micro_batches == 2,
    ),
    Feature("Data-parallel attention", _EXPERTS | {"data_parallel_size": 2}, shows=used_both_engines),
    Feature("Overlapped steps", {"async_scheduling": True}, shows=lambda fleet: fleet.traits.async_scheduling),
    Feature("KV store", {"kv_store": "file://{scratch}/kv?timeout=20"}, before=fill_store, shows=loaded_pages),
    PREFILL_POOL,
    ADAPTER,
    Feature("Grammars", body={"regex": LETTERS}, decides=True, shows=kept_to_letters),
    Feature(
        "Logits processors",
        {"logits_processors": (f"turns={__name__}:EveryThirdProcessor",)},
        body={"logits_processors": ["turns"]},
        calls=slice(1),  # since no one guesses for those
        decides=True,
        shows=strayed_in_turn,
    ),
    Feature("Quantized weights", {"quantization": "int8"}, decides=True, slightly=True),
    QUANTIZED_CHECKPOINT,
    Feature("Quantized KV", {"kv_cache_dtype": "int8"}, decides=True, slightly=True),
    drafter("N-gram guesses", "ngram"),
    drafter("Draft model", "{stock}/draft"),
    drafter("EAGLE head", "{stock}/head"),
    MTP_HEAD,
    Feature("Sparse attention", _SPARSE, one_of="sparse", decides=True),
    Feature(
        "Sparse with offload",
        _SPARSE | {"sparse_offload_bytes": 2 << 20, "kv_cache_memory_bytes": 64 << 20},
        one_of="sparse",
        decides=True,
        shows=lambda fleet: fleet.traits.num_copied,
    ),
    BLEND,
    Feature("ReRoPE", {"rerope_window": 64}, decides=True),
    IMAGES,
    kind("Sliding windows", "gpt_oss"),
    kind("Recurrent layers", "qwen3_next"),
    kind("Latent attention", "deepseek_v3"),
    kind("Hosted architecture", "olmoe"),
    kind("Encoder", "bert", vectors=True),
    kind("Decoder that embeds", "qwen3_moe", settings={"convert": "embed"}, vectors=True),
]

# No one fleet here can show these. The family with the first two is recurrent, and migration leaves a prefill pool.
UNTESTABLE_SETS = [{IMAGES, MTP_HEAD, BLEND}, *({own, PREFILL_POOL, MIGRATION} for own in FEATURES if own.vectors)]
