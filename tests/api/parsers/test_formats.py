"""Reading, writing and enforcing each format of tool calls and reasoning."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from shoal.api.frontend import Frontend
from shoal.api.parsers.formats import HARMONY_REASONING, REASONING_FORMATS, TOOL_CALL_FORMATS
from shoal.api.parsers.grammar_builder import LarkGrammarBuilder
from shoal.api.parsers.parser_config import build_reply_grammar
from shoal.api.parsers.streaming_parser import ParseOptions, StreamingParser, merge_tool_call_deltas
from shoal.api.protocol.openai import FunctionDefinition
from shoal.configs.errors import StartupError
from shoal.configs.settings import build_model_settings
from shoal.engine.request import TokenOutput
from shoal.engine.sampling.grammar import GrammarCompiler
from shoal.models.config import read_model_config
from tests.support.models.checkpoints import EOS

PLAN = {
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "pace": {"type": "string", "enum": ["slow", "fast"]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    },
    "required": ["days"],
    "$defs": {"stop": {"type": "object", "properties": {"open": {"type": "boolean"}}, "additionalProperties": False}},
}
TOOLS = {"plan": FunctionDefinition(name="plan", parameters=PLAN, strict=True), "now": FunctionDefinition(name="now")}
ARGUMENTS = {"city": "12", "days": 3, "stops": [{"open": True}]}
CALLS = [("plan", ARGUMENTS), ("now", {})]
J = json.dumps(ARGUMENTS)
M3 = "]<]minimax[>["

# As the models' own templates write those two calls.
SAMPLES = {
    "hermes": f'<tool_call>\n{{"name": "plan", "arguments": {J}}}\n</tool_call>\n'
    '<tool_call>\n{"arguments": {}, "name": "now"}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=plan>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n"
    '</parameter>\n<parameter=stops>\n[{"open": true}]\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "llama3_json": f'{{"name": "plan", "parameters": {J}}}; {{"type": "function", "name": "now"}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "plan", "arguments": {J}, "id": "a1b2c3d4e"}}, {{"name": "now"}}]',
    "mistral_args": f"[TOOL_CALLS]plan[ARGS]{J}[TOOL_CALLS]now[ARGS]{{}}",
    "granite": f'<|tool_call|>[{{"name": "plan", "arguments": {J}}},\n{{"name": "now", "arguments": {{}}}}]',
    "deepseek_v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>plan\n```json\n{J}\n```"
    "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>plan<｜tool▁sep｜>{J}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="plan">\n<｜DSML｜parameter name="city" '
    'string="true">12</｜DSML｜parameter>\n<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="stops" string="false">[{"open": true}]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="now">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "glm45": "<tool_call>plan\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
    '<arg_value>3</arg_value>\n<arg_key>stops</arg_key>\n<arg_value>[{"open": true}]</arg_value>\n</tool_call>\n'
    "<tool_call>now\n</tool_call>",
    "glm47": "<tool_call>plan<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key><arg_value>3"
    '</arg_value><arg_key>stops</arg_key><arg_value>[{"open": true}]</arg_value></tool_call><tool_call>now</tool_call>',
    "kimi_k2": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.plan:0<|tool_call_argument_begin|>{J}"
    "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "gpt_oss": f"<|channel|>commentary to=functions.plan <|constrain|>json<|message|>{J}<|end|>"
    "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    "pythonic": "[plan(city='12', days=3, stops=[{'open': True}]), now()]",
    "lfm2": '<|tool_call_start|>[plan(city="12", days=3, stops=[{"open": true}]), now()]<|tool_call_end|>',
    "llama4_json": f'{{"name": "plan", "parameters": {J}}}{{"name": "now"}}',
    "llama4_pythonic": "[plan(city='12', days=3, stops=[{'open': True}]), now()]",
    "gemma4": '<|tool_call>call:plan{city:<|"|>12<|"|>,days:3,stops:[{open:true}]}<tool_call|>'
    "<|tool_call>call:now{}<tool_call|>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="plan">\n<parameter name="city">12</parameter>\n'
    '<parameter name="days">3</parameter>\n<parameter name="stops">[{"open": true}]</parameter>\n</invoke>\n'
    '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "minimax_m3": '<tool_call>\n<invoke name="plan"><city>12</city><days>3</days><stops><item><open>true</open></item>'
    '</stops></invoke>\n<invoke name="now"></invoke>\n</tool_call>'.replace("<", f"{M3}<"),
}
SAMPLES["deepseek_v4"] = SAMPLES["deepseek_v32"].replace("function_calls", "tool_calls")
THINK = REASONING_FORMATS["think"]
each_format = pytest.mark.parametrize("name", TOOL_CALL_FORMATS)


def expecting(name, **fields):
    return ParseOptions(
        **{
            "reasoning_format": HARMONY_REASONING if name == "gpt_oss" else THINK,
            "tool_call_format": TOOL_CALL_FORMATS[name],
        }
        | fields,
        tools=TOOLS,
    )


def read(expected, *chunks):
    parser = StreamingParser(expected)
    reasoning = ""
    content = ""
    calls = []
    for delta in [*map(parser.feed, chunks), parser.feed("", last=True)]:
        reasoning = reasoning + delta.reasoning
        content = content + delta.content
        merge_tool_call_deltas(calls, delta.tool_calls)
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    return reasoning, content, [(call.name, call.arguments) for call in calls]


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def thought(expected):
    return f"{expected.reasoning_format.opening}Hm, <tool_call> or not?{expected.reasoning_format.closing}"


@each_format
def test_calls_are_read_after_reasoning(name):
    expected = expecting(name)
    reasoning, content, calls = read(expected, thought(expected) + "\n" * (name != "gpt_oss") + SAMPLES[name])
    assert (reasoning, content, decoded(calls)) == ("Hm, <tool_call> or not?", "", CALLS)


@pytest.mark.parametrize("name", [n for n, form in TOOL_CALL_FORMATS.items() if form.triggers and n != "gpt_oss"])
def test_text_around_calls_is_content(name):
    _, content, calls = read(expecting(name), f"Let me look.\n{SAMPLES[name]} Done.")
    assert (content.split(), decoded(calls)) == (["Let", "me", "look.", "Done."], CALLS)


@each_format
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_any_split_into_chunks_gives_the_same_as_the_whole(name, seed):
    rng = random.Random(seed)
    mode = rng.choice(
        [
            {},
            {},
            {"is_grammar_enforced": True},
            {"is_grammar_enforced": True, "is_call_required": True},
            {"stops_after_first_call": True},
            {"separate_reasoning": False},
        ]
    )
    expected = expecting(name, starts_in_reasoning=rng.random() < 0.1, **mode)
    parts = [thought(expected), "Hi é <", " \n", SAMPLES[name], TOOL_CALL_FORMATS[name].write(CALLS)]
    text = "".join(part for part in parts if rng.random() < 0.5)
    for _ in range(rng.choice([0, 0, 1, 3])):  # damage: a stretch is cut out, doubled or replaced
        start = rng.randint(0, len(text))
        stop = start + rng.choice([1, 1, 5, 40, 999])
        text = text[:start] + rng.choice(["", text[start:stop] * 2, *'"\\{[<) ']) + text[stop:]
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 30])))
    whole = read(expected, text)
    assert read(expected, *text) == whole
    assert read(expected, *(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))) == whole
    assert expected.is_call_required or all(isinstance(arguments, dict) for _, arguments in decoded(whole[2]))


@each_format
def test_a_malformed_call_comes_back_as_content(name):
    form = TOOL_CALL_FORMATS[name]
    good = form.write(CALLS[:1])
    spoilt = [good.replace("plan", "unknown"), *(good[:end] for end in range(good.index("stops")))]
    if "<arg_key>" not in good and "parameter>" not in good and M3 not in good:  # there, any text is a value
        spoilt += [good.replace("true", "tru"), good.replace("3", "NaN"), good.replace("12", r"\ud800")]
    if name == "gemma4":  # its strings have no escapes
        spoilt.pop()
    for text in spoilt:
        _, content, calls = read(expecting(name), text)
        assert not calls and (content == text or (name == "gpt_oss" and "plan" not in text))


def test_marks_within_a_string_do_not_end_a_call():
    arguments = {"city": '</tool_call> \\" }]'}
    for name in ("hermes", "mistral_args", "pythonic"):
        text = TOOL_CALL_FORMATS[name].write([("plan", arguments)])
        assert decoded(read(expecting(name), text)[2]) == [("plan", arguments)]


def test_reasoning_by_itself():
    assert read(ParseOptions(THINK), "\n<think>a</think>\n\n b") == ("a", " b", [])
    assert read(ParseOptions(THINK), " b <think>a</think>") == ("", " b <think>a</think>", [])
    assert read(ParseOptions(THINK, starts_in_reasoning=True), "a</thi") == ("a</thi", "", [])
    assert read(ParseOptions(THINK, separate_reasoning=False), "<think>a</think>\nb") == ("", "<think>a</think>\nb", [])
    text = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
    assert read(ParseOptions(HARMONY_REASONING), text) == ("a", "b", [])
    assert read(ParseOptions(HARMONY_REASONING), "plain") == ("", "plain", [])


@pytest.mark.parametrize("as_tokens", [False, True], ids=["spelled", "tokens"])
@each_format
def test_whatever_the_grammar_allows_is_read_as_valid_calls(tiny_folder, name, as_tokens):
    expected = expecting(name, is_grammar_enforced=True, is_call_required=True)
    form = TOOL_CALL_FORMATS[name]
    written = thought(expected) + form.write(CALLS[: 1 if form.separator is None else 2])
    tokenizer = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    tags = rf"{re.escape(M3)}|｜DSML｜|<(?!/?｜DSML｜)[^<>=, ]*>|\[[A-Z_]+\]"
    marks = sorted(set(re.findall(tags, written.replace("Hm, <tool_call>", "")))) * as_tokens
    tokenizer.add_special_tokens(marks)
    markers = {mark: tokenizer.token_to_id(mark) for mark in marks}
    compiler = GrammarCompiler(tokenizer.to_str(), tokenizer.get_vocab_size(), [EOS])

    def allows(text, **changes):
        matcher = compiler.compile(
            build_reply_grammar(expecting(name, is_grammar_enforced=True, **changes), None, LarkGrammarBuilder(markers))
        )
        return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False).ids) and matcher.is_accepting()

    written = written.replace("<tool_call> or", "or")
    assert (
        allows(written, is_call_required=True)
        and allows(written)
        and allows(f"{expected.reasoning_format.content_prefix}Hello")
    )
    assert not allows("Hello", is_call_required=True) and not allows(written.replace("3", "30"))

    first = compiler.compile(build_reply_grammar(expected, None, LarkGrammarBuilder(markers)))
    rng = np.random.default_rng(0)
    weights = np.ones(tokenizer.get_vocab_size())
    weights[[*b'"}])', EOS, *markers.values()]] = 12
    weights[128:256] = 1e-3
    weights["｜".encode()[0]] = 1 if "DSML" in written else 1e-3
    for _ in range(12):
        matcher = first.deep_copy()
        tokens = []
        while EOS not in tokens:
            chances = (
                weights
                * np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[: len(weights)]
            )
            text = bytes(min(token, 255) for token in tokens[-30:])
            ends = (
                [] if as_tokens else [expected.reasoning_format.closing, "</parameter>", "</arg_value>"]
            )  # or it would not end
            if name in ("gemma4", "minimax_m3") and not as_tokens:
                ends = [expected.reasoning_format.closing, '<|"|>' if name == "gemma4" else M3]
            if "DSML" in written:
                ends = ["</"] if as_tokens else [expected.reasoning_format.closing, "</｜DSML｜parameter>"]
            ends = [end.encode() for end in ends]
            spelt = {end: max(n for n in range(len(end)) if text.endswith(end[:n])) for end in ends}
            furthest = max(spelt.values(), default=0)
            chances[[end[furthest] for end in ends if spelt[end] == furthest]] *= 1e9 if furthest else 8
            tokens.append(int(rng.choice(len(chances), p=chances / chances.sum())))
            assert matcher.consume_token(tokens[-1]) and len(tokens) < 5000
        _, content, calls = read(expected, tokenizer.decode(tokens[:-1], skip_special_tokens=False))
        assert calls and not content
        for called, arguments in decoded(calls):
            jsonschema.validate(arguments, TOOLS[called].arguments_schema)


def frontend_with(folder, source, **flags):
    (folder / "chat_template.jinja").write_text(source)
    settings = build_model_settings({"model": str(folder)} | flags)
    return Frontend(settings, read_model_config(settings))


def template(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{% set f = c.function %}" + call + "{% endfor %}{% endfor %}"
    )


EACH = "{% for k, v in f.arguments.items() %}"


@pytest.mark.parametrize(
    ("name", "source"),
    [
        (
            "hermes",
            template('<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>'),
        ),
        ("llama3_json", template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')),
        ("mistral", template("[TOOL_CALLS] [{{ f | tojson }}]")),
        ("mistral_args", template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
        ("qwen3_coder", template("<tool_call><function={{ f.name }}>" + EACH + "<parameter={{ k }}>{% endfor %}")),
        ("glm47", template("<tool_call>{{ f.name }}" + EACH + "<arg_key>{{ k }}</arg_key><arg_value>{% endfor %}")),
        (
            "deepseek_v31",
            template("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"),
        ),
        ("kimi_k2", template("<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}{{ f.arguments | tojson }}")),
        ("pythonic", template("[{{ f.name }}(" + EACH + "{{ k }}={{ v }}{% endfor %})]")),
        ("mistral_args", template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}")),
        ("gemma4", template("<|tool_call>call:{{ f.name + '{' }}" + EACH + "{{ k }}:{{ v }}{% endfor %}")),
        (
            "minimax_m2",
            template(
                '<minimax:tool_call><invoke name="{{ f.name }}">' + EACH + '<parameter name="{{ k }}">{% endfor %}'
            ),
        ),
        (
            "minimax_m3",
            template(M3 + "<tool_call>" + M3 + '<invoke name="{{ f.name }}">' + EACH + M3 + "<{{ k }}>{% endfor %}"),
        ),
        (
            "llama4_json",
            template('<|header_start|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        ),
        ("llama4_pythonic", template("<|header_start|>[{{ f.name }}(" + EACH + "{{ k }}={{ v }}{% endfor %})]")),
        ("granite", "Answer with <|tool_call|> {{ tools }}"),
        ("gpt_oss", "<|channel|>final<|message|>"),
    ],
    ids=lambda value: value if value in TOOL_CALL_FORMATS else "",
)
def test_the_format_is_chosen_from_the_template(tiny_copy, name, source):
    assert frontend_with(tiny_copy, source).parser_config.tool_call_format is TOOL_CALL_FORMATS[name]


def test_a_template_with_an_unknown_format_is_taught_one(tiny_copy):
    frontend = frontend_with(tiny_copy, template("CALL {{ f.name }} WITH {{ f.arguments | tojson }}"))
    call = {"id": "1", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "noon"},
    ]
    tokens = frontend.tokenize({"messages": messages, "tools": [{"function": {"name": "now"}}]})["tokens"]
    text = bytes(tokens).decode()
    assert text.count("<tool_call>") == 2 and '"name": "now"' in text and "<tool_response>\nnoon" in text
    assert "CALL" not in text
    with pytest.raises(StartupError, match="it can be auto, hermes"):
        frontend_with(tiny_copy, "x", tool_call_parser="other")


@pytest.mark.parametrize(
    ("ending", "reply", "split"),
    [
        ("", "<think>a STOP b</think>c STOP d", ("a STOP b", "c ")),
        ("<think>\n", "a STOP b</think>c STOP d", ("a STOP b", "c ")),
        ("<think>\n</think>\n\n", "<think>a STOP", ("", "<think>a ")),
    ],
)
def test_a_stop_applies_to_the_content_only(tiny_copy, ending, reply, split):
    frontend = frontend_with(tiny_copy, "{{ messages[0].content }}" + (ending or "{# </think> #}"))
    (choice,) = frontend.prepare_chat(
        {"messages": [{"role": "user", "content": "Hi"}], "stop": "STOP"}
    ).choices.values()
    for token in reply.encode():
        if not choice.finish_reason:
            choice.process_output(TokenOutput("", token))
    assert (choice.delta.reasoning, choice.delta.text, choice.finish_reason) == (*split, "stop")
    assert bool(choice.num_reasoning_tokens) == bool(split[0])


def test_an_unbalanced_call_spoils_no_later_one():
    broken = '<tool_call>\n{"name": "plan", "arguments": {"days": 3\n</tool_call>'
    _, content, calls = read(expecting("hermes"), f"{broken}\n{SAMPLES['hermes']}")
    assert (content, decoded(calls)) == (broken, CALLS)


def test_a_bare_value_has_the_type_that_its_schema_implies():
    kinds = {
        "a": {"$ref": "#/$defs/year"},
        "b": {"oneOf": [{"const": "1"}]},
        "c": {"type": ["string", "null"]},
        "d": {},
    }
    tool = FunctionDefinition(name="f", parameters={"properties": kinds, "$defs": {"year": {"enum": ["2024"]}}})
    arguments = {"a": "2024", "b": "1", "c": None, "d": 1}
    form = TOOL_CALL_FORMATS["glm45"]
    assert decoded(read(ParseOptions(tool_call_format=form, tools={"f": tool}), form.write([("f", arguments)]))[2]) == [
        ("f", arguments)
    ]


@pytest.mark.parametrize("opening", ["<|tool_call|>[", "So: <tool_call>[", "["])
def test_strict_calls_are_enforced_and_read_however_granite_opens_them(tiny_folder, opening):
    expected = expecting("granite", is_grammar_enforced=True, reasoning_format=None)
    compiler = GrammarCompiler((tiny_folder / "tokenizer.json").read_text(), EOS + 1, [EOS])
    matcher = compiler.compile(build_reply_grammar(expected, None, LarkGrammarBuilder({})))
    text = TOOL_CALL_FORMATS["granite"].write(CALLS).replace("<|tool_call|>[", opening)
    assert not matcher.deep_copy().consume_tokens(list(text.replace("3", "30").encode()))
    assert matcher.consume_tokens([*text.encode(), EOS]) and decoded(read(expected, text)[2]) == CALLS


def test_a_template_for_one_call_at_a_time_gets_each_before_its_result(tiny_copy):
    source = template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    frontend = frontend_with(tiny_copy, source.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"))
    calls = [{"id": name, "function": {"name": name.upper()}} for name in "xy"]
    results = [{"role": "tool", "tool_call_id": name, "content": digit} for name, digit in ("x1", "y2")]
    tokens = frontend.tokenize({"messages": [{"role": "assistant", "tool_calls": calls}, *results]})["tokens"]
    assert re.findall("[XY12]", bytes(tokens).decode()) == list("X1Y2")


def test_many_references_do_not_multiply_a_tools_schema():
    def grammar(target):
        parameters = {"properties": {f"p{i}": {"$ref": target} for i in range(300)}, "$defs": {"n": {"type": "null"}}}
        tools = {"f": FunctionDefinition(name="f", parameters=parameters)}
        return build_reply_grammar(
            ParseOptions(tool_call_format=TOOL_CALL_FORMATS["glm45"], tools=tools, is_grammar_enforced=True),
            None,
            LarkGrammarBuilder({}),
        )

    assert len(grammar("#/$defs/n")) < 200_000
    with pytest.raises(ValueError, match="the limit is"):
        grammar("#")
