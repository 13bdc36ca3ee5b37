"""Text files, as people save them."""

from pathlib import Path

from shoal.configs.errors import StartupError


def read_text_file(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path} as UTF-8 or UTF-16: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
