"""Names the tool-call and reasoning parsers that a model would get."""

from collections.abc import Mapping
from typing import NamedTuple

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.api.parsers.by_model_type import parsers_for_model_type
from shoal.api.parsers.detection import look_up_reasoning_format, look_up_tool_call_format
from shoal.api.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from shoal.configs.settings import ModelSettings


class ParserNames(NamedTuple):
    """The values of --tool-call-parser and --reasoning-parser that a model would be served with."""

    tool_call: str | None = None
    reasoning: str | None = None


def parsers_from_template(frontend: Frontend) -> ParserNames:
    """Returns the parsers that a gateway chooses."""
    try:
        chosen = frontend.parser_config
    except ApiError:  # the model has no chat template
        return ParserNames()
    return ParserNames(
        _name_of(chosen.tool_call_format, TOOL_CALL_FORMATS), _name_of(chosen.reasoning_format, REASONING_FORMATS)
    )


def parsers_from_config(settings: ModelSettings, model_type: str) -> ParserNames:
    """Returns the parsers that the flags name, or else those that the family's published templates call for."""
    tool_call, reasoning = parsers_for_model_type(model_type)
    if settings.tool_call_parser != "auto":
        tool_call = _name_of(look_up_tool_call_format(settings.tool_call_parser), TOOL_CALL_FORMATS)
    if settings.reasoning_parser != "auto":
        reasoning = _name_of(look_up_reasoning_format(settings.reasoning_parser), REASONING_FORMATS)
    return ParserNames(tool_call, reasoning)


def _name_of(chosen: object, formats: Mapping[str, object]) -> str | None:
    return next((name for name, candidate in formats.items() if candidate is chosen), None)
