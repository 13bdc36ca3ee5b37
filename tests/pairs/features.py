"""The features that are tried in pairs: how each is turned on, what it does to a fleet, and how that took_effect."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

ALL_MEMORY = frozenset({"weights", "kv_cache", "cuda_graph"})
LETTERS = "[a-e]+"
LIKELY_TOKENS = [ord("a"), ord("c")]  # every call's logit bias favours these, so even a random drafter is often right
OTHER_POOL_REPLICA = "apart"  # the name of the replica in the pool that nothing is done to


@dataclass(frozen=True, eq=False)
class Feature:
    """One feature: the settings and request fields that turn it on, what is done to a fleet, and how to see it work."""

    name: str
    # Model settings. {checkpoints} stands for the folder of the test checkpoints, and {scratch} for the fleet's folder.
    settings: dict = field(default_factory=dict)
    body: dict = field(default_factory=dict)  # fields of a chat request
    calls: slice = field(default_factory=lambda: slice(None))  # which of the calls have those fields
    family: str = ""  # the model family, if the feature is a kind of model
    is_pooling: bool = False  # the model returns embeddings rather than tokens
    one_of: str = ""  # features with the same value are alternatives, and so not a pair
    changes_output: bool = False  # a fleet must give the bits of an engine that has only the features with this flag
    slightly: bool = False  # it changes the output only as rounding does
    before: Callable | None = None  # is done to the fleet before the calls are sent
    midway: Callable | None = None  # is done to the fleet while the calls are streaming
    took_effect: Callable = lambda fleet: True  # is asked of the fleet afterwards

    def goes_with(self, other):
        """Returns whether two features make a pair. A pooling model makes none with a field of chat requests."""
        if self.one_of and self.one_of == other.one_of:
            return False
        return not ((self.is_pooling and other.body) or (other.is_pooling and self.body))


class EveryThirdProcessor:
    """A logits processor that forbids LIKELY_TOKENS at every third position."""

    def __call__(self, prompt, output, logits):
        if len(output) % 3 == 2:
            logits[LIKELY_TOKENS] = -math.inf


async def fill_store(fleet):
    await fleet.start("earlier")
    await fleet.ask_briefly()
    await fleet.retire("earlier")


async def start_prefill_pool(fleet):
    """Starts the other pool's replica. Pooling requests stay in the prefill pool, so for them that one is disturbed."""
    fleet.prefills = fleet.scenario.is_pooling
    await fleet.start(OTHER_POOL_REPLICA, prefills=not fleet.prefills)


async def rebalance(fleet):
    group = fleet.replicas[fleet.serving].group
    target = np.roll(group.expert_stats().placement, 1, axis=1)
    group.move_experts(target)
    await fleet.until(lambda: (group.expert_stats().placement == target).all())


async def make_weights(fleet):
    fleet.scenario.new_weights()


async def push_weights(fleet, **engine_state):
    await fleet.converge(version="pushed", manifest=await fleet.stage(fleet.scenario.new_weights()), **engine_state)


async def sleep(fleet, meanwhile=None):
    fleet.gateway.router.set_hold_mode("retract", asleep=True)
    await fleet.converge(asleep=ALL_MEMORY)
    if meanwhile:
        await meanwhile(fleet)
    await fleet.converge(asleep=frozenset())
    fleet.gateway.router.set_hold_mode("none", asleep=False)


async def migrate(fleet):
    await fleet.retire(await fleet.start_successor())


async def fail_over(fleet):
    fleet.kill(await fleet.start_successor())


def every_stream_was(outcome):
    return lambda fleet: all(
        any(attempt.outcome == outcome and attempt.replica_id != OTHER_POOL_REPLICA for attempt in stream.attempts)
        for stream in fleet.streams
    )


def accepted_drafts(fleet):
    return any(replica.group.stats().drafts.num_accepted_tokens for replica in fleet.replicas.values())


def began_in_the_prefill_pool(fleet):
    ends = {
        (stream.attempts[0].replica_id == OTHER_POOL_REPLICA, stream.attempts[-1].replica_id == OTHER_POOL_REPLICA)
        for stream in fleet.streams
    }
    return ends == {(not fleet.prefills, False)}


def used_both_engines(fleet):
    return {engine.dp_rank for engine in fleet.gateway.router.engines if engine.last_used >= 0} == {0, 1}


def loaded_pages(fleet):
    return any(replica.group.kv_store_stats().get(("bytes", "file", "load")) for replica in fleet.replicas.values())


def kept_to_letters(fleet):
    texts = [bytes(output.token for output in outputs).decode() for outputs in fleet.outputs]
    return all(re.fullmatch(LETTERS, text) for text in texts)


def avoided_likely_tokens(fleet):
    return all(output.token not in LIKELY_TOKENS for output in fleet.outputs[0][2::3])


def drafter(name, source):
    settings = {"speculative": source, "speculative_length": "fixed", "num_speculative_tokens": 2}
    return Feature(name, settings, one_of="drafter", took_effect=accepted_drafts)


