"""Version 1 of the text that describes a model in the keys of its KV pages.

Stored pages are found by a hash of this text, so the text for a given model must never change. The names below are
therefore part of the stored format, and do not follow the names in the code.

A new field that decides a bit must be added here, or two different models would share pages. Add it only when it
differs from its default, with `only_set`, so that the keys of existing models stay the same.
"""

from functools import singledispatch

from shoal.kernels.interface.page_selector import PageSelector
from shoal.kernels.interface.shapes import GatedActivation, Routing
from shoal.models.long_context.policies import SparseBudget
from shoal.models.quantization.tensors import CheckpointQuant
from shoal.models.spec import (
    BidirectionalImageSpec,
    BlockIndexerSpec,
    BlockSpec,
    CompressedAttentionSpec,
    DecoderSpec,
    EncoderSpec,
    FusedRows,
    GatedResidualSpec,
    HyperConnectionSpec,
    IndexerSpec,
    KeyCompression,
    KVHeadsSpec,
    LayerSpec,
    LogitScoreSpec,
    MLASpec,
    MLPNames,
    ModelScales,
    MoESpec,
    NgramEmbeddingSpec,
    PerLayerInputSpec,
    PoolerDenseSpec,
    PoolerSpec,
    QueryScaleSpec,
    RecurrentSpec,
    TopLevelNames,
    VisionSpec,
)
from shoal.models.vision.gemma_geometry import FixedSizeGeometry, TokenBudgetGeometry
from shoal.models.vision.geometry import GridGeometry, TileGeometry
from shoal.models.vision.padded_grid import PaddedGridGeometry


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


def only_set(**fields: object) -> dict[str, object]:
    """Returns those of the fields that are not None, zero, False or empty."""
    return {key: value for key, value in fields.items() if value}


@describe.register
def _(spec: DecoderSpec) -> str:
    return describe_record(
        "DecoderSpec",
        vocab_size=spec.vocab_size,
        width=spec.hidden_size,
        mlp_width=spec.intermediate_size,
        query_heads=spec.num_query_heads,
        kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        norm_eps=spec.norm_eps,
        tied=spec.has_tied_embeddings,
        dtype=spec.dtype,
        rope=spec.rope,
        max_positions=spec.max_positions,
        layers=spec.layers,
        mixture=spec.moe,
        scales=spec.scales,
        block=spec.block,
        names=spec.names,
        latent=spec.mla,
        recurrent=spec.recurrent,
        window_rope=spec.sliding_window_rope,
        draft_layers=spec.num_mtp_layers,
        vision=spec.vision,
        encoder=spec.encoder,
        pooler=spec.pooler,
        hosted=spec.num_transformers_params,
        prefix=spec.prefix,
        **only_set(draft_block=spec.mtp_block),
        **only_set(compressed_attention=spec.compressed_attention),
        **only_set(residual_streams=spec.residual_streams),
        **only_set(window_heads=spec.sliding_window_heads),
        **only_set(block_indexer=spec.block_indexer),
        **only_set(per_layer_input=spec.per_layer_input),
    )


@describe.register
def _(spec: LayerSpec) -> str:
    return describe_record(
        "LayerSpec",
        window=spec.sliding_window,
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        mlp_bias=spec.mlp_bias,
        qk_norm=spec.qk_norm,
        sparse=spec.is_moe,
        attends=spec.has_attention,
        recurs=spec.has_recurrence,
        feeds=spec.has_mlp,
        **only_set(compression=spec.compression, routes_by_token=spec.routes_by_token),
        **only_set(query_scale=spec.query_scale),
        **only_set(chunked=spec.is_chunked, no_rope=spec.omits_rope, weightless_qk_norm=spec.weightless_qk_norm),
        **only_set(keys_as_values=spec.keys_as_values),
        **only_set(qk_norm_across_heads=spec.qk_norm_across_heads, reuses_chosen_keys=spec.reuses_chosen_keys),
        **only_set(has_block_indexer=spec.has_block_indexer, ngram_embedding=spec.ngram_embedding),
        **only_set(kv_back=spec.kv_layers_back, mlp_width=spec.intermediate_size),
    )


@describe.register
def _(spec: PerLayerInputSpec) -> str:
    return describe_record("PerLayerInputSpec", size=spec.size, image_row=spec.image_token_row)


@describe.register
def _(spec: KVHeadsSpec) -> str:
    return describe_record("KVHeadsSpec", heads=spec.num_heads, size=spec.head_size)


@describe.register
def _(spec: QueryScaleSpec) -> str:
    return describe_record("QueryScaleSpec", beta=spec.beta, period=spec.period, offset=spec.offset)


@describe.register
def _(spec: BlockSpec) -> str:
    return describe_record(
        "BlockSpec",
        input_norm=spec.input_norm,
        attention=spec.attention,
        gated_attention=spec.gated_attention,
        qkv=spec.fused_qkv,
        interleaved=spec.rope_interleaved,
        sinks=spec.has_sinks,
        mlp=spec.mlp,
        gate=spec.activation,
        mlp_norm=spec.mlp_norm,
        after_norms=spec.post_norms,
        norm_offset=spec.norm_offset,
        **only_set(value_norm=spec.value_norm, layer_scalar=spec.layer_scalar),
    )


