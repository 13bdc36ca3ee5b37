"""Reads users' text files, whichever encoding and line endings their editor saved them with."""

from pathlib import Path

from shoal.configs.errors import StartupError


def read_text_file(path: Path) -> str:
    """Returns the text of a UTF-8 or UTF-16 file, with no byte order mark and with Unix line endings."""
    try:
        content = path.read_bytes()
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path} as UTF-8 or UTF-16: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
