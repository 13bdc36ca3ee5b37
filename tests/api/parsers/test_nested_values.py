"""The formats whose values nest in a notation other than JSON, and the tags that some families add to their replies."""

import json

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from shoal.api.errors import ApiError
from shoal.api.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from shoal.api.parsers.grammar_builder import LarkGrammarBuilder
from shoal.api.parsers.parser_config import build_reply_grammar
from shoal.api.parsers.streaming_parser import ParseOptions
from shoal.api.protocol.openai import FunctionDefinition
from shoal.engine.sampling.grammar import GrammarCompiler
from tests.api.parsers.test_formats import CALLS, M3, SAMPLES, decoded, expecting, read
from tests.support.models.checkpoints import EOS

DELIMITERS = {"gemma4": '<|"|>', "minimax_m3": M3}
each_notation = pytest.mark.parametrize("name", DELIMITERS)


def shape(kind, size):
    return {"type": "object", "properties": {"kind": {"const": kind}, "size": size}, "required": ["kind", "size"]}


TREE = {"type": "object", "properties": {"below": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
# Each schema, with values that it allows and values that it does not.
CASES = [
    ({"type": "string"}, ["", "12", " a,}\n<b> "], []),
    ({"type": "string", "pattern": "^[a-c]+$", "minLength": 2, "maxLength": 3}, ["ab"], ["a", "abca", "xy", ""]),
    ({"type": "string", "pattern": "b"}, ["abc"], ["ac"]),
    ({"type": ["integer", "null"], "minimum": -2, "maximum": 5}, [-2, None], [6, 1.5]),
    ({"enum": ["a", 1, True, [2]]}, ["a", 1, True, [2]], ["b", 2]),
    ({"anyOf": [{"enum": ["all"]}, {"type": "integer", "minimum": 0, "maximum": 99}]}, ["all", 12], ["some"]),
    ({"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}, [[True, False]], [[], [True] * 3]),
    ({"type": "array", "items": {"type": "string"}, "maxItems": 2}, [[], ["1", ""]], []),
    ({"type": "object", "additionalProperties": {"type": "boolean"}}, [{}, {"a b": False, "item": True}], [{"a": 1}]),
    ({"$ref": "#/$defs/tree"}, [{}, {"below": [{"below": []}, {}]}], [{"above": []}]),
    (
        {"oneOf": [shape("a", {"type": "boolean"}), shape("b", {"type": "string"})]},
        [{"kind": "a", "size": True}, {"kind": "b", "size": "true"}],
        [{"kind": "a", "size": "x"}, {"kind": "b"}],
    ),
    ({}, ["text", 1.5, [1, {"a": "b"}]], []),
]


def options_for(name, schema, strict=True, **fields):
    parameters = {"properties": {"v": schema}, "required": ["v"], "$defs": {"tree": TREE}}
    tools = {"f": FunctionDefinition(name="f", parameters=parameters, strict=strict)}
    return ParseOptions(tool_call_format=TOOL_CALL_FORMATS[name], tools=tools, **fields)


def compile_grammar(folder, options, tokens=()):
    """Returns a tokenizer that has these further tokens, and the matcher of the replies."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    builder = LarkGrammarBuilder({token: tokenizer.token_to_id(token) for token in tokens})
    compiler = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [EOS])
    return tokenizer, compiler.compile(build_reply_grammar(options, None, builder))


def allows(tokenizer, matcher, text):
    return matcher.deep_copy().consume_tokens([*tokenizer.encode(text, add_special_tokens=False).ids, EOS])


def sample_reply(tokenizer, matcher, delimiter, rng):
    """Returns a random reply that the grammar allows, in which strings and lists end soon."""
    ending = tokenizer.encode(delimiter, add_special_tokens=False).ids
    tokens = []
    while EOS not in tokens:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").astype(float)
        mask[128:256] *= 1e-3
        mask[list(b"b:>/]}")] *= 20
        mask[ord("/")] *= 30 if tokens[-1:] == [ord("<")] else 1
        begun = max(count for count in range(len(ending)) if not count or tokens[-count:] == ending[:count])
        mask[ending[begun]] *= 1e9 if begun else 30
        tokens.append(int(rng.choice(len(mask), p=mask / mask.sum())))
        assert matcher.consume_token(tokens[-1]) and len(tokens) < 5000
    return tokenizer.decode(tokens[:-1], skip_special_tokens=False)


@pytest.mark.parametrize("as_token", [False, True], ids=["spelled", "token"])
@each_notation
def test_a_schema_is_enforced_and_its_values_read_back(tiny_folder, name, as_token):
    form = TOOL_CALL_FORMATS[name]
    rng = np.random.default_rng(0)
    for schema, valid, invalid in CASES:
        forced = options_for(name, schema, is_grammar_enforced=True, is_call_required=True, stops_after_first_call=True)
        tokenizer, matcher = compile_grammar(tiny_folder, forced, [DELIMITERS[name]] * as_token)
        for value in valid:
            text = form.write([("f", {"v": value})])
            assert allows(tokenizer, matcher, text), text
            assert decoded(read(options_for(name, schema), *text)[2]) == [("f", {"v": value})]
        for value in invalid:
            assert not allows(tokenizer, matcher, form.write([("f", {"v": value})])), value
        for _ in range(4 if schema else 0):
            text = sample_reply(tokenizer, matcher.deep_copy(), DELIMITERS[name], rng)
            ((_, arguments),) = decoded(read(forced, text)[2])
            jsonschema.validate(arguments, forced.tools["f"].arguments_schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^(?!a)"},
        {"type": "string", "format": "date"},
        {"type": "array", "uniqueItems": True},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"$ref": "#/properties/v"},
        {"type": "STRING"},
    ],
    ids=json.dumps,
)
@each_notation
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(tiny_folder, name, schema):
    forced = {"is_grammar_enforced": True, "is_call_required": True}
    compile_grammar(tiny_folder, options_for(name, schema, strict=False, **forced))
    with pytest.raises(ApiError, match="cannot enforce"):
        compile_grammar(tiny_folder, options_for(name, schema, **forced))


@each_notation
def test_a_call_that_nests_without_end_is_content(name):
    text = {
        "gemma4": "<|tool_call>call:f{v:" + "[" * 2000,
        "minimax_m3": f'{M3}<tool_call>{M3}<invoke name="f">' + f"{M3}<v>" * 2000,
    }[name]
    assert read(options_for(name, {}), text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "split"),
    [
        ("gemma4", "<|channel>thought\na\n<channel|>b", ("a\n", "b")),
        ("gemma4", "<|channel>thought\n<channel|>b", ("", "b")),
        ("minimax_m3", "<mm:think>a</mm:think>b", ("a", "b")),
        ("minimax_m3", "</mm:think>b", ("", "b")),
        ("glm41v", "<think>a</think>\n<answer>b</answer>", ("a", "b")),
        ("glm41v", "<think>a</think>b</answer>", ("a", "b</answer>")),
    ],
)
def test_reasoning_is_told_from_content(name, text, split):
    options = ParseOptions(REASONING_FORMATS[name])
    assert read(options, text) == read(options, *text) == (*split, [])
    assert read(ParseOptions(REASONING_FORMATS[name], separate_reasoning=False), *text) == ("", text, [])


@pytest.mark.parametrize("name", ["llama4_json", "llama4_pythonic"])
def test_llama_4_may_put_its_tags_around_calls_or_text(name):
    options = expecting(name, reasoning_format=None)
    for text, said in [
        (f"<|python_start|>{SAMPLES[name]}<|python_end|>", ""),
        (f"<|python_start|>So.<|python_end|>{SAMPLES[name]}", "So."),
        (f"So. <|python_start|>{SAMPLES[name].replace('}{', '}; {')}<|python_end|>", "So."),
    ]:
        _, content, calls = read(options, *text)
        assert (content, decoded(calls)) == (said, CALLS)


@pytest.mark.parametrize(
    ("name", "reasoning", "before", "word", "spelling"),
    [
        ("deepseek_v4", None, "\n\n", "true", "true"),
        ("minimax_m2", "think", "<think>a</think>\n\n\n", "true", "true"),
        ("minimax_m3", "minimax_m3", "</mm:think>", "true", "true"),
        ("llama4_json", None, "<|python_start|><|python_end|>", "true", "true"),
        ("qwen3_coder", None, "", "true", "True"),
        ("qwen3_coder", None, "", "</tool_call>", "</tool_call>\n"),
        ("mistral_args", None, "", "[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]"),
    ],
)
def test_a_forced_call_may_be_written_as_the_model_was_trained(tiny_folder, name, reasoning, before, word, spelling):
    forced = {"is_grammar_enforced": True, "is_call_required": True}
    options = options_for(name, {"type": "boolean"}, reasoning_format=REASONING_FORMATS.get(reasoning), **forced)
    text = before + TOOL_CALL_FORMATS[name].write([("f", {"v": True})]).replace(word, spelling)
    assert allows(*compile_grammar(tiny_folder, options), text)
    _, content, calls = read(options, *text)
    assert (content, decoded(calls)) == ("", [("f", {"v": True})])


@pytest.mark.parametrize("tokens", [[], [M3], ["<tool_call>", "</tool_call>"], [M3, "<tool_call>"]], ids=len)
def test_a_strict_call_of_minimax_m3_is_enforced_after_text_whichever_tags_are_tokens(tiny_folder, tokens):
    options = options_for("minimax_m3", {"type": "integer"}, is_grammar_enforced=True)
    tokenizer, matcher = compile_grammar(tiny_folder, options, tokens)
    text = "a[0] < b." + TOOL_CALL_FORMATS["minimax_m3"].write([("f", {"v": 7})])
    assert allows(tokenizer, matcher, text) and allows(tokenizer, matcher, "a[0] < b.")
    assert not allows(tokenizer, matcher, text.replace("7", "x"))
    assert read(options, *text) == ("", "a[0] < b.", [("f", '{"v": 7}')])
