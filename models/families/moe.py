"""Reads each kind of mixture of experts (MoE) from config.json, under the name of the family that introduced it."""

from collections.abc import Mapping
from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import Routing
from shoal.models.families.config_keys import read_choice, read_positive_float, read_positive_int
from shoal.models.loading.headers import TensorHeader
from shoal.models.spec import DecoderSpec, HFConfig, MLPNames, MoESpec


def _stacks_in(module: str) -> MLPNames:
    return MLPNames.with_prefix(module, "gate_up_proj", "gate_up_proj", "down_proj")


_STACKS = _stacks_in("mlp.experts")


def granite(config: HFConfig) -> MoESpec:
    """Reads Granite's experts, which are stacked with fused gate and up matrices, and may have a shared expert."""
    fused = ("input_linear", "input_linear", "output_linear")
    moe = mixtral(config)
    shared_size = 0
    if config.get("shared_intermediate_size"):
        shared_size = read_positive_int(config, "shared_intermediate_size")
    return replace(
        moe,
        router="block_sparse_moe.router.layer",
        names=MLPNames.with_prefix("block_sparse_moe", *fused),
        shared_intermediate_size=shared_size,
        shared_names=MLPNames.with_prefix("shared_mlp", *fused),
    )


def mixtral(config: HFConfig) -> MoESpec:
    """Reads Mixtral's experts: a softmax router whose top-k weights are normalized."""
    return MoESpec(
        num_experts=read_positive_int(config, "num_local_experts", 8),
        intermediate_size=read_positive_int(config, "intermediate_size"),
        routing=Routing(read_positive_int(config, "num_experts_per_tok", 2)),
        router="block_sparse_moe.gate",
        names=MLPNames.with_prefix("block_sparse_moe.experts.{}", "w1", "w3", "w2"),
    )


def qwen3(config: HFConfig) -> MoESpec:
    """Reads Qwen3's experts, whose top-k weights are normalized only if the config says so."""
    return MoESpec(
        num_experts=read_positive_int(config, "num_experts", config.get("num_local_experts", 128)),
        intermediate_size=read_positive_int(config, "moe_intermediate_size", 768),
        routing=Routing(
            read_positive_int(config, "num_experts_per_tok", 8), normalize=bool(config.get("norm_topk_prob"))
        ),
        router="mlp.gate",
        names=MLPNames.with_prefix("mlp.experts.{}"),
    )


def qwen2(config: HFConfig) -> MoESpec:
    """Reads Qwen2's experts, which are Qwen3's with a gated shared expert."""
    return replace(
        qwen3(config),
        shared_intermediate_size=read_positive_int(config, "shared_expert_intermediate_size", 5632),
        shared_names=MLPNames.with_prefix("mlp.shared_expert"),
        shared_gate="mlp.shared_expert_gate",
    )


def gpt_oss(config: HFConfig) -> MoESpec:
    """Reads gpt-oss's experts, which are stacked, interleaved and biased."""
    return replace(mixtral(config), router="mlp.router", names=_STACKS, interleaved=True, omits_weight_suffix=True)


def deepseek(config: HFConfig) -> MoESpec:
    """Reads experts with biased sigmoid scores, grouped top-k and shared experts, as dots1 and GLM have too."""
    intermediate_size = read_positive_int(config, "moe_intermediate_size", 1408)
    return MoESpec(
        num_experts=read_positive_int(config, "n_routed_experts"),
        intermediate_size=intermediate_size,
        routing=Routing(
            top_k=read_positive_int(config, "num_experts_per_tok"),
            sigmoid=True,
            groups=read_positive_int(config, "n_group", 1),
            top_groups=read_positive_int(config, "topk_group", 1),
            normalize=bool(config.get("norm_topk_prob")),
            scale=read_positive_float(config, "routed_scaling_factor"),
        ),
        router="mlp.gate",
        names=MLPNames.with_prefix("mlp.experts.{}"),
        correction_bias="mlp.gate.e_score_correction_bias",
        shared_intermediate_size=intermediate_size * read_positive_int(config, "n_shared_experts"),
        shared_names=MLPNames.with_prefix("mlp.shared_experts"),
        float32_router=bool(config.get("float32_router")),  # no published config has this key; a family's defaults do
    )


def deepseek_v2(config: HFConfig) -> MoESpec:
    """Reads DeepSeek-V2's experts, which have softmax scores, and score each group by its best expert alone."""
    read_choice(config, "scoring_func", "softmax")
    method = read_choice(config, "topk_method", "greedy", "group_limited_greedy")
    if config.get("norm_topk_prob"):
        raise StartupError("norm_topk_prob is not supported in DeepSeek-V2, whose implementations disagree on it")
    if method == "greedy":
        config = config | {"n_group": 1, "topk_group": 1}
    moe = deepseek(config)
    return replace(moe, routing=replace(moe.routing, sigmoid=False, best_alone=True), correction_bias=None)


def deepseek_v3(config: HFConfig) -> MoESpec:
    """Reads DeepSeek-V3's experts, and refuses any other way of scoring them."""
    read_choice(config, "scoring_func", "sigmoid")
    read_choice(config, "topk_method", "noaux_tc")
    return deepseek(config)


def with_stored_expert_layout(spec: DecoderSpec, headers: Mapping[str, TensorHeader]) -> DecoderSpec:
    """Returns the spec with the expert names and layout that this checkpoint has.

    Some checkpoints have their experts stacked, either as transformers holds them in memory or transposed.
    """
    moe = spec.moe
    if not moe or moe.interleaved or not moe.names.gate:
        return spec
    module = moe.names.gate.partition(".{}")[0]
    names = _stacks_in(module) if module in ("experts", "feed_forward.experts") else _STACKS
    stacks = [headers.get(f"{spec.layer_name(spec.moe_layers[0])}.{name}") for name in (names.gate, names.down)]
    shapes = [stack.shape[1:] for stack in stacks if stack]
    if not shapes:
        return spec
    transposed = shapes == [(spec.hidden_size, 2 * moe.intermediate_size), (moe.intermediate_size, spec.hidden_size)]
    return replace(spec, moe=replace(moe, names=names, omits_weight_suffix=True, transposed=transposed))


def validate_moe_spec(moe: MoESpec) -> MoESpec:
    """Returns its argument. Raises StartupError if the routing does not fit the number of experts."""
    num_experts = moe.num_experts
    routing = moe.routing
    if routing.groups > 1 and (num_experts % routing.groups or num_experts < 2 * routing.groups):
        raise StartupError(f"config.json has {num_experts} experts, which do not make {routing.groups} equal groups")
    if routing.top_groups > routing.groups or routing.top_k > num_experts // routing.groups * routing.top_groups:
        raise StartupError(f"config.json sends a token to {routing.top_k} experts, more than it may choose from")
    return moe
