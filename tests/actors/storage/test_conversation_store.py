"""The store of responses and sessions."""

import contextlib
import sqlite3

import pytest

from shoal.actors.storage.conversation_store import ConversationStore
from shoal.configs.errors import FleetError


def test_it_drops_the_least_recently_used_and_opens_again(tmp_path):
    records = ConversationStore(tmp_path)
    data = bytes(10_000)
    for number in range(300):
        assert records.put(str(number), {"": data}, 50_000) and records.get("0", "") == data
    assert not records.put("large", {"": data * 5}, 50_000)
    records.close(remove=False)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 100_000
    records = ConversationStore(tmp_path)
    assert records.put("new", {"": data}, 50_000)
    assert [number for number in range(300) if records.get(str(number), "")] == [0, 298, 299]


def test_a_conversation_is_opened_once_and_is_not_brought_back(tmp_path):
    records = ConversationStore(tmp_path)
    assert [records.put("s", {"": b"a"}, 9999, exists) for exists in (True, False, False, True)] == [
        False,
        True,
        False,
        True,
    ]
    assert records.put("s", {"turn": b"b"}, 9999, True) and records.drop("s")
    assert records.get("s", "turn") is None and not records.drop("s")


def test_a_later_format_and_a_damaged_file_are_refused_and_kept(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "records.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(FleetError, match="format version 2"):
        ConversationStore(tmp_path).get("a", "")
    path.write_bytes(b"x" * 5000)
    with pytest.raises(FleetError, match="not a database"):
        ConversationStore(tmp_path).put("a", {"": b""}, 9999)
    assert path.read_bytes() == b"x" * 5000


def test_the_owner_who_has_most_makes_the_room(tmp_path):
    records = ConversationStore(tmp_path)
    for conversation in ("modest:a", *(f"greedy:{number}" for number in range(9))):
        records.put(conversation, {"": bytes(10_000)}, 50_000)
    assert records.get("modest:a", "") and not records.get("greedy:5", "")
