"""A tool call is read as a call, wherever in a reply the model writes it."""

import json
import random

import pytest
from tokenizers import Tokenizer

from shoal.api.outputs.replies import ChatReply
from shoal.api.parsers.formats import HARMONY_REASONING, REASONING_FORMATS, TOOL_CALL_FORMATS
from shoal.api.parsers.grammar_builder import LarkGrammarBuilder
from shoal.api.parsers.parser_config import build_reply_grammar
from shoal.api.responses.protocol import parse_responses_body, to_chat_body, to_stored_item
from shoal.api.responses.reply import ResponsesReply
from shoal.engine.request import PrefillResult, TokenOutput
from shoal.engine.sampling.grammar import GrammarCompiler
from tests.api.parsers.test_formats import CALLS, EACH, SAMPLES, decoded, expecting, frontend_with, read, template
from tests.support.models.checkpoints import EOS, TINY_TEMPLATE

TAGGED = [name for name in TOOL_CALL_FORMATS if name != "gpt_oss"]
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
DSML_CALL = (
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
    '<｜DSML｜parameter name="a" string="true">1</b></｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="b" string="false">[1]</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>"
)
DSML_ARGUMENTS = {"a": "1</b>", "b": [1]}
each_think = pytest.mark.parametrize(
    "think", [REASONING_FORMATS["think"], REASONING_FORMATS["mistral"]], ids=["tag", "mistral"]
)


def read_both_ways(expected, text):
    """Returns what the whole text gives, which must be what its characters give one by one."""
    reasoning, content, calls = whole = read(expected, text)
    assert read(expected, *text) == whole
    return reasoning, content, decoded(calls)


@each_think
@pytest.mark.parametrize("name", TAGGED)
def test_calls_end_reasoning_that_was_not_closed(name, think):
    calls = SAMPLES[name]
    for opening in (think.opening, ""):
        expected = expecting(name, reasoning_format=think, starts_in_reasoning=not opening)
        assert read_both_ways(expected, f"{opening}Hm.\n{calls}") == ("Hm.\n", "", CALLS)
        assert read_both_ways(expected, f"{opening}Hm.{calls}\n{think.closing}\n") == ("Hm.", "", CALLS)
    together = expecting(name, reasoning_format=think, separate_reasoning=False)
    assert read_both_ways(together, f"{think.opening}Hm.{calls}") == ("", f"{think.opening}Hm.", CALLS)


@each_think
@pytest.mark.parametrize("name", TAGGED)
def test_a_call_that_is_only_drafted_stays_reasoning(name, think):
    expected = expecting(name, reasoning_format=think, starts_in_reasoning=True)
    draft = f"I could write {SAMPLES[name]} here."
    assert read_both_ways(expected, f"{draft}{think.closing}No.") == (draft, "No.", [])
    assert read_both_ways(expected, f"{draft}{think.closing}{SAMPLES[name]}") == (draft, "", CALLS)
    for end in range(0, SAMPLES[name].index("stops"), 3):
        torn = SAMPLES[name][:end]
        assert read_both_ways(expected, f"{torn}{think.closing}No.") == (torn, "No.", [])


@pytest.mark.parametrize("name", TAGGED)
def test_damaged_calls_in_reasoning_are_read_the_same_in_any_chunks(name):
    rng = random.Random(name)
    for _ in range(40):
        pieces = [SAMPLES[name], SAMPLES[name][: rng.randrange(200)], "</think>", "Hm", "\n", '{"', "["]
        text = "".join(rng.choices(pieces, k=4))
        read_both_ways(expecting(name, starts_in_reasoning=True, stops_after_first_call=rng.random() < 0.3), text)


@pytest.mark.parametrize("joint", ["", "<|start|>assistant"])
def test_a_call_ends_a_channel_that_was_not_ended(joint):
    text = f"Hm.{joint}{SAMPLES['gpt_oss']}"
    assert read_both_ways(expecting("gpt_oss"), HARMONY_REASONING.opening + text) == ("Hm.", "", CALLS)
    assert read_both_ways(expecting("gpt_oss", starts_in_reasoning=True), text.removeprefix("Hm.")) == ("", "", CALLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", SAMPLES["hermes"].replace("</tool_call>", "")),
        ("qwen3_coder", SAMPLES["qwen3_coder"].replace("</tool_call>", "")),
        ("qwen3_coder", SAMPLES["qwen3_coder"].replace("<tool_call>", "")),
        ("llama3_json", SAMPLES["llama3_json"]),
        ("pythonic", SAMPLES["pythonic"]),
    ],
    ids=["hermes unended", "qwen3_coder unended", "qwen3_coder unbegun", "llama3_json", "pythonic"],
)
def test_calls_that_lack_a_tag_are_read_after_text(name, text):
    _, content, calls = read_both_ways(expecting(name), f"Let me look.\n{text}")
    assert (content, calls) == ("Let me look.", CALLS)


