"""Makes folders that only their owner can enter, whatever the umask."""

from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """Makes the folder and its missing parents. One that is there already keeps the mode that its owner gave it."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
