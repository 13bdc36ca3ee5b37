"""Content reaches the model or is refused, and an option that the model does not read is reported."""

import pytest

from shoal.api.errors import ApiError
from shoal.api.responses.protocol import parse_responses_body
from tests.api.parsers.test_formats import frontend_with
from tests.support.models.checkpoints import TINY_TEMPLATE

ASK = {"role": "user", "content": "Why?"}
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside"}}]
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
DOCUMENT = {"title": "Sky", "text": "It is blue."}
WITH_DOCUMENTS = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + TINY_TEMPLATE
CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"


def each_message(body, condition="true"):
    return f"{{% for m in messages %}}{{% if {condition} %}}{body}{{% endif %}}{{% endfor %}}"


def prompt_and_unread(frontend, **fields):
    processor = frontend.prepare_chat({"messages": [ASK]} | fields)
    return frontend.vocabulary.decode(processor.requests()[0].prompt), processor.body.ignored_options


@pytest.mark.parametrize(
    ("source", "fields", "named"),
    [
        (TINY_TEMPLATE, {"documents": [DOCUMENT]}, "documents.0"),
        (TINY_TEMPLATE, {"chat_template_kwargs": {"documents": [DOCUMENT]}}, "chat_template_kwargs.documents.0"),
        (TINY_TEMPLATE, {"chat_template_kwargs": {"tools": TOOLS}}, "chat_template_kwargs.tools.0"),
        (WITH_DOCUMENTS, {"documents": [DOCUMENT, {"content": "Why?"}]}, "documents.1"),
        (WITH_DOCUMENTS, {"documents": [DOCUMENT], "chat_template_kwargs": {"documents": [DOCUMENT]}}, "documents"),
        (TINY_TEMPLATE, {"messages": [ASK | {"images": ["aGk="]}]}, "messages.0.images"),
        (each_message("{{ '<img>' if m.images }}{{ m.content }}"), {"messages": [ASK | {"images": ["a"]}]}, "images"),
        (TINY_TEMPLATE, {"messages": [ASK, {"role": "assistant", "audio": {"id": "a"}}]}, "messages.1.audio"),
        (TINY_TEMPLATE, {"messages": [{"role": "assistant", "function_call": CALL["function"]}]}, "function_call"),
        (each_message("{{ m.content }}", "m.role != 'system'"), {"messages": [SYSTEM, ASK]}, "messages.0"),
        (each_message("{{ m.content }}", "m.role != 'system'"), {"messages": [ASK, SYSTEM]}, "messages.1"),
        ("{{ messages[-1].content }}", {"messages": [ASK, ASK]}, "messages.0"),
        (each_message("{{ m.content[:100] }}"), {"messages": [ASK | {"content": "a" * 101}]}, "messages.0"),
        (TINY_TEMPLATE, {"messages": [ASK | {"content": [{"type": "text", "text": "a", "image": "b"}]}]}, "'image'"),
        (
            TINY_TEMPLATE,
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "parameters": {"a": 1}}}]}]},
            "'parameters'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_content_that_cannot_reach_the_model_is_refused_by_name(tiny_copy, source, fields, named):
    frontend = frontend_with(tiny_copy, source)
    for route in (frontend.prepare_chat, frontend.tokenize):
        with pytest.raises(ApiError, match=named) as caught:
            route({"messages": [ASK]} | fields)
        assert caught.value.status == 400


@pytest.mark.parametrize(
    ("item", "named"),
    [
        (ASK | {"images": ["aGk="]}, "images"),
        ({"role": "assistant", "content": "", "tool_calls": [CALL]}, "tool_calls"),
        (ASK | {"content": [{"type": "input_text", "text": "a", "image_url": "b"}]}, "image_url"),
        ({"type": "function_call_output", "call_id": "1", "output": "", "content": "Rain"}, "content"),
    ],
)
def test_content_in_a_field_that_responses_lacks_is_refused(item, named):
    with pytest.raises(ApiError, match=f"'{named}' cannot reach the model"):
        parse_responses_body({"input": [item]})


