"""That JSON which is read or written in pieces is the same JSON, and that preparing a call asks for its memory."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from shoal.api import memory_quota
from shoal.api.errors import ApiError
from shoal.api.serialization import json_reader
from shoal.api.serialization.json_writer import (
    PIECE_CHARACTERS,
    LazyArray,
    iter_json_chunks,
    materialize,
    with_long_texts,
)
from shoal.api.serialization.validation import scan_body
from tests.support.models.images import VISION_SHAPES, new_frontend, user_messages

TEXTS = st.text('a,:[]{}"\\ é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers(-5, 500) | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=4),
)


def outcome(decode, *arguments):
    try:
        return decode(*arguments)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return "refused"


@settings(max_examples=400)
@given(VALUES, st.sampled_from([None, 1]), st.integers(1, 12), st.integers(0, 999), st.sampled_from(b',:]}["\\ '))
def test_reading_in_pieces_gives_the_same_value_and_refuses_the_same_mistakes(value, indent, piece, place, stray):
    text = json.dumps(value, indent=indent, ensure_ascii=False).encode()
    assert json_reader.decode(text, piece) == value
    place %= len(text)
    for spoiled in (text[:place] + bytes([stray]) + text[place:], text[:place] + text[place + 1 :], text[:place]):
        assert outcome(json_reader.decode, spoiled, piece) == outcome(msgspec.json.decode, spoiled)


@given(VALUES, st.integers(1, 3))
def test_writing_in_pieces_gives_the_same_bytes(value, batch):
    def lazy(node):
        if isinstance(node, dict):
            return {key: lazy(member) for key, member in node.items()}
        return LazyArray(lambda: map(lazy, node), batch) if isinstance(node, list) else node

    assert b"".join(iter_json_chunks(lazy(value))) == msgspec.json.encode(value)
    assert materialize(lazy(value)) == value


def test_a_long_string_is_written_in_short_pieces():
    value = {"tools": [{"description": 'a"\n世🙂' * PIECE_CHARACTERS, "strict": True}]}
    written = list(iter_json_chunks(with_long_texts(value)))
    assert b"".join(written) == msgspec.json.encode(value)
    assert max(map(len, written)) < 4 * PIECE_CHARACTERS
    assert materialize(with_long_texts(value)) == value


def test_only_the_bodys_own_timeout_is_taken_for_the_calls():
    assert scan_body(b'{"metadata": {"timeout": 1}, "prompt": "\\"timeout\\": 2"}').timeout is None
    assert scan_body(b'\xef\xbb\xbf{"prompt": "a", "timeout": 3}').timeout == 3


class Limited:
    def __init__(self, size):
        self.left = size

    def reserve(self, kept, working):
        self.left -= kept
        if working > self.left:
            raise ApiError("no memory", 429)


def test_an_image_gets_its_memory_before_any_pixel_is_decoded(seeded, monkeypatch):
    frontend = new_frontend(seeded(next(iter(VISION_SHAPES)))[0])
    body = {"messages": user_messages(Image.new("RGB", (2000, 2000)))}
    loaded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loaded.append)
    with memory_quota.use_quota(Limited(3 * 2000 * 2000)), pytest.raises(ApiError) as refusal:
        frontend.prepare_chat(body)
    assert (refusal.value.status, loaded) == (429, [])


def test_tokenizing_asks_for_its_working_memory(tiny_folder):
    with memory_quota.use_quota(Limited(1 << 20)), pytest.raises(ApiError, match="no memory"):
        new_frontend(tiny_folder).tokenize({"prompt": "a" * 10_000})
