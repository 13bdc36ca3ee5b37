"""What sets apart the model types that share another family's description."""

from dataclasses import replace

import pytest
import transformers

from shoal.configs.errors import StartupError
from shoal.models.families import read_spec
from tests.support.harness.engines import new_engine, run_requests
from tests.support.models.checkpoints import assert_logprobs_match
from tests.support.models.family_checks import CHUNKED, probe_model
from tests.support.models.images import VISION_SHAPES, VISION_VOCAB_SIZE, bind_images, vision_checkpoint

SIZES = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@pytest.mark.parametrize("family", ["glm4_moe_lite", "gemma4_unified_text"])
def test_the_defaults_are_those_of_transformers(family):
    full = transformers.AutoConfig.for_model(family).to_dict()
    spec, expected = (read_spec(config) for config in ({key: full[key] for key in SIZES}, full))
    assert replace(spec, rope={}) == replace(expected, rope={}) and spec.rope.items() <= expected.rope.items()


def test_glm46v_may_have_experts(tmp_path):
    text = VISION_SHAPES["glm4v_moe"].shape["text_config"] | {"model_type": "glm4v_moe_text", "head_dim": 32}
    oracle = vision_checkpoint(tmp_path, "glm46v", text_config=text, vision_config={"model_type": "glm4v_moe_vision"})
    model = probe_model("glm46v", tmp_path)
    engine = new_engine(tmp_path, **CHUNKED)
    assert engine.runner.model.expert_store
    outputs = run_requests(engine, model.scored)["r"]
    assert_logprobs_match(bind_images(oracle, model.pictures), model.probe.prompt, outputs, VISION_VOCAB_SIZE)


def test_glm46v_over_another_decoder_is_refused():
    with pytest.raises(StartupError, match="model_type 'llama' is not supported; these are: glm4v_text"):
        read_spec({"model_type": "glm46v", "text_config": {"model_type": "llama"}})
