"""Naming a model's parsers without serving it."""

import json

import pytest

from shoal.api.parsers.by_model_type import _MODEL_TYPES, parsers_for_folder, parsers_for_model_type
from shoal.api.parsers.detection import look_up_reasoning_format, look_up_tool_call_format
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from tests.support.models.checkpoints import edit_json


def parsers_of(folder, **flags):
    return parsers_for_folder(build_model_settings({"model": str(folder)} | flags), folder)


def test_every_name_is_one_that_the_flags_take():
    for tool_name, reasoning_name in _MODEL_TYPES:
        assert look_up_tool_call_format(tool_name)
        assert reasoning_name is None or look_up_reasoning_format(reasoning_name)
    assert parsers_for_model_type("bert") == (None, None)


def test_the_flags_come_before_the_template_and_the_template_before_the_family(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glm_moe_dsa"}))
    assert parsers_of(tmp_path) == ("glm47", "glm45")
    assert parsers_of(tmp_path, tool_call_parser="minimax-m2", reasoning_parser="none") == ("minimax-m2", None)
    with pytest.raises(StartupError, match="cannot be 'other'"):
        parsers_of(tmp_path, tool_call_parser="other")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}</think>")
    assert parsers_of(tmp_path) == ("hermes", "glm45")
    (tmp_path / "chat_template.jinja").write_text("[gMASK]{{ messages[0].content }}{# <|begin_of_video|> #}")
    assert parsers_of(tmp_path) == ("hermes", "glm41v")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{# [ARGS] <channel|> #}")
    assert parsers_of(tmp_path, tool_call_parser="mistral") == ("mistral_args", "gemma4")


def test_a_checkpoint_that_cannot_chat_has_no_parsers(tiny_copy):
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    assert parsers_of(tiny_copy) == (None, None)
