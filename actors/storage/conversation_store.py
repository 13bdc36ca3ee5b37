"""Stores the responses and sessions that gateways keep for their clients, in one SQLite file of bounded size.

Each record belongs to a conversation, which the file's schema calls a family. A conversation's key is its owner's
name, a colon and its own name. To make room, whole conversations are dropped: the least recently used of the owner
who has most.
"""

import contextlib
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from shoal.configs import private_files
from shoal.configs.errors import DiskFullError, FleetError, StartupError, make_fleet_error

FILE_NAME = "records.sqlite"
FORMAT_VERSION = 1

_RECORD_OVERHEAD_BYTES = 256  # bytes that a record takes beside its name and data
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE families (family TEXT PRIMARY KEY, owner TEXT, size INTEGER, used REAL);
    CREATE INDEX by_use ON families (owner, used);
    CREATE TABLE records (family TEXT, name TEXT, data BLOB, PRIMARY KEY (family, name));
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class ConversationStore:
    """The SQLite file, for use by one thread of one process. A method that cannot use the file raises FleetError."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._connection: sqlite3.Connection | None = None
        self._bytes_by_owner = Counter[str]()

    def put(self, conversation: str, records: dict[str, bytes], limit: int, exists: bool | None = None) -> bool:
        """Writes records by name, and returns whether it did. It drops other conversations to stay within `limit`.

        `limit` is in bytes. It writes nothing if the conversation alone would exceed that, or if `exists` is given and
        differs from whether the conversation exists.
        """
        with self._transaction() as db:
            (old_size,) = db.execute("SELECT size FROM families WHERE family = ?", (conversation,)).fetchone() or (0,)
            size = old_size
            for name, data in records.items():
                old = self._read(db, conversation, name)
                size += len(data) - len(old) if old is not None else len(data) + len(name) + _RECORD_OVERHEAD_BYTES
            if exists not in (None, bool(old_size)) or size > limit:
                return False
            db.executemany("REPLACE INTO records VALUES (?, ?, ?)", [(conversation, *pair) for pair in records.items()])
            db.execute(
                "REPLACE INTO families VALUES (?, ?, ?, ?)", (conversation, _owner(conversation), size, time.time())
            )
            self._bytes_by_owner[_owner(conversation)] += size - old_size
            while self._bytes_by_owner.total() > limit:
                others = self._bytes_by_owner - Counter({_owner(conversation): size})
                oldest = "SELECT family FROM families WHERE owner = ? AND family != ? ORDER BY used LIMIT 1"
                largest_owner, _ = others.most_common(1)[0]
                (evicted,) = db.execute(oldest, (largest_owner, conversation)).fetchone()
                self._drop(db, evicted)
            return True

    def get(self, conversation: str, name: str) -> bytes | None:
        """Returns a record, or None, and marks its conversation as used."""
        with contextlib.suppress(FleetError), self._transaction() as db:  # a full disk can still be read
            db.execute("UPDATE families SET used = ? WHERE family = ?", (time.time(), conversation))
        with self._transaction() as db:
            return self._read(db, conversation, name)

    def drop(self, conversation: str) -> bool:
        """Deletes a conversation, and returns whether it existed."""
        with self._transaction() as db:
            return self._drop(db, conversation)

    def check(self) -> None:
        """Raises StartupError if the file that an earlier cluster left is damaged."""
        if not self.path.exists():
            return
        remedy = "restore it, or remove it to give up the stored responses and sessions"
        try:
            with self._transaction() as db:
                (result,) = db.execute("PRAGMA quick_check(1)").fetchone()
                if result != "ok":
                    raise sqlite3.DatabaseError("it is damaged")
        except FleetError as error:
            raise StartupError(str(error) if isinstance(error, DiskFullError) else f"{error}; {remedy}") from None

    def open_if_stored(self) -> None:
        """Opens the file if there is one, so that `repair` can write it again if it is removed."""
        if self.path.exists():
            with self._transaction():
                pass

    def repair(self) -> bool:
        """Writes the file again if it was removed while it was open. Returns whether it was."""
        if not self._connection or self.path.exists():
            return False
        temporary = self.path.with_name(f"{self.path.name}-draft")
        try:
            private_files.open_file(temporary).close()
            with contextlib.closing(sqlite3.connect(temporary)) as copy:
                copy.execute("PRAGMA locking_mode = EXCLUSIVE")
                self._connection.backup(copy)
            self.close(remove=True)
            temporary.rename(self.path)
        except (sqlite3.Error, OSError) as error:
            private_files.remove_quietly(temporary)
            raise self._to_fleet_error(error) from None
        return True

    def close(self, remove: bool) -> None:
        """Closes the file, and with `remove` deletes it. The next call opens it again."""
        if self._connection:
            self._connection.close()
        self._connection = None
        if remove:
            private_files.remove_quietly(self.path)
            private_files.remove_quietly(self.path.with_name(f"{self.path.name}-wal"))

    def _read(self, db: sqlite3.Connection, conversation: str, name: str) -> bytes | None:
        row = db.execute("SELECT data FROM records WHERE family = ? AND name = ?", (conversation, name)).fetchone()
        return bytes(row[0]) if row else None

    def _drop(self, db: sqlite3.Connection, conversation: str) -> bool:
        row = db.execute("SELECT size FROM families WHERE family = ?", (conversation,)).fetchone()
        for table in ("records", "families"):
            db.execute(f"DELETE FROM {table} WHERE family = ?", (conversation,))
        self._bytes_by_owner[_owner(conversation)] -= row[0] if row else 0
        return bool(row)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection or self._open() as db:
                yield db
        except (sqlite3.Error, OSError) as error:
            self.close(remove=False)  # so that the size is counted anew
            raise self._to_fleet_error(error) from None

    def _to_fleet_error(self, error: Exception) -> FleetError:
        """Returns the error to raise, which is a DiskFullError if the disk is full.

        It checks the free space too, since SQLite reports some such writes only as I/O errors or failures to open.
        """
        message = f"{self.path} cannot be used: {error}"
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        with contextlib.suppress(OSError):
            full |= isinstance(error, sqlite3.OperationalError) and not shutil.disk_usage(self.path.parent).free
        return DiskFullError(f"{message} (the disk is full)") if full else make_fleet_error(message, error)

    def _open(self) -> sqlite3.Connection:
        if not self.path.exists():
            private_files.open_file(self.path).close()
        db = sqlite3.connect(self.path)
        self._connection = db
        # With an exclusive lock, the write-ahead log needs no shared memory, and so works on NFS.
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if not version:
            db.executescript(_SCHEMA)
        elif version != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"it has format version {version}; this release reads version {FORMAT_VERSION}")
        self._bytes_by_owner = Counter(dict(db.execute("SELECT owner, sum(size) FROM families GROUP BY owner")))
        return db


def _owner(conversation: str) -> str:
    return conversation.rpartition(":")[0]
