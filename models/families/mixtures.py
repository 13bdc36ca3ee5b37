"""The kinds of mixture, each under the name of the family that brought it."""

from collections.abc import Mapping
from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.kernels.shapes import Routing
from shoal.models.families.keys import choice, count, factor
from shoal.models.headers import Header
from shoal.models.spec import Config, DecoderSpec, MixtureSpec, MlpNames

_STACKS = MlpNames.under("mlp.experts", "gate_up_proj", "gate_up_proj", "down_proj")


def granite(config: Config) -> MixtureSpec:
    fused = ("input_linear", "input_linear", "output_linear")
    return replace(
        mixtral(config),
        router="block_sparse_moe.router.layer",
        names=MlpNames.under("block_sparse_moe", *fused),
        shared_inner=count(config, "shared_intermediate_size") if config.get("shared_intermediate_size") else 0,
        shared_names=MlpNames.under("shared_mlp", *fused),
    )


def mixtral(config: Config) -> MixtureSpec:
    return MixtureSpec(
        experts=count(config, "num_local_experts", 8),
        inner=count(config, "intermediate_size"),
        routing=Routing(count(config, "num_experts_per_tok", 2)),
        router="block_sparse_moe.gate",
        names=MlpNames.under("block_sparse_moe.experts.{}", "w1", "w3", "w2"),
    )


def qwen3(config: Config) -> MixtureSpec:
    return MixtureSpec(
        experts=count(config, "num_experts", config.get("num_local_experts", 128)),
        inner=count(config, "moe_intermediate_size", 768),
        routing=Routing(count(config, "num_experts_per_tok", 8), normalize=bool(config.get("norm_topk_prob"))),
        router="mlp.gate",
        names=MlpNames.under("mlp.experts.{}"),
    )


def qwen2(config: Config) -> MixtureSpec:
    return replace(
        qwen3(config),
        shared_inner=count(config, "shared_expert_intermediate_size", 5632),
        shared_names=MlpNames.under("mlp.shared_expert"),
        shared_gate="mlp.shared_expert_gate",
    )


def gpt_oss(config: Config) -> MixtureSpec:
    return replace(mixtral(config), router="mlp.router", names=_STACKS, woven=True, bare=True)


def deepseek(config: Config) -> MixtureSpec:
    inner = count(config, "moe_intermediate_size", 1408)
    return MixtureSpec(
        experts=count(config, "n_routed_experts"),
        inner=inner,
        routing=Routing(
            top_k=count(config, "num_experts_per_tok"),
            sigmoid=True,
            groups=count(config, "n_group", 1),
            top_groups=count(config, "topk_group", 1),
            normalize=bool(config.get("norm_topk_prob")),
            scale=factor(config, "routed_scaling_factor"),
        ),
        router="mlp.gate",
        names=MlpNames.under("mlp.experts.{}"),
        choice_bias="mlp.gate.e_score_correction_bias",
        shared_inner=inner * count(config, "n_shared_experts"),
        shared_names=MlpNames.under("mlp.shared_experts"),
    )


def deepseek_v2(config: Config) -> MixtureSpec:
    choice(config, "scoring_func", "softmax")
    method = choice(config, "topk_method", "greedy", "group_limited_greedy")
    if config.get("norm_topk_prob"):
        raise StartupError("norm_topk_prob is not supported in DeepSeek-V2, whose implementations disagree on it")
    mixture = deepseek(config | {"n_group": 1, "topk_group": 1} if method == "greedy" else config)
    return replace(mixture, routing=replace(mixture.routing, sigmoid=False, best_alone=True), choice_bias=None)


def deepseek_v3(config: Config) -> MixtureSpec:
    choice(config, "scoring_func", "sigmoid")
    choice(config, "topk_method", "noaux_tc")
    return deepseek(config)


def as_stored(spec: DecoderSpec, headers: Mapping[str, Header]) -> DecoderSpec:
    """Some checkpoints have their experts stacked, as transformers holds them in memory or else transposed."""
    if not (own := spec.mixture) or own.woven:
        return spec
    stacks = [headers.get(f"{spec.layer_name(spec.sparse_layers[0])}.{name}") for name in (_STACKS.gate, _STACKS.down)]
    if not (shapes := [stack.shape[1:] for stack in stacks if stack]):
        return spec
    transposed = shapes == [(spec.width, 2 * own.inner), (own.inner, spec.width)]
    return replace(spec, mixture=replace(own, names=_STACKS, bare=True, transposed=transposed))


def checked(mixture: MixtureSpec) -> MixtureSpec:
    experts, routing = mixture.experts, mixture.routing
    if routing.groups > 1 and (experts % routing.groups or experts < 2 * routing.groups):
        raise StartupError(f"config.json has {experts} experts, which do not make {routing.groups} equal groups")
    if routing.top_groups > routing.groups or routing.top_k > experts // routing.groups * routing.top_groups:
        raise StartupError(f"config.json sends a token to {routing.top_k} experts, more than it may choose from")
    return mixture
