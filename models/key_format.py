"""Version 1 of the text that describes a model in the keys of its KV pages.

Stored pages are found by a hash of this text, so the text for a given model must never change. The names below are
therefore part of the stored format, and do not follow the names in the code.

A new field that decides a bit must be added here, or two different models would share pages. Add it only when it
differs from its default, so that the keys of existing models stay the same.
"""

from functools import singledispatch

from shoal.kernels.shapes import Gate, Routing
from shoal.kernels.sieve import Sieve
from shoal.models.long.policies import Budget
from shoal.models.quantized.packed import Form
from shoal.models.spec import (
    BlockSpec,
    DecoderSpec,
    Dense,
    EncoderSpec,
    EndNames,
    IndexerSpec,
    LatentSpec,
    LayerSpec,
    MixtureSpec,
    MlpNames,
    PoolerSpec,
    RecurrentSpec,
    Scales,
    VisionSpec,
)
from shoal.models.vision.geometry import Grid, Tiles


@singledispatch
def describe(value: object) -> str:
    """Returns the stored form of a value. Raises TypeError for a type that has none."""
    if value is None or isinstance(value, bool | int | float | str | bytes | range):
        return repr(value)
    if type(value) is tuple:
        return f"({describe(value[0])},)" if len(value) == 1 else f"({', '.join(map(describe, value))})"
    if type(value) is list:
        return f"[{', '.join(map(describe, value))}]"
    if type(value) is dict:
        members = (f"{describe(key)}: {describe(member)}" for key, member in value.items())
        return f"{{{', '.join(members)}}}"
    raise TypeError(f"{type(value).__name__} has no stored form; add one to {__name__}")


def describe_record(name: str, /, **fields: object) -> str:
    """Returns the stored form of a record with that stored name and those stored fields."""
    members = (f"{key}={describe(value)}" for key, value in fields.items())
    return f"{name}({', '.join(members)})"


@describe.register
def _(spec: DecoderSpec) -> str:
    return describe_record(
        "DecoderSpec",
        vocab_size=spec.vocab_size,
        width=spec.width,
        mlp_width=spec.mlp_width,
        query_heads=spec.query_heads,
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        norm_eps=spec.norm_eps,
        tied=spec.tied,
        dtype=spec.dtype,
        rope=spec.rope,
        max_positions=spec.max_positions,
        layers=spec.layers,
        mixture=spec.mixture,
        scales=spec.scales,
        block=spec.block,
        names=spec.names,
        latent=spec.latent,
        recurrent=spec.recurrent,
        window_rope=spec.window_rope,
        draft_layers=spec.draft_layers,
        vision=spec.vision,
        encoder=spec.encoder,
        pooler=spec.pooler,
        hosted=spec.hosted,
        prefix=spec.prefix,
    )


@describe.register
def _(spec: LayerSpec) -> str:
    return describe_record(
        "LayerSpec",
        window=spec.window,
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        mlp_bias=spec.mlp_bias,
        qk_norm=spec.qk_norm,
        sparse=spec.sparse,
        attends=spec.attends,
        recurs=spec.recurs,
        feeds=spec.feeds,
    )


@describe.register
def _(spec: BlockSpec) -> str:
    return describe_record(
        "BlockSpec",
        input_norm=spec.input_norm,
        attention=spec.attention,
        gated_attention=spec.gated_attention,
        qkv=spec.qkv,
        interleaved=spec.interleaved,
        sinks=spec.sinks,
        mlp=spec.mlp,
        gate=spec.gate,
        mlp_norm=spec.mlp_norm,
        after_norms=spec.after_norms,
        norm_offset=spec.norm_offset,
    )


@describe.register
def _(spec: MlpNames) -> str:
    return describe_record("MlpNames", gate=spec.gate, up=spec.up, down=spec.down)


@describe.register
def _(spec: EndNames) -> str:
    return describe_record(
        "EndNames", embedding=spec.embedding, norm=spec.norm, spare=spec.spare, in_memory=spec.in_memory
    )


@describe.register
def _(spec: Scales) -> str:
    return describe_record(
        "Scales",
        embedding=spec.embedding,
        residual=spec.residual,
        attention=spec.attention,
        logits=spec.logits,
        attention_cap=spec.attention_cap,
        logits_cap=spec.logits_cap,
        before_attention=spec.before_attention,
        after_attention=spec.after_attention,
        gate=spec.gate,
        after_mlp=spec.after_mlp,
    )


