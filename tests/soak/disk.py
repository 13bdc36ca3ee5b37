"""A small file system of its own for the fleet's state, which the soak can fill."""

import contextlib
import errno
import subprocess


class FillableDisk:
    """A context manager. Mounting needs root, and without that the folder is an ordinary one, which is never filled."""

    def __init__(self, folder, size):
        self.folder = folder
        self.is_mounted = False
        self._size = size

    def __enter__(self):
        self.folder.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={self._size}", "soak", self.folder]
        self.is_mounted = subprocess.run(command, capture_output=True).returncode == 0
        return self

    def __exit__(self, *_):
        if self.is_mounted:
            subprocess.run(["umount", "--lazy", self.folder], check=True)

    def fill(self):
        """Takes all the room that is free now."""
        assert self.is_mounted
        with open(self.folder / "filler", "ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "filler").unlink()