@describe.register
def _(spec: MLPNames) -> str:
    return describe_record("MlpNames", gate=spec.gate, up=spec.up, down=spec.down)


@describe.register
def _(spec: TopLevelNames) -> str:
    return describe_record(
        "EndNames",
        embedding=spec.embedding,
        norm=spec.norm,
        spare=spec.unused_prefixes,
        in_memory=spec.prefix_aliases,
        **only_set(renames=spec.renames),
    )


@describe.register
def _(spec: CompressedAttentionSpec) -> str:
    return describe_record(
        "CompressedAttentionSpec",
        head_size=spec.head_size,
        window=spec.window,
        query_rank=spec.q_lora_rank,
        output_groups=spec.num_output_groups,
        output_rank=spec.o_lora_rank,
        index_heads=spec.num_index_heads,
        index_size=spec.index_head_size,
        index_top=spec.index_top_k,
    )


@describe.register
def _(spec: KeyCompression) -> str:
    return describe_record("KeyCompression", rate=spec.rate, sparse=spec.is_sparse)


@describe.register
def _(spec: HyperConnectionSpec) -> str:
    return describe_record(
        "HyperConnectionSpec",
        streams=spec.num_streams,
        sinkhorn_iters=spec.sinkhorn_iters,
        eps=spec.eps,
        learned_head=spec.has_learned_head,
    )


@describe.register
def _(spec: ModelScales) -> str:
    return describe_record(
        "Scales",
        embedding=spec.embedding,
        residual=spec.residual,
        attention=spec.attention,
        logits=spec.logits,
        attention_cap=spec.attention_soft_cap,
        logits_cap=spec.logits_soft_cap,
        before_attention=spec.before_attention,
        after_attention=spec.after_attention,
        gate=spec.gate,
        after_mlp=spec.after_mlp,
    )


@describe.register
def _(spec: GatedActivation) -> str:
    return describe_record("Gate", linear=spec.linear, cubic=spec.cubic, limit=spec.limit, shift=spec.shift)


@describe.register
def _(spec: MoESpec) -> str:
    return describe_record(
        "MixtureSpec",
        experts=spec.num_experts,
        inner=spec.intermediate_size,
        routing=spec.routing,
        router=spec.router,
        names=spec.names,
        choice_bias=spec.correction_bias,
        shared_inner=spec.shared_intermediate_size,
        shared_names=spec.shared_names,
        shared_gate=spec.shared_gate,
        woven=spec.interleaved,
        bare=spec.omits_weight_suffix,
        transposed=spec.transposed,
        **only_set(latent=spec.latent_size, latent_names=spec.latent_names, weighs_inputs=spec.weighs_inputs),
        **only_set(transposed_in_memory=spec.transposed_in_memory),
        **only_set(branch_norms=spec.has_branch_norms, float32_router=spec.float32_router),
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
        **only_set(sqrt_softplus=spec.sqrt_softplus),
    )


@describe.register
def _(spec: MLASpec) -> str:
    return describe_record(
        "LatentSpec",
        rank=spec.kv_lora_rank,
        query_rank=spec.q_lora_rank,
        plain=spec.qk_nope_head_dim,
        value=spec.v_head_dim,
        indexer=spec.indexer,
        **only_set(uses_model_norm_eps=spec.uses_model_norm_eps),
    )


@describe.register
def _(spec: IndexerSpec) -> str:
    added = only_set(rope_interleaved=spec.rope_interleaved, pool_size=spec.pool_size)
    return describe_record("IndexerSpec", heads=spec.num_heads, size=spec.head_size, top=spec.top_k, **added)


@describe.register
def _(spec: GatedResidualSpec) -> str:
    return describe_record("GatedResidualSpec", streams=spec.num_streams, rank=spec.rank)


@describe.register
def _(spec: NgramEmbeddingSpec) -> str:
    return describe_record(
        "NgramEmbeddingSpec",
        multipliers=spec.multipliers,
        head_rows=spec.head_rows,
        rows=spec.num_rows,
        head_size=spec.head_size,
        taps=spec.conv_kernel_size,
        eos=spec.eos_token_id,
    )


@describe.register
def _(spec: BlockIndexerSpec) -> str:
    return describe_record(
        "BlockIndexerSpec",
        heads=spec.num_heads,
        size=spec.head_size,
        block_size=spec.block_size,
        top_blocks=spec.top_blocks,
        local_keys=spec.local_keys,
        pools_keys=spec.pools_keys,
        names=(spec.query, spec.key, spec.query_norm, spec.key_norm),
    )


