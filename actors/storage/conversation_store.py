"""What gateways keep for their clients, responses and sessions, in one SQLite file of bounded size.

A record belongs to a family, and families are dropped whole: the least recently used of the owner who has most.
A family's name is its owner's, a colon and its own.
"""

import asyncio
import contextlib
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from shoal.configs import private_files
from shoal.configs.errors import DiskFullError, FleetError, StartupError, make_fleet_error

FORMAT_VERSION = 1

_OVERHEAD = 256  # bytes that a record takes beside its name and data
_TABLES = f"""
    BEGIN;
    CREATE TABLE families (family TEXT PRIMARY KEY, owner TEXT, size INTEGER, used REAL);
    CREATE INDEX by_use ON families (owner, used);
    CREATE TABLE records (family TEXT, name TEXT, data BLOB, PRIMARY KEY (family, name));
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class ConversationStore:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "records.sqlite"
        self._thread = ThreadPoolExecutor(1, "records")
        self._connection: sqlite3.Connection | None = None
        self._sizes = Counter[str]()  # by owner

    async def call(self, verb: str, *arguments: object) -> Any:
        return await asyncio.wrap_future(self._thread.submit(getattr(self, verb), *arguments))

    def put(self, family: str, records: dict[str, bytes], limit: int, exists: bool | None = None) -> bool:
        """Not unless the family's being there agrees with `exists`; and not if it would be over the limit alone."""
        with self._transaction() as db:
            (before,) = db.execute("SELECT size FROM families WHERE family = ?", (family,)).fetchone() or (0,)
            size = before
            for name, data in records.items():
                old = self._read(db, family, name)
                size += len(data) - len(old) if old is not None else len(data) + len(name) + _OVERHEAD
            if exists not in (None, bool(before)) or size > limit:
                return False
            db.executemany("REPLACE INTO records VALUES (?, ?, ?)", [(family, *pair) for pair in records.items()])
            db.execute("REPLACE INTO families VALUES (?, ?, ?, ?)", (family, _owner(family), size, time.time()))
            self._sizes[_owner(family)] += size - before
            while self._sizes.total() > limit:
                others = self._sizes - Counter({_owner(family): size})
                oldest = "SELECT family FROM families WHERE owner = ? AND family != ? ORDER BY used LIMIT 1"
                self._drop(db, db.execute(oldest, (others.most_common(1)[0][0], family)).fetchone()[0])
            return True

    def get(self, family: str, name: str) -> bytes | None:
        with contextlib.suppress(FleetError), self._transaction() as db:  # a full disk can still be read
            db.execute("UPDATE families SET used = ? WHERE family = ?", (time.time(), family))
        with self._transaction() as db:
            return self._read(db, family, name)

    def drop(self, family: str) -> bool:
        with self._transaction() as db:
            return self._drop(db, family)

    def check(self) -> None:
        """Raises StartupError if the file that an earlier cluster left is damaged."""
        if not self.path.exists():
            return
        remedy = "restore it, or remove it to give up the stored responses and sessions"
        try:
            with self._transaction() as db:
                (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
                if verdict != "ok":
                    raise sqlite3.DatabaseError("it is damaged")
        except FleetError as error:
            raise StartupError(str(error) if isinstance(error, DiskFullError) else f"{error}; {remedy}") from None

    def repair(self) -> bool:
        """Writes the file again if it was removed while it was open. Returns whether it was."""
        if not self._connection or self.path.exists():
            return False
        draft = self.path.with_name(f"{self.path.name}-draft")
        try:
            private_files.open_file(draft).close()
            with contextlib.closing(sqlite3.connect(draft)) as copy:
                copy.execute("PRAGMA locking_mode = EXCLUSIVE")
                self._connection.backup(copy)
            self.close(remove=True)
            draft.rename(self.path)
        except (sqlite3.Error, OSError) as error:
            private_files.remove_quietly(draft)
            raise self._explain(error) from None
        return True

    def close(self, remove: bool) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        if remove:
            private_files.remove_quietly(self.path)
            private_files.remove_quietly(self.path.with_name(f"{self.path.name}-wal"))

    def _read(self, db: sqlite3.Connection, family: str, name: str) -> bytes | None:
        row = db.execute("SELECT data FROM records WHERE family = ? AND name = ?", (family, name)).fetchone()
        return bytes(row[0]) if row else None

    def _drop(self, db: sqlite3.Connection, family: str) -> bool:
        row = db.execute("SELECT size FROM families WHERE family = ?", (family,)).fetchone()
        for table in ("records", "families"):
            db.execute(f"DELETE FROM {table} WHERE family = ?", (family,))
        self._sizes[_owner(family)] -= row[0] if row else 0
        return bool(row)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection or self._open() as db:
                yield db
        except (sqlite3.Error, OSError) as error:
            self.close(remove=False)  # so that the size is counted anew
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> FleetError:
        """SQLite reports some writes to a full disk only as an I/O error, or as a file that it cannot open."""
        message = f"{self.path} cannot be used: {error}"
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        with contextlib.suppress(OSError):
            full |= isinstance(error, sqlite3.OperationalError) and not shutil.disk_usage(self.path.parent).free
        return DiskFullError(f"{message} (the disk is full)") if full else make_fleet_error(message)

    def _open(self) -> sqlite3.Connection:
        if not self.path.exists():
            private_files.open_file(self.path).close()
        self._connection = db = sqlite3.connect(self.path)
        # Held by one process, its log needs no shared memory, and so works on NFS.
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if not version:
            db.executescript(_TABLES)
        elif version != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"it has format version {version}; this release reads version {FORMAT_VERSION}")
        self._sizes = Counter(dict(db.execute("SELECT owner, sum(size) FROM families GROUP BY owner")))
        return db


def _owner(family: str) -> str:
    return family.rpartition(":")[0]
