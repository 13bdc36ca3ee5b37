"""From bodies to engine requests."""

import pytest
import transformers

from shoal.api.errors import ApiError
from shoal.api.frontend import Frontend
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.models.config import read_model_config
from tests.support.models.checkpoints import BOS, EOS, edit_json

HELLO = [{"role": "user", "content": "Hello"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}


def frontend(folder, **settings):
    checked = build_model_settings({"model": str(folder), **settings})
    return Frontend(checked, read_model_config(checked))


def templated(folder, source, messages=HELLO, **fields):
    (folder / "chat_template.jinja").write_bytes(source.encode())
    (request,) = frontend(folder).prepare_chat({"messages": messages, **fields}).requests()
    return bytes(request.prompt).decode()


@pytest.mark.parametrize("ending", [{"add_generation_prompt": True}, {"continue_final_message": True}], ids=str)
def test_the_real_template_gives_transformers_tokens(real_folder, ending):
    messages = [*HELLO, {"role": "assistant", "content": "Grüße, 世界! 12345 and"}]
    expected = transformers.AutoTokenizer.from_pretrained(real_folder).apply_chat_template(messages, **ending)
    assert (
        frontend(real_folder).prepare_chat({"messages": messages, **ending}).requests()[0].prompt
        == expected["input_ids"]
    )


def test_a_template_saved_with_a_bom_and_crlf_has_transformers_extensions(tiny_copy):
    source = (
        "\ufeff{% for m in messages %}\r\n  {% generation %}{{ m | tojson }}{% endgeneration %}\r\n"
        "{% break %}{% endfor %}{{ strftime_now('%%') }}{{ mood }}\r\n"
    )
    messages = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": ""}]
    rendered = templated(tiny_copy, source, messages, chat_template_kwargs={"mood": "!", "messages": []})
    assert rendered == '{"role": "user", "content": "<é>"}%!'


def test_a_template_that_knows_tool_calls_gets_their_arguments_as_objects(tiny_copy):
    source = "{{ messages[0].tool_calls[0].function.arguments.city }}"
    assert templated(tiny_copy, source, [{"role": "assistant", "tool_calls": [CALL]}]) == "Tromsø"


def test_messages_are_never_run_as_templates(tiny_copy):
    messages = [{"role": "user", "content": "{{ 6 * 7 }}"}]
    assert templated(tiny_copy, "{{ messages[0].content }}", messages) == "{{ 6 * 7 }}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_objects_or_leaves_its_sandbox_is_a_400(tiny_copy, source, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        templated(tiny_copy, source)
    assert caught.value.status == 400


def test_a_broken_template_ends_start_up_and_a_missing_one_refuses_only_chat(tiny_copy, tmp_path):
    (tmp_path / "mine.jinja").write_text("fine\n{% if %}")
    with pytest.raises(StartupError, match="broken at line 2"):
        frontend(tiny_copy, chat_template=str(tmp_path / "mine.jinja"))
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    with pytest.raises(ApiError, match="no chat template"):
        frontend(tiny_copy).prepare_chat({"messages": HELLO})
    assert frontend(tiny_copy).prepare_completion({"prompt": "a"}).requests()[0].prompt == [BOS, ord("a")]


def test_the_generation_config_fills_in_what_a_request_leaves_out(tiny_copy):
    config = {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "max_new_tokens": 99}
    edit_json(tiny_copy / "generation_config.json", **config, eos_token_id=[10, 11])

    def sampling(**fields):
        return frontend(tiny_copy).prepare_completion({"prompt": "a", **fields}).requests()[0].sampling

    defaults = sampling(top_p=None)
    overridden = sampling(temperature=0, top_k=-1, max_tokens=5, ignore_eos=True)
    assert (defaults.temperature, defaults.top_k, defaults.top_p, defaults.repetition_penalty, defaults.max_tokens) == (
        *config.values(),
    )
    assert defaults.stop_token_ids == {10, 11, EOS}
    assert (
        overridden.temperature,
        overridden.top_k,
        overridden.top_p,
        overridden.max_tokens,
        overridden.stop_token_ids,
    ) == (0, 0, 0.8, 5, set())
    edit_json(tiny_copy / "generation_config.json", do_sample=False)
    assert sampling().temperature == 0
    edit_json(tiny_copy / "generation_config.json", top_p=7)
    with pytest.raises(StartupError, match=r"generation_config\.json: top_p"):
        sampling()


def test_an_unseeded_request_is_given_a_seed_of_its_own(tiny_folder):
    front = frontend(tiny_folder)
    assert len({front.prepare_completion({"prompt": "a"}).requests()[0].sampling.seed for _ in range(5)}) == 5
