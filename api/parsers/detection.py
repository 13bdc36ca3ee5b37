"""Chooses a model's reasoning and tool-call formats, by the flags that name them or else from its chat template.

A template that is named `tool_use`, or that shows tools but writes no calls, is used unchanged and parsed as `hermes`.
A tokenizer with the `｜DSML｜` token selects one of DeepSeek's DSML formats. `formats.py` has the text that begins a
call in each format.
"""

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

from shoal.api.errors import ApiError
from shoal.api.inputs.chat_template import ChatTemplate
from shoal.api.parsers.call_syntax import to_json
from shoal.api.parsers.formats import (
    HARMONY_REASONING,
    HARMONY_TOOL_CALLS,
    REASONING_ALIASES,
    REASONING_FORMATS,
    TOOL_CALL_ALIASES,
    TOOL_CALL_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)
from shoal.api.parsers.grammar_builder import DSML_TOKEN
from shoal.api.parsers.history import PROBE_CALL, TemplateCapabilities, detect_template_capabilities
from shoal.configs.errors import StartupError
from shoal.configs.settings import ModelSettings

F = TypeVar("F")

# The formats that are known by their first tag in a template that writes no calls.
_MARKED_FORMATS = ("kimi_k2", "deepseek_v32", "deepseek_v4", "granite", "lfm2", "mistral", "hermes")
_LLAMA4_HEADER = "<|header_start|>"
_GLM41V_TAGS = ("[gMASK]", "<|begin_of_video|>")  # its template is GLM's only one with video and no reasoning tags


@dataclass(frozen=True)
class ModelFormats:
    """The formats in which one model writes, and what its templates can render."""

    reasoning: ReasoningFormat | None
    tool_calls: ToolCallFormat
    capabilities: TemplateCapabilities  # to rely on in a chat without tools
    tool_capabilities: TemplateCapabilities  # and in one with tools


def choose_formats(settings: ModelSettings, template: ChatTemplate, added_tokens: Collection[str]) -> ModelFormats:
    """Returns a model's formats. Raises StartupError if the flags name no formats, or two that do not go together."""
    reasoning = _choose_reasoning_format(settings.reasoning_parser, template)
    capabilities = detect_template_capabilities(template)
    tool_capabilities = capabilities
    if template.tool_use_template is not template:
        tool_capabilities = detect_template_capabilities(template.tool_use_template)
    tool_calls, tool_capabilities = _choose_tool_call_format(
        settings.tool_call_parser, template, tool_capabilities, added_tokens
    )
    if tool_calls is HARMONY_TOOL_CALLS and reasoning is not HARMONY_REASONING:
        raise StartupError("gpt-oss calls are read with its channels, so they need --reasoning-parser gpt_oss")
    return ModelFormats(reasoning, tool_calls, capabilities, tool_capabilities)


def look_up_tool_call_format(name: str) -> ToolCallFormat:
    """Returns the format that --tool-call-parser names, or raises StartupError."""
    return _look_up_format("tool-call", name, TOOL_CALL_FORMATS, TOOL_CALL_ALIASES)


def look_up_reasoning_format(name: str) -> ReasoningFormat | None:
    """Returns the format that --reasoning-parser names, or raises StartupError."""
    return _look_up_format("reasoning", name, REASONING_FORMATS | {"none": None}, REASONING_ALIASES)


def _look_up_format(kind: str, name: str, formats: dict[str, F], aliases: dict[str, str]) -> F:
    key = aliases.get(name.replace("-", "_"), name.replace("-", "_"))
    if key not in formats:
        raise StartupError(f"{kind}-parser cannot be {name!r}; it can be auto, {', '.join(formats)}")
    return formats[key]


def _choose_tool_call_format(
    parser_name: str, template: ChatTemplate, capabilities: TemplateCapabilities, added_tokens: Collection[str]
) -> tuple[ToolCallFormat, TemplateCapabilities]:
    """Returns the format of tool calls, and the capabilities to rely on in a chat with tools."""
    tool_template = template.tool_use_template
    if parser_name == "mistral" and "[ARGS]" in tool_template.source:  # vLLM and SGLang have one name for both
        parser_name = "mistral_args"
    if parser_name != "auto":
        return look_up_tool_call_format(parser_name), capabilities
    detected = _detect_tool_call_format(capabilities.rendered_probe_call, tool_template.source)
    # A model that has DSML's token was trained to call in DSML, whichever template it is served with.
    trained = TOOL_CALL_FORMATS["deepseek_v32"] if DSML_TOKEN in added_tokens else None
    if detected and (not trained or DSML_TOKEN in detected.opening):
        return detected, capabilities
    is_named_tool_use = tool_template is not template
    if capabilities.shows_tools and not trained and (is_named_tool_use or not capabilities.shows_calls):
        return TOOL_CALL_FORMATS["hermes"], capabilities  # the template's own way to offer tools is kept
    # The calls that the template writes could not be parsed, so the prompt teaches the model a format that can be.
    shows_results = capabilities.shows_results and not capabilities.shows_calls
    reduced = TemplateCapabilities(shows_results=shows_results, shows_system=capabilities.shows_system)
    return trained or TOOL_CALL_FORMATS["hermes"], reduced


def _detect_tool_call_format(sample: str, source: str) -> ToolCallFormat | None:
    """Returns the format in which the template wrote `sample`, or else one whose unique tag is in its source."""
    if _find_reasoning_format(source) is HARMONY_REASONING:
        return HARMONY_TOOL_CALLS
    sample = re.sub(r"\[CALL_ID\]\w+", "", sample)  # which some of Mistral's templates write
    is_llama4 = _LLAMA4_HEADER in source  # its formats differ from others only by their stray tags
    for squeeze in (str, lambda text: "".join(text.split())):
        heads = {
            call_format: squeeze(call_format.write([PROBE_CALL]).partition(to_json(PROBE_CALL[1]["probe_key"]))[0])
            for call_format in TOOL_CALL_FORMATS.values()
        }
        if matching := [call_format for call_format, head in heads.items() if head in squeeze(sample)]:
            return max(matching, key=lambda match: (len(heads[match]), bool(match.stray_tags) == is_llama4))
    marked = ("kimi_k2",) if sample else _MARKED_FORMATS
    return next((TOOL_CALL_FORMATS[name] for name in marked if TOOL_CALL_FORMATS[name].triggers[0] in source), None)


def _choose_reasoning_format(parser_name: str, template: ChatTemplate) -> ReasoningFormat | None:
    if parser_name != "auto":
        return look_up_reasoning_format(parser_name)
    tool_template = template.tool_use_template
    return (
        _find_reasoning_format(template.source + tool_template.source)
        or _find_prefilled_reasoning(template)
        or _find_prefilled_reasoning(tool_template)
        or (REASONING_FORMATS["glm41v"] if all(tag in template.source for tag in _GLM41V_TAGS) else None)
    )


def _find_reasoning_format(source: str) -> ReasoningFormat | None:
    if "<|channel|>" in source and "<|message|>" in source:
        return HARMONY_REASONING
    return next((candidate for candidate in REASONING_FORMATS.values() if candidate.closing in source), None)


def _find_prefilled_reasoning(template: ChatTemplate) -> ReasoningFormat | None:
    """Returns the format whose opening tag the template puts at the end of a prompt, if any."""
    with contextlib.suppress(ApiError):
        prompt = template.render_variables(
            {"messages": [{"role": "user", "content": "a"}], "add_generation_prompt": True}
        )
        tail = prompt.rstrip()
        return next((found for found in REASONING_FORMATS.values() if tail.endswith(found.opening.rstrip())), None)
    return None
