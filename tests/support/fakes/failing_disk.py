"""A disk that fails, at the level of system calls. Tests run as root, whom no file mode stops."""

import contextlib
import errno
import os
import threading

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class FailingDisk:
    """Counts the writes under a folder. From the one numbered `first` on they fail, or with `once` only that one.

    A full disk lets a file be made, and then takes none of its bytes. A read-only one does not even remove a file.
    """

    def __init__(self, folder, kind, first=0, once=False):
        self.number = {"full": errno.ENOSPC, "read-only": errno.EROFS}[kind]
        self.failures = 0
        self._folder, self._first, self._once = str(folder), first, once
        self._writes = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(os, "open", self._opening(os.open))
            patch.setattr(os, "fsync", self._failing(os.fsync, lambda fd: os.readlink(f"/proc/self/fd/{fd}")))
            for name in ["mkdir", "rename", "replace"] + ["unlink"] * (self.number == errno.EROFS):
                patch.setattr(os, name, self._failing(getattr(os, name), str))
            yield self

    def _fails(self, path):
        with self._lock:
            if not str(path).startswith(self._folder):
                return False
            self._writes += 1
            fails = self._writes == self._first + 1 or (self._writes > self._first and not self._once)
            self.failures += fails
            return fails

    def _failing(self, call, path_of):
        def failing(target, *arguments, **options):
            if self._fails(path_of(target)):
                raise OSError(self.number, os.strerror(self.number), path_of(target))
            return call(target, *arguments, **options)

        return failing

    def _opening(self, real_open):
        def opening(path, flags, *arguments, **options):
            if not (flags & _WRITING and self._fails(path)):
                return real_open(path, flags, *arguments, **options)
            if self.number == errno.EROFS:
                raise OSError(self.number, os.strerror(self.number), str(path))
            os.close(real_open(path, flags, *arguments, **options))
            return real_open("/dev/full", os.O_WRONLY)

        return opening
