"""The kinds of mixture, each under the name of the family that brought it."""

from collections.abc import Mapping
from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import Routing
from shoal.models.families.config_keys import read_choice, read_positive_float, read_positive_int
from shoal.models.loading.headers import TensorHeader
from shoal.models.spec import DecoderSpec, HFConfig, MLPNames, MoESpec

_STACKS = MLPNames.with_prefix("mlp.experts", "gate_up_proj", "gate_up_proj", "down_proj")


def granite(config: HFConfig) -> MoESpec:
    fused = ("input_linear", "input_linear", "output_linear")
    return replace(
        mixtral(config),
        router="block_sparse_moe.router.layer",
        names=MLPNames.with_prefix("block_sparse_moe", *fused),
        shared_intermediate_size=read_positive_int(config, "shared_intermediate_size")
        if config.get("shared_intermediate_size")
        else 0,
        shared_names=MLPNames.with_prefix("shared_mlp", *fused),
    )


def mixtral(config: HFConfig) -> MoESpec:
    return MoESpec(
        num_experts=read_positive_int(config, "num_local_experts", 8),
        intermediate_size=read_positive_int(config, "intermediate_size"),
        routing=Routing(read_positive_int(config, "num_experts_per_tok", 2)),
        router="block_sparse_moe.gate",
        names=MLPNames.with_prefix("block_sparse_moe.experts.{}", "w1", "w3", "w2"),
    )


def qwen3(config: HFConfig) -> MoESpec:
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
    return replace(
        qwen3(config),
        shared_intermediate_size=read_positive_int(config, "shared_expert_intermediate_size", 5632),
        shared_names=MLPNames.with_prefix("mlp.shared_expert"),
        shared_gate="mlp.shared_expert_gate",
    )


def gpt_oss(config: HFConfig) -> MoESpec:
    return replace(mixtral(config), router="mlp.router", names=_STACKS, interleaved=True, omits_weight_suffix=True)


def deepseek(config: HFConfig) -> MoESpec:
    inner = read_positive_int(config, "moe_intermediate_size", 1408)
    return MoESpec(
        num_experts=read_positive_int(config, "n_routed_experts"),
        intermediate_size=inner,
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
        shared_intermediate_size=inner * read_positive_int(config, "n_shared_experts"),
        shared_names=MLPNames.with_prefix("mlp.shared_experts"),
    )


def deepseek_v2(config: HFConfig) -> MoESpec:
    read_choice(config, "scoring_func", "softmax")
    method = read_choice(config, "topk_method", "greedy", "group_limited_greedy")
    if config.get("norm_topk_prob"):
        raise StartupError("norm_topk_prob is not supported in DeepSeek-V2, whose implementations disagree on it")
    mixture = deepseek(config | {"n_group": 1, "topk_group": 1} if method == "greedy" else config)
    return replace(mixture, routing=replace(mixture.routing, sigmoid=False, best_alone=True), correction_bias=None)


def deepseek_v3(config: HFConfig) -> MoESpec:
    read_choice(config, "scoring_func", "sigmoid")
    read_choice(config, "topk_method", "noaux_tc")
    return deepseek(config)


def with_stored_expert_layout(spec: DecoderSpec, headers: Mapping[str, TensorHeader]) -> DecoderSpec:
    """Some checkpoints have their experts stacked, as transformers holds them in memory or else transposed."""
    if not (own := spec.moe) or own.interleaved:
        return spec
    stacks = [headers.get(f"{spec.layer_name(spec.moe_layers[0])}.{name}") for name in (_STACKS.gate, _STACKS.down)]
    if not (shapes := [stack.shape[1:] for stack in stacks if stack]):
        return spec
    transposed = shapes == [(spec.hidden_size, 2 * own.intermediate_size), (own.intermediate_size, spec.hidden_size)]
    return replace(spec, moe=replace(own, names=_STACKS, omits_weight_suffix=True, transposed=transposed))


def validate_moe_spec(mixture: MoESpec) -> MoESpec:
    experts, routing = mixture.num_experts, mixture.routing
    if routing.groups > 1 and (experts % routing.groups or experts < 2 * routing.groups):
        raise StartupError(f"config.json has {experts} experts, which do not make {routing.groups} equal groups")
    if routing.top_groups > routing.groups or routing.top_k > experts // routing.groups * routing.top_groups:
        raise StartupError(f"config.json sends a token to {routing.top_k} experts, more than it may choose from")
    return mixture