@describe.register
def _(spec: Gate) -> str:
    return describe_record("Gate", linear=spec.linear, cubic=spec.cubic, limit=spec.limit, shift=spec.shift)


@describe.register
def _(spec: MixtureSpec) -> str:
    return describe_record(
        "MixtureSpec",
        experts=spec.experts,
        inner=spec.inner,
        routing=spec.routing,
        router=spec.router,
        names=spec.names,
        choice_bias=spec.choice_bias,
        shared_inner=spec.shared_inner,
        shared_names=spec.shared_names,
        shared_gate=spec.shared_gate,
        woven=spec.woven,
        bare=spec.bare,
        transposed=spec.transposed,
    )


@describe.register
def _(spec: Routing) -> str:
    return describe_record(
        "Routing",
        top_k=spec.top_k,
        sigmoid=spec.sigmoid,
        groups=spec.groups,
        top_groups=spec.top_groups,
        normalize=spec.normalize,
        scale=spec.scale,
        best_alone=spec.best_alone,
    )


@describe.register
def _(spec: LatentSpec) -> str:
    return describe_record(
        "LatentSpec",
        rank=spec.rank,
        query_rank=spec.query_rank,
        plain=spec.plain,
        value=spec.value,
        indexer=spec.indexer,
    )


@describe.register
def _(spec: IndexerSpec) -> str:
    return describe_record("IndexerSpec", heads=spec.heads, size=spec.size, top=spec.top)


@describe.register
def _(spec: RecurrentSpec) -> str:
    return describe_record(
        "RecurrentSpec",
        module=spec.module,
        heads=spec.heads,
        groups=spec.groups,
        key=spec.key,
        value=spec.value,
        taps=spec.taps,
        delta=spec.delta,
        by_group=spec.by_group,
        together=spec.together,
        gate_first=spec.gate_first,
        step_limits=spec.step_limits,
        tap_bias=spec.tap_bias,
        input_bias=spec.input_bias,
        output_bias=spec.output_bias,
        input_gain=spec.input_gain,
        gains=spec.gains,
        output_gain=spec.output_gain,
    )


@describe.register
def _(spec: EncoderSpec) -> str:
    return describe_record(
        "EncoderSpec",
        layers=spec.layers,
        attention=spec.attention,
        attention_norm=spec.attention_norm,
        up=spec.up,
        down=spec.down,
        mlp_norm=spec.mlp_norm,
        classifier=spec.classifier,
        segments=spec.segments,
        first_position=spec.first_position,
    )


@describe.register
def _(spec: PoolerSpec) -> str:
    return describe_record(
        "PoolerSpec",
        modes=spec.modes,
        steps=spec.steps,
        size=spec.size,
        normalize=spec.normalize,
        labels=spec.labels,
        sigmoid=spec.sigmoid,
        independent=spec.independent,
        prompts=spec.prompts,
        lower_case=spec.lower_case,
        templated=spec.templated,
    )


@describe.register
def _(spec: Dense) -> str:
    return describe_record("Dense", name=spec.name, activation=spec.activation, file=spec.file)


@describe.register
def _(spec: VisionSpec) -> str:
    return describe_record(
        "VisionSpec",
        modules=spec.modules,
        weights=spec.weights,
        token=spec.token,
        geometry=spec.geometry,
        deep=spec.deep,
        axes=spec.axes,
    )


@describe.register
def _(spec: Tiles) -> str:
    return describe_record(
        "Tiles",
        mean=spec.mean,
        std=spec.std,
        resample=spec.resample,
        longest=spec.longest,
        tile=spec.tile,
        tokens=spec.tokens,
        splits=spec.splits,
    )


@describe.register
def _(spec: Grid) -> str:
    return describe_record(
        "Grid",
        mean=spec.mean,
        std=spec.std,
        resample=spec.resample,
        cell=spec.cell,
        fewest_pixels=spec.fewest_pixels,
        most_pixels=spec.most_pixels,
    )


@describe.register
def _(spec: Form) -> str:
    return describe_record("Form", kind=spec.kind, group=spec.group, order=spec.order)


@describe.register
def _(spec: Sieve) -> str:
    return describe_record(
        "Sieve",
        picks=spec.picks,
        vote=spec.vote,
        merged=spec.merged,
        channels=spec.channels,
        every=spec.every,
        lag=spec.lag,
        window=spec.window,
    )


@describe.register
def _(spec: Budget) -> str:
    return describe_record("Budget", share=spec.share, least=spec.least, most=spec.most)
