"""Names a model's parsers without serving it: from its template, or else by what its family's chat models use."""

from collections.abc import Callable, Mapping
from pathlib import Path

from shoal.api.inputs.chat_template import read_chat_template
from shoal.api.parsers.detection import choose_formats, look_up_reasoning_format, look_up_tool_call_format
from shoal.api.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS, ParserNames
from shoal.configs.settings import ModelSettings
from shoal.models.loading.hub import read_json
from shoal.models.tokenizer import has_tokenizer, read_tokenizer

# The tool-call and reasoning parsers, and the model types whose latest published templates select them.
_MODEL_TYPES: dict[tuple[str, str | None], tuple[str, ...]] = {
    ("deepseek_v3", "deepseek_v3"): ("deepseek_v3",),
    ("deepseek_v32", "deepseek_v3"): ("deepseek_v32",),
    ("deepseek_v4", "deepseek_v4"): ("deepseek_v4", "deepseek_ref"),
    ("gemma4", "gemma4"): ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    ("glm45", "glm45"): ("glm4_moe", "glm4v_moe", "glm46v"),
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
    ("mistral_args", "mistral"): ("mistral3", "ministral3", "mistral4"),
    ("qwen3_coder", "nemotron_v3"): ("nemotron_h",),
    ("qwen3_coder", "qwen3"): ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    ("qwen4", "qwen4"): ("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"),
}


def parsers_for_model_type(model_type: str) -> ParserNames:
    """Returns the names of a family's tool-call and reasoning parsers, each of which is None if it is not known.

    This is only what the family's models usually have. A model that is served gets the parsers of its own template.
    """
    return next((ParserNames(*names) for names, types in _MODEL_TYPES.items() if model_type in types), ParserNames())


def parsers_for_folder(settings: ModelSettings, folder: Path, has_vision: bool = False) -> ParserNames:
    """Returns the names of the parsers with which a folder would be served. Raises StartupError as serving would.

    A folder that lacks both a tokenizer and a template gets its family's, unless the flags name others. A whole
    checkpoint with no template gets none, since it cannot chat.
    """
    tokenizer = read_tokenizer(folder) if has_tokenizer(folder) else None
    template = read_chat_template(folder, tokenizer, settings.chat_template, "<image>" if has_vision else "")
    tool_name, reasoning_name = parsers_for_model_type(read_json(folder / "config.json").get("model_type", ""))
    if settings.tool_call_parser != "auto":
        tool_name = settings.tool_call_parser
        look_up_tool_call_format(tool_name)
    if settings.reasoning_parser != "auto":
        reasoning_name = settings.reasoning_parser if look_up_reasoning_format(settings.reasoning_parser) else None
    if not template:
        return ParserNames() if tokenizer else ParserNames(tool_name, reasoning_name)
    added = tokenizer.backend.get_added_tokens_decoder().values() if tokenizer else ()
    formats = choose_formats(settings, template, {token.content for token in added})
    return ParserNames(
        _name_of(formats.tool_calls, tool_name, look_up_tool_call_format, TOOL_CALL_FORMATS),
        _name_of(formats.reasoning, reasoning_name, look_up_reasoning_format, REASONING_FORMATS),
    )


def _name_of(
    chosen: object, usual_name: str | None, look_up: Callable[[str], object], formats: Mapping[str, object]
) -> str | None:
    """Returns a format's name, which is `usual_name` if that is one of its names."""
    if usual_name and look_up(usual_name) is chosen:
        return usual_name
    return next((name for name, candidate in formats.items() if candidate is chosen), None)
