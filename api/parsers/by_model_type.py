"""Names the parsers that a family's published chat models use, for a folder that has no template to tell them by."""

from shoal.api.parsers.formats import ParserNames

# The tool-call and reasoning parsers, and the model types whose latest published templates select them.
_MODEL_TYPES: dict[ParserNames, tuple[str, ...]] = {
    ("deepseek_v3", "deepseek_v3"): ("deepseek_v3",),
    ("deepseek_v32", "deepseek_v3"): ("deepseek_v32",),
    ("deepseek_v4", "deepseek_v4"): ("deepseek_v4", "deepseek_ref"),
    ("gemma4", "gemma4"): ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    ("glm45", "glm45"): ("glm4_moe", "glm4v_moe"),
    ("glm47", "glm45"): ("glm4_moe_lite", "glm_moe_dsa", "glm5_next", "glm5_next_text"),
    ("gpt_oss", "gpt_oss"): ("gpt_oss",),
    ("granite", None): ("granite", "granitemoe"),
    # Gemma 3's and GLM-4.1V's templates have no tools, so the prompt teaches them this format.
    ("hermes", None): ("qwen2", "qwen2_moe", "qwen2_5_vl", "gemma2", "gemma3", "gemma3_text"),
    ("hermes", "glm41v"): ("glm4v", "glm4v_text"),
    ("hermes", "qwen3"): ("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
    ("kimi_k2", "kimi_k2"): ("kimi_k2", "kimi_k25"),
    ("lfm2", None): ("lfm2", "lfm2_moe"),
    ("llama3_json", None): ("llama",),
    ("llama4_json", None): ("llama4", "llama4_text"),
    ("minimax_m2", "minimax_m2"): ("minimax_m2",),
    ("minimax_m3", "minimax_m3"): ("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"),
    ("mistral", None): ("mistral", "mixtral", "ministral"),
    ("mistral", "mistral"): ("mistral3", "ministral3", "mistral4"),
    ("qwen3_coder", "nemotron_v3"): ("nemotron_h",),
    ("qwen3_coder", "qwen3"): ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    ("qwen4", "qwen4"): ("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"),
}


def parsers_for_model_type(model_type: str) -> ParserNames:
    """Returns the names of a family's tool-call and reasoning parsers, each of which is None if it is not known.

    This is only what the family's models usually have. A model that is served gets the parsers of its own template.
    """
    return next((names for names, model_types in _MODEL_TYPES.items() if model_type in model_types), (None, None))