@pytest.mark.parametrize(
    "source",
    [
        # Calls are shown only in a message with no content.
        "{{ tools }}" + each_message("{{ m.content }}{% if not m.content %}" + CALLS + "{% endif %}"),
        # Results are shown only if they are last.
        "{{ tools }}" + each_message("{{ m.content }}" + CALLS, "m.role != 'tool' or loop.last"),
        # Tools are shown only without a system message.
        "{{ tools if messages[0].role != 'system' }}" + each_message("{{ m.content }}" + CALLS),
        # The system message is shown only in a short chat.
        "{{ tools }}" + each_message("{{ m.content }}" + CALLS, "m.role != 'system' or messages | length < 3"),
        # A system message is shown only if it is first.
        "{{ tools }}" + each_message("{{ m.content }}" + CALLS, "m.role != 'system' or loop.first"),
        # Content is shown only in parts.
        each_message("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    ],
    ids=["calls", "results", "tools", "system", "later system", "parts"],
)
def test_an_agents_history_is_written_into_messages_where_the_template_would_drop_it(tiny_copy, source):
    called = {"role": "assistant", "content": "Checking.", "tool_calls": [CALL]}
    messages = [SYSTEM, ASK, called, RESULT, {"role": "assistant", "refusal": "I won't."}, ASK]
    messages.insert(-1, {"role": "developer", "content": "Hurry."})
    prompt, _ = prompt_and_unread(frontend_with(tiny_copy, source), messages=messages, tools=TOOLS)
    texts = ("brief", "Checking", "Oslo", "Rain", "outside", "won't", "Hurry")
    assert [text for text in texts if text not in prompt] == []


def test_arguments_that_were_cut_short_are_kept_in_any_format(tiny_copy):
    frontend = frontend_with(tiny_copy, TINY_TEMPLATE, tool_call_parser="glm45")
    torn = {"function": {"name": "weather", "arguments": '{"city": "Osl'}}
    assert "Osl" in prompt_and_unread(frontend, messages=[{"role": "assistant", "tool_calls": [torn]}])[0]


def test_what_ordinary_clients_send_back_is_neither_refused_nor_reported(tiny_copy):
    frontend = frontend_with(tiny_copy, each_message("{{ m.content.split('</think>')[-1] | trim | upper | tojson }}"))
    nothing = {"audio": None, "function_call": None, "refusal": None, "annotations": [], "images": [], "tool_calls": []}
    reply = {"role": "assistant", "content": "<think>Hm</think>So.", "reasoning": "Hm", "reasoning_content": "Hm"}
    part = {"type": "text", "text": " Why? ", "cache_control": {"type": "ephemeral"}}
    messages = [SYSTEM, {"role": "user", "content": [part], "name": "ada"}, reply | nothing, ASK | {"content": ""}]
    prompt, unread = prompt_and_unread(frontend, messages=messages, documents=[], chat_template_kwargs={"a": None})
    assert (prompt, unread) == ('"BE BRIEF.""WHY?""SO."""', [])


def test_ignored_options_are_reported_and_logged_once(tiny_copy, caplog):
    calls_alone = each_message(CALLS + "{{ m.content if not m.tool_calls }}{{ m.mood }}")
    frontend = frontend_with(tiny_copy, "{% for d in documents %}{{ d.text }}{% endfor %}{{ style }}" + calls_alone)
    fields = {
        "messages": [ASK | {"mood": "!", "weight": 1}, {"role": "assistant", "content": "Hm", "tool_calls": [CALL]}],
        "documents": [DOCUMENT],
        "chat_template_kwargs": {"style": "?", "stlye": "?", "enable_thinking": False, "m": 1, "é\r\n, x": 1},
        "reasoning_effort": "low",
    }
    options = [f"chat_template_kwargs.{key}" for key in ("stlye", "enable_thinking", "m", "%C3%A9%0D%0A%2C%20x")]
    expected = [*options, "reasoning_effort", "messages.weight", "messages.content", "documents.title"]
    for _ in range(2):
        assert prompt_and_unread(frontend, **fields)[1] == expected
    assert [record.getMessage().split()[-1] for record in caplog.records if record.name == "shoal"] == expected


def test_reports_and_the_log_are_bounded(tiny_copy, caplog):
    frontend = frontend_with(tiny_copy, TINY_TEMPLATE)
    for call in range(20):
        options = {f"{call}-{number}{'é' * 500}": 1 for number in range(100)}
        assert len(", ".join(prompt_and_unread(frontend, chat_template_kwargs=options)[1])) < 2000
    assert len([record for record in caplog.records if record.name == "shoal"]) == 256


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_refuses_dropped_content_and_names_ignored_options_in_a_header(server, stream):
    chat = {"model": "tiny", "messages": [ASK], "max_tokens": 1, "stream": stream}
    response = {"model": "tiny", "input": "Why?", "max_output_tokens": 1, "stream": stream}
    for path, body in (("/v1/chat/completions", chat), ("/v1/responses", response)):
        assert "x-shoal-unread" not in server.call(path, body).headers
        reply = server.call(path, body | {"chat_template_kwargs": {"enable_thinkng": True}})
        assert (reply.status, reply.headers["x-shoal-unread"]) == (200, "chat_template_kwargs.enable_thinkng")
        assert server.call(path, body | {"chat_template_kwargs": {"documents": [DOCUMENT]}}).status == 400


def test_tools_in_the_templates_options_and_a_call_in_both_forms_are_not_refused(tiny_copy):
    source = "{% for t in tools or [] if t.type == 'function' %}{{ t.function | tojson }}{% endfor %}" + TINY_TEMPLATE
    frontend = frontend_with(tiny_copy, source)
    assert "weather" in prompt_and_unread(frontend, chat_template_kwargs={"tools": TOOLS})[0]
    both = {"role": "assistant", "tool_calls": [CALL], "function_call": CALL["function"]}
    assert "Oslo" in prompt_and_unread(frontend, messages=[ASK, both, RESULT])[0]


def test_a_template_that_checks_its_tools_names_still_has_its_documents_missed(tiny_copy):
    check = "{% for t in tools or [] %}{{ raise_exception('no') if t.function.name != 'weather' }}{% endfor %}"
    frontend = frontend_with(tiny_copy, check + "{{ tools | tojson }}" + TINY_TEMPLATE)
    with pytest.raises(ApiError, match=r"documents\.0"):
        prompt_and_unread(frontend, tools=TOOLS, documents=[DOCUMENT])