def weight_sync(name, push):
    def took_effect(fleet):
        return all(outputs[0].weight_version != outputs[-1].weight_version for outputs in fleet.outputs)

    return Feature(name, one_of="sync", before=make_weights, midway=push, took_effect=took_effect)


def model_kind(name, family, **others):
    return Feature(name, family=family, one_of="model", **others)


_SPARSE = {"sparse_attention": "kvstar", "sparse_min_tokens": 128}
_EXPERTS = {"enable_expert_parallel": True}

IMAGES = model_kind("Images", "qwen3_vl_moe")
ADAPTER = Feature("LoRA", changes_output=True)
BLEND = Feature("Blend", {"blend": True}, changes_output=True)
MTP_HEAD = drafter("MTP head", "mtp")
QUANTIZED_CHECKPOINT = Feature("Quantized checkpoint", took_effect=lambda fleet: fleet.traits.is_quantized)
MIGRATION = Feature("Migration", midway=migrate, took_effect=every_stream_was("moved"))
FAILOVER = Feature("Failover", midway=fail_over, took_effect=every_stream_was("lost"))
PREFILL_POOL = Feature(
    "Prefill pool",
    {"prefill_replicas": 1, "prefill_min_tokens": 100},
    before=start_prefill_pool,
    took_effect=began_in_the_prefill_pool,
)
KEEPING_KV = weight_sync("Weight sync that keeps KV", functools.partial(push_weights, keep_kv=True))
WEIGHT_SYNCS = [
    weight_sync("Weight sync", push_weights),
    KEEPING_KV,
    weight_sync("Weight sync in sleep", functools.partial(sleep, meanwhile=push_weights)),
]

# The features that do something to a fleet do it in this order.
FEATURES = [
    Feature("Expert rebalancing", _EXPERTS | {"tensor_parallel_size": 2, "redundant_experts": 2}, midway=rebalance),
    *WEIGHT_SYNCS,
    Feature("Sleep", midway=sleep, took_effect=every_stream_was("retracted")),
    MIGRATION,
    FAILOVER,
    Feature("Tensor parallelism", {"tensor_parallel_size": 2}, changes_output=True, slightly=True),
    Feature("Pipeline parallelism", {"pipeline_parallel_size": 2}, took_effect=lambda fleet: fleet.traits.stages == 2),
    Feature(
        "Dual-batch overlap",
        _EXPERTS | {"tensor_parallel_size": 2, "enable_dbo": True},
        took_effect=lambda fleet: fleet.traits.micro_batches == 2,
    ),
    Feature("Data-parallel attention", _EXPERTS | {"data_parallel_size": 2}, took_effect=used_both_engines),
    Feature("Async scheduling", {"async_scheduling": True}, took_effect=lambda fleet: fleet.traits.async_scheduling),
    Feature("KV store", {"kv_store": "file://{scratch}/kv?timeout=20"}, before=fill_store, took_effect=loaded_pages),
    PREFILL_POOL,
    ADAPTER,
    Feature("Grammars", body={"regex": LETTERS}, changes_output=True, took_effect=kept_to_letters),
    Feature(
        "Logits processors",
        {"logits_processors": (f"turns={__name__}:EveryThirdProcessor",)},
        body={"logits_processors": ["turns"]},
        calls=slice(1),  # only one, because such requests get no draft tokens
        changes_output=True,
        took_effect=avoided_likely_tokens,
    ),
    Feature("Quantized weights", {"quantization": "int8"}, changes_output=True, slightly=True),
    QUANTIZED_CHECKPOINT,
    Feature("Quantized KV", {"kv_cache_dtype": "int8"}, changes_output=True, slightly=True),
    drafter("N-gram speculation", "ngram"),
    drafter("Draft model", "{checkpoints}/draft"),
    drafter("EAGLE head", "{checkpoints}/head"),
    MTP_HEAD,
    Feature("Sparse attention", _SPARSE, one_of="sparse", changes_output=True),
    Feature(
        "Sparse with offload",
        _SPARSE | {"sparse_offload_bytes": 3 << 20, "kv_cache_memory_bytes": 64 << 20},
        one_of="sparse",
        changes_output=True,
        took_effect=lambda fleet: fleet.traits.num_copied,
    ),
    BLEND,
    Feature("ReRoPE", {"rerope_window": 64}, changes_output=True),
    IMAGES,
    model_kind("Sliding windows", "gpt_oss"),
    model_kind("Recurrent layers", "qwen3_next"),
    model_kind("Latent attention", "deepseek_v3"),
    model_kind("Transformers backend", "olmoe"),
    model_kind("Encoder", "bert", is_pooling=True),
    model_kind("Decoder as embedding model", "qwen3_moe", settings={"convert": "embed"}, is_pooling=True),
]

# No single fleet here can show all of one of these sets. The only family with both images and an MTP head is recurrent,
# which Blend refuses, and migration moves a pooling request out of the prefill pool.
UNTESTABLE_SETS = [
    {IMAGES, MTP_HEAD, BLEND},
    *({feature, PREFILL_POOL, MIGRATION} for feature in FEATURES if feature.is_pooling),
]