def test_a_bare_call_within_a_text_is_an_example():
    text = f"Write {SAMPLES['llama3_json']} to plan."
    assert read_both_ways(expecting("llama3_json"), text) == ("", text, [])


@pytest.mark.parametrize("marks", [[], ["<think>", "</think>", "<tool_call>", "</tool_call>"]], ids=["text", "tokens"])
@pytest.mark.parametrize("forced", [False, True])
def test_a_grammar_lets_a_call_end_the_reasoning_and_holds_it_to_its_schema(tiny_folder, marks, forced):
    tokenizer = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(marks)
    expected = expecting("hermes", is_grammar_enforced=True, is_call_required=forced)
    grammar = build_reply_grammar(
        expected, None, LarkGrammarBuilder({mark: tokenizer.token_to_id(mark) for mark in marks})
    )
    compiler = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [EOS])

    def allows(text):
        return compiler.compile(grammar).consume_tokens([*tokenizer.encode(text, add_special_tokens=False).ids, EOS])

    text = "<think>Hm." + TOOL_CALL_FORMATS["hermes"].write(CALLS)
    assert allows(text) and not allows(text.replace("3", "30"))
    assert read_both_ways(expected, text) == ("Hm.", "", CALLS)


def answer(processor, tokens):
    """Feeds an output processor the tokens, as the engine would."""
    (request,) = processor.requests()
    for number, token in enumerate(tokens):
        processor.process_outputs(
            [TokenOutput(request.id, token, prefill=None if number else PrefillResult(0, 0.0, []))]
        )
    processor.process_outputs([TokenOutput(request.id, EOS, finish_reason="stop")])


def test_chat_and_responses_report_a_call_that_ends_reasoning(tiny_copy):
    frontend = frontend_with(tiny_copy, TINY_TEMPLATE + "<think>")
    question = [{"role": "user", "content": "Time?"}]
    chat = ChatReply(frontend.prepare_chat({"messages": question, "tools": [{"function": {"name": "now"}}]}))
    answer(chat.output_processor, f"Hm.{NOW}".encode())
    (choice,) = chat.build_materialized_body()["choices"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("tool_calls", "Hm.")
    assert [call["function"] for call in choice["message"]["tool_calls"]] == [{"name": "now", "arguments": "{}"}]

    body, _ = parse_responses_body({"input": question, "tools": [{"type": "function", "name": "now"}]})
    response = ResponsesReply(
        frontend.prepare_chat(to_chat_body(body, [to_stored_item(body.input[0], "1")])), body, "resp_1"
    )
    answer(response.output_processor, f"Hm.{NOW}".encode())
    assert [item["type"] for item in response.build_materialized_body()["output"]] == ["reasoning", "function_call"]


DSML_TEMPLATE = template(
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="{{ f.name }}">\n'
    + EACH
    + '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ v }}</｜DSML｜parameter>\n'
    + "{% endfor %}</｜DSML｜invoke>\n</｜DSML｜function_calls>"
)


@pytest.mark.parametrize("known_by", ["template", "token", "flag"])
def test_dsml_is_written_enforced_and_read(tiny_copy, known_by):
    tokenizer = Tokenizer.from_file(str(tiny_copy / "tokenizer.json"))
    tokenizer.add_special_tokens(["｜DSML｜"] if known_by == "token" else [])
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    flags = {"tool_call_parser": "deepseekv32"} if known_by == "flag" else {}
    frontend = frontend_with(tiny_copy, DSML_TEMPLATE if known_by == "template" else TINY_TEMPLATE, **flags)
    properties = {"a": {"type": "string"}, "b": {"type": "array"}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(DSML_ARGUMENTS)}}]},
    ]
    tokens = tokenizer.encode(DSML_CALL, add_special_tokens=False).ids
    for strict in (False, True):
        tools = [{"function": {"name": "f", "parameters": {"properties": properties}, "strict": strict}}]
        reply = ChatReply(frontend.prepare_chat({"messages": messages, "tools": tools}))
        (request,) = reply.output_processor.requests()
        assert DSML_CALL in tokenizer.decode(request.prompt, skip_special_tokens=False)
        answer(reply.output_processor, tokens)
        (call,) = reply.build_materialized_body()["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == DSML_ARGUMENTS
    compiler = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [EOS])
    assert compiler.compile(request.grammar).consume_tokens([*tokens, EOS])
    spoilt = tokenizer.encode(DSML_CALL.replace("[1]", "1"), add_special_tokens=False).ids
    assert not compiler.compile(request.grammar).consume_tokens(spoilt)


def test_dsml_arguments_may_be_one_object():
    text = (
        '<｜DSML｜function_calls><｜DSML｜invoke name="plan">\n{"days": 2}\n</｜DSML｜invoke></｜DSML｜function_calls>'
    )
    assert read_both_ways(expecting("deepseek_v32"), text) == ("", "", [("plan", {"days": 2})])
