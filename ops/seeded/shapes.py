"""The configs of the small seeded models, each chosen to turn on what is special to its family."""

from shoal.models.spec import HFConfig

# The vocabulary has one token for each byte, and then these two. The embedding table is longer than it.
BOS = 256
EOS = 257
TINY_VOCAB = 258
TINY_EMBEDDING_ROWS = 331
TINY_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TINY_SHAPE: HFConfig = {
    "vocab_size": TINY_EMBEDDING_ROWS,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}

_MOE_BASE: HFConfig = {"num_experts_per_tok": 3, "moe_intermediate_size": 80}
_GRANITE: HFConfig = {
    "num_local_experts": 10,
    "num_experts_per_tok": 4,
    "intermediate_size": 80,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_GROUPED_MOE: HFConfig = _MOE_BASE | {
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
_MLA: HFConfig = {
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "q_lora_rank": 80,
    "num_key_value_heads": 6,
    "head_dim": 16,
}
_YARN: HFConfig = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
MOE_SHAPES: dict[str, HFConfig] = {
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 64, "attention_bias": True},
    "mixtral": {"num_local_experts": 6, "hidden_size": 112, "sliding_window": 45},
    "qwen3_moe": _MOE_BASE | {"num_experts": 12, "mlp_only_layers": [1]},
    # Sigmoid scores with a bias, groups, a shared expert and a dense first layer.
    "dots1": _GROUPED_MOE,
    "deepseek_v2": _GROUPED_MOE
    | _MLA
    | {"norm_topk_prob": False, "topk_method": "group_limited_greedy", "q_lora_rank": None},
    "deepseek_v3": _GROUPED_MOE
    | _MLA
    | {"attention_bias": True, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe": _GROUPED_MOE | {"use_qk_norm": True, "attention_bias": True},
    "qwen2_moe": _MOE_BASE
    | {"num_experts": 12, "shared_expert_intermediate_size": 64, "use_sliding_window": True, "sliding_window": 45},
    "gpt_oss": {
        "num_local_experts": 6,
        "intermediate_size": 80,
        "sliding_window": 45,
        "swiglu_limit": 1.5,
        "rope_parameters": _YARN,
    },
}
# Caps are low enough to matter. Only transformers' eager attention heeds Gemma 2's.
_GEMMA: HFConfig = {"sliding_window": 45, "query_pre_attn_scalar": 50, "final_logit_softcapping": 4.0}
# Gemma 4 26B-A4B. Its one full-attention KV head is shared by two ranks, whose sliding-window heads differ.
GEMMA4: HFConfig = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "sliding_window": 45,
    "final_logit_softcapping": 4.0,
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 80,
    "use_bidirectional_attention": "vision",
}
# What turns that into Gemma 4 E2B.
GEMMA4_E2B: HFConfig = {
    "enable_moe_block": False,
    "attention_k_eq_v": False,
    "use_bidirectional_attention": None,
    "hidden_size_per_layer_input": 48,
    "vocab_size_per_layer_input": TINY_EMBEDDING_ROWS,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_GEMMA4_12B: HFConfig = {
    "layer_types": ["sliding_attention", "full_attention"],
    "num_hidden_layers": 2,
    "sliding_window": 45,
    "final_logit_softcapping": 4.0,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
}
_DELTA: HFConfig = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 80,
    "full_attention_interval": 2,
}
_DELTA_MOE: HFConfig = _DELTA | _MOE_BASE | {"num_experts": 12, "shared_expert_intermediate_size": 64}
# With few index heads, many blocks would tie at a score of zero.
_QWEN_4: HFConfig = {
    "indexer_n_heads": 14,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 48,
    "indexer_budget": 44,
    "indexer_compress_ratio": 4,
    "hc_count": 3,
    "hc_lowrank": 16,
    "partial_rotary_factor": 0.25,
}
_NGRAMS: HFConfig = {"ple_embed_dim": 64, "heads_per_ngram": 2, "ngram_vocab_size_base": 500, "split_ngram_parts": 4}
HYBRID_SHAPES: dict[str, HFConfig] = {
    "qwen3_next": _DELTA_MOE,
    "qwen3_5_text": _DELTA | {"attention_bias": True},
    "qwen3_5_moe_text": _DELTA_MOE,
    "qwen4_text": _DELTA | _QWEN_4,
    "qwen4_moe_text": _DELTA_MOE | _QWEN_4 | _NGRAMS | {"ple_layer_ids": [1, 3]},
    "qwen4_exp_text": _DELTA_MOE | _QWEN_4 | _NGRAMS | {"ple_layer_ids": [1], "output_gate_type": "sigmoid"},
    "nemotron_h": {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5, "use_bias": True, "mlp_bias": True}
    | {"mamba_num_heads": 4, "mamba_head_dim": 48, "n_groups": 2, "ssm_state_size": 32, "chunk_size": 32},
    # One group, so that its norm spans two ranks.
    "falcon_h1": {"mamba_d_ssm": 96, "mamba_n_heads": 3, "mamba_d_state": 48, "mamba_chunk_size": 32}
    | {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "attention_bias": True, "projectors_bias": True}
    | {"embedding_multiplier": 2.0, "lm_head_multiplier": 0.7, "key_multiplier": 0.6, "mlp_multipliers": [0.8, 1.3]}
    | {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.9, "ssm_in_multiplier": 1.4}
    | {"ssm_out_multiplier": 0.5, "ssm_multipliers": [0.6, 0.7, 1.5, 1.8, 1.1]},
}
_KIMI_K2: HFConfig = {
    **_GROUPED_MOE,
    **_MLA,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "n_shared_experts": 1,
    "num_nextn_predict_layers": 0,
    "rope_parameters": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}
_GLM_5: HFConfig = {
    **_GROUPED_MOE,
    **_MLA,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "v_head_dim": 64,
    "routed_scaling_factor": 2.5,
    "index_n_heads": 18,
    "index_head_dim": 48,
    "index_topk": 45,
}
# A block is no whole number of pages, and a token at position 300 attends to a third of its keys.
_MINIMAX_M3: HFConfig = {
    "intermediate_size": 80,
    "dense_intermediate_size": 176,
    "shared_intermediate_size": 64,
    "num_local_experts": 12,
    "swiglu_limit": 1.5,
    "partial_rotary_factor": 0.5,
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "index_n_heads": 2,
    "index_head_dim": 48,
    "index_block_size": 24,
    "index_topk_blocks": 5,
    "index_local_blocks": 2,
}
_GLM_5_NEXT: HFConfig = {
    **_GLM_5,
    "qk_rope_head_dim": 0,
    "index_topk": 44,
    "index_kpool": 4,
    "swiglu_limit": 1.5,
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "pad_token_id": None,
    "linear_attn_config": {"num_heads": 4, "head_dim": 32, "gate_lower_bound": -3.0},
}
# Nemotron 3 Super. Its experts are not a whole number of the CPU's panels.
_NEMOTRON_3: HFConfig = {
    **HYBRID_SHAPES["nemotron_h"],
    **_MOE_BASE,
    "use_bias": False,
    "mlp_bias": False,
    "hybrid_override_pattern": "ME*ME",
    "n_routed_experts": 12,
    "routed_scaling_factor": 5.0,
    "moe_latent_size": 48,
    "moe_shared_expert_intermediate_size": 112,
}
# Llama 4 Maverick, with Scout's norms. A chunk is no whole number of pages, and the temperature rises within a prompt.
_LLAMA4: HFConfig = {
    "num_hidden_layers": 4,
    "no_rope_layer_interval": 2,
    "interleave_moe_layer_step": 2,
    "num_local_experts": 6,
    "intermediate_size": 80,
    "intermediate_size_mlp": 176,
    "attention_chunk_size": 45,
    "floor_scale": 50,
    "attn_scale": 0.3,
}
# Further shapes of a family, each with its `model_type`.
VARIANT_FAMILIES = {"nemotron_3": "nemotron_h"}
# Flash's first layers. A token at position 300 attends to two heavy entries, and to a third of the sparse ones.
_DEEPSEEK_V4: HFConfig = _MOE_BASE | {
    "intermediate_size": 96,
    "moe_intermediate_size": 96,
    "n_routed_experts": 12,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
    "swiglu_limit": 1.5,
    "compress_ratios": [0, 4, 128, 0],
    "sliding_window": 45,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 3,
    "o_lora_rank": 32,
    "index_n_heads": 24,
    "index_head_dim": 32,
    "index_topk": 25,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
}
# Pro's order of layers. Two ranks share the one output group, and the last layer too routes by token id.
_DEEPSEEK_REF = _DEEPSEEK_V4 | {
    "num_hidden_layers": 2,
    "compress_ratios": [128, 4, 0],
    "o_groups": 1,
    "num_hash_layers": 3,
}
_MISTRAL_YARN = {
    **_YARN,
    "original_max_position_embeddings": 64,
    "factor": 16.0,
    "rope_theta": 1e4,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
# Families whose code comes with their checkpoints, each with transformers' family of the same architecture.
ORACLE_FAMILIES = {
    "deepseek_ref": "deepseek_v4",
    "minimax_m3": "minimax_m3_vl_text",
    "kimi_k2": "deepseek_v3",
    "mimo": "qwen2",
}
FAMILY_SHAPES: dict[str, HFConfig] = (
    MOE_SHAPES
    | HYBRID_SHAPES
    | {
        "mistral": {"sliding_window": 45},
        "ministral3": {"rope_parameters": _MISTRAL_YARN},
        "mistral4": _GROUPED_MOE | _MLA | {"head_dim": 64, "rope_parameters": _MISTRAL_YARN},
        "mimo": {"rms_norm_eps": 1e-5, "rope_theta": 640000.0},
        "kimi_k2": _KIMI_K2,
        "glm4_moe_lite": _GROUPED_MOE | _MLA | {"n_group": 1, "topk_group": 1, "v_head_dim": 64},
        "deepseek_v4": _DEEPSEEK_V4,
        "deepseek_ref": _DEEPSEEK_REF,
        "glm5_next_text": _GLM_5_NEXT,
        "glm_moe_dsa": _GLM_5 | {"index_topk_freq": 4},  # the third layer has no indexer
        "minimax_m2": {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 80, "rotary_dim": 16},
        "minimax_m3": _MINIMAX_M3,
        "minimax_m3_vl_text": _MINIMAX_M3,
        # With few heads, many keys would tie at a score of zero.
        "deepseek_v32": _GROUPED_MOE | _MLA | {"index_n_heads": 18, "index_head_dim": 48, "index_topk": 45},
        "cohere2": {"sliding_window": 45, "sliding_window_pattern": 2, "head_dim": 16, "logit_scale": 1.0},
        "olmoe": {"num_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 48, "head_dim": 16},
        "phi3": {"sliding_window": 45, "pad_token_id": None},
        "glm": {"pad_token_id": None},
        "glm4": {"pad_token_id": None},
        "gemma2": _GEMMA | {"attn_logit_softcapping": 5.0, "attn_implementation": "eager"},
        "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
        "gemma4_text": GEMMA4,
        "gemma4_unified_text": _GEMMA4_12B,
        "nemotron_3": _NEMOTRON_3,
        "llama4_text": _LLAMA4,
    }
)
