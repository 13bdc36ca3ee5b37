"""Stop strings that are special tokens, or hold them."""

import pytest

import shoal
from shoal.api.outputs.output_processor import ChoiceState
from shoal.api.parsers.formats import TOOL_CALL_FORMATS, ReasoningFormat
from shoal.api.parsers.streaming_parser import ParseOptions
from shoal.api.sglang_generate import GenerateReply
from shoal.engine.request import TokenOutput
from tests.support.models.images import new_frontend

START = "<|im_start|>"
THINKING = ParseOptions(reasoning_format=ReasoningFormat("<think>", "</think>"))
CALLING = ParseOptions(tool_call_format=TOOL_CALL_FORMATS["hermes"])


@pytest.fixture(scope="module")
def frontend(real_folder):
    return new_frontend(real_folder)


def write(choice, vocabulary, text):
    """Feeds the choice as if the model wrote the text."""
    tokens = vocabulary.encode(text, add_special_tokens=False).ids
    for number, token in enumerate(tokens, 1):
        if not choice.finish_reason:
            choice.process_output(TokenOutput("", token, finish_reason="length" if number == len(tokens) else None))


@pytest.mark.parametrize(
    ("written", "options", "expected", "text", "stopped_by"),
    [
        (f"one{START}two", {"stop": START}, None, "one", START),
        (f"one{START}two", {"stop": START, "include_stop_str_in_output": True}, None, f"one{START}", START),
        (f"one{START}two", {"stop": START, "skip_special_tokens": False}, None, "one", START),
        (f"{START}one{START}two", {"stop": START, "min_tokens": 2}, None, "one", START),
        (f"a{START}b\n{START}user c", {"stop": f"\n{START}user"}, None, "ab", f"\n{START}user"),
        (f"a\n{START}b", {"stop": f"\n{START}user"}, None, "a\nb", None),
        (f"a\n{START}user c", {"stop": f"\n{START}user"}, CALLING, "a", f"\n{START}user"),
        (f"a{START}b", {"stop": ["im", "<", "|>"]}, None, "ab", None),
        (f"a{START}b c", {"stop": ["ab", f"{START}x"]}, None, "", "ab"),
        (f"<think>a{START}b</think>c", {"stop": START}, THINKING, "", START),
        (f"<think>a{START}b</think>c{START}b d", {"stop": f"{START}b"}, THINKING, "c", f"{START}b"),
        (f"{START}<think>a</think>c", {"stop": f"{START}b"}, THINKING, "c", None),
    ],
)
def test_a_stop_sees_special_tokens_that_the_text_leaves_out(frontend, written, options, expected, text, stopped_by):
    processor = frontend.prepare_completion({"prompt": "a", **options})
    (plain,) = processor.choices.values()
    plain.prompt.parse_options = expected
    choice = ChoiceState(0, plain.prompt, plain.request, processor.body, frontend.vocabulary)
    write(choice, frontend.vocabulary, written)
    assert (choice.delta.text, choice.stop_reason) == (text, stopped_by)
    assert choice.finish_reason == ("stop" if stopped_by else "length")
    assert choice.delta.reasoning.isascii()


def test_generate_names_the_stop_that_matched(frontend):
    reply = GenerateReply(frontend, {"text": "a", "sampling_params": {"stop": START}})
    (choice,) = reply.output_processor.choices.values()
    write(choice, frontend.vocabulary, f"one{START}two")
    assert reply.build_materialized_body()["meta_info"]["finish_reason"] == {"type": "stop", "matched": START}


def test_the_library_stops_at_a_special_token(tiny_folder):
    vocabulary = new_frontend(tiny_folder).vocabulary
    token = min(vocabulary.special_token_ids)
    options = {"logit_bias": {token: 100}, "stop": vocabulary.token_text(token), "ignore_eos": True}
    (completion,) = shoal.LLM(tiny_folder).generate("a", **options)
    assert (completion.finish_reason, completion.token_ids) == ("stop", [token])


def test_chat_stops_at_a_special_token(server, frontend):
    body = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "stop": [START]}
    reply = server.call(
        "/v1/chat/completions", body | {"logit_bias": {frontend.vocabulary.marker_token_ids[START]: 100}}
    ).json
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)