@describe.register
def _(spec: RecurrentSpec) -> str:
    return describe_record(
        "RecurrentSpec",
        module=spec.module,
        heads=spec.num_heads,
        groups=spec.num_groups,
        key=spec.key_size,
        value=spec.value_size,
        taps=spec.conv_kernel_size,
        delta=spec.is_delta_rule,
        by_group=spec.interleaved_by_group,
        together=spec.heads_per_norm,
        gate_first=spec.gate_before_norm,
        step_limits=spec.time_step_limits,
        tap_bias=spec.conv_bias,
        input_bias=spec.input_bias,
        output_bias=spec.output_bias,
        input_gain=spec.input_gain,
        gains=spec.gains,
        output_gain=spec.output_gain,
        **only_set(sigmoid_gate=spec.has_sigmoid_gate),
        **only_set(min_log_decay=spec.min_log_decay),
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
        segments=spec.num_token_types,
        first_position=spec.position_offset,
    )


@describe.register
def _(spec: PoolerSpec) -> str:
    return describe_record(
        "PoolerSpec",
        modes=spec.modes,
        steps=spec.steps,
        size=spec.output_size,
        normalize=spec.normalize,
        labels=spec.labels,
        sigmoid=spec.sigmoid,
        independent=spec.is_multi_label,
        prompts=spec.prompts,
        lower_case=spec.lower_case,
        templated=spec.uses_chat_template,
        **only_set(generation_prompt=spec.adds_generation_prompt, logit_score=spec.logit_score),
    )


@describe.register
def _(spec: LogitScoreSpec) -> str:
    return describe_record(
        "LogitScoreSpec", head=spec.head, tokens=spec.token_ids, scale=spec.scale, soft_cap=spec.soft_cap
    )


@describe.register
def _(spec: PoolerDenseSpec) -> str:
    return describe_record("Dense", name=spec.name, activation=spec.activation, file=spec.file)


@describe.register
def _(spec: VisionSpec) -> str:
    return describe_record(
        "VisionSpec",
        modules=spec.modules,
        weights=spec.num_params,
        token=spec.image_token_id,
        geometry=spec.geometry,
        deep=spec.num_deepstack_layers,
        axes=spec.mrope_axes,
        **only_set(bidirectional=spec.bidirectional, fused_rows=spec.fused_rows),
        **only_set(marks=spec.mark_token_ids, template_token=spec.template_token_id),
    )


@describe.register
def _(spec: BidirectionalImageSpec) -> str:
    return describe_record("BidirectionalImageSpec", only_in_windows=spec.only_in_windows, max_tokens=spec.max_tokens)


@describe.register
def _(spec: FixedSizeGeometry) -> str:
    return describe_record(
        "FixedSize", mean=spec.mean, std=spec.std, resample=spec.resample, edge=spec.edge, tokens=spec.max_tokens
    )


@describe.register
def _(spec: TokenBudgetGeometry) -> str:
    return describe_record(
        "TokenBudget", mean=spec.mean, std=spec.std, resample=spec.resample, cell=spec.cell_size, tokens=spec.max_tokens
    )


@describe.register
def _(spec: FusedRows) -> str:
    return describe_record("FusedRows", name=spec.name, fused=spec.fused_name, span=spec.span, order=spec.permutation)


@describe.register
def _(spec: TileGeometry) -> str:
    return describe_record(
        "Tiles",
        mean=spec.mean,
        std=spec.std,
        resample=spec.resample,
        longest=spec.longest_edge,
        tile=spec.tile_size,
        tokens=spec.tokens_per_tile,
        splits=spec.splits_image,
    )


@describe.register
def _(spec: GridGeometry) -> str:
    return describe_record(
        "Grid",
        mean=spec.mean,
        std=spec.std,
        resample=spec.resample,
        cell=spec.cell_size,
        fewest_pixels=spec.min_pixels,
        most_pixels=spec.max_pixels,
    )


@describe.register
def _(spec: PaddedGridGeometry) -> str:
    return describe_record(
        "PaddedGrid",
        mean=spec.mean,
        std=spec.std,
        resample=spec.resample,
        cell=spec.cell_size,
        min_tokens=spec.min_tokens,
        max_tokens=spec.max_tokens,
    )


@describe.register
def _(spec: CheckpointQuant) -> str:
    hints = {}
    if spec != spec.without_hints():
        hints = {"scale_dtype": spec.scale_dtype, "w8a8": spec.w8a8, "strategy": spec.strategy}
    return describe_record("Form", kind=spec.kind, group=spec.group_size, order=spec.order_hash, **hints)


@describe.register
def _(spec: PageSelector) -> str:
    return describe_record(
        "Sieve",
        picks=spec.summary_kind,
        vote=spec.scoring_rule,
        merged=spec.keys_per_unit,
        channels=spec.num_channels,
        every=spec.refresh_interval,
        lag=spec.lag,
        window=spec.query_window,
    )


@describe.register
def _(spec: SparseBudget) -> str:
    return describe_record("Budget", share=spec.fraction, least=spec.min_tokens, most=spec.max_tokens)
