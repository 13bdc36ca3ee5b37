"""Keeps the credentials that a URL may hold out of what is shown or logged."""

import re

_USER_AND_PASSWORD = re.compile(r"(?<=://)\S*@")
_SECRET_OPTION = re.compile(r"(?<=[?&])([\w-]*(?:password|passwd|secret|token|key)=)[^\s&'\"]*", re.IGNORECASE)


def redact_credentials(text: str) -> str:
    """Returns a line of text without the credentials of the well-formed URLs in it."""
    return _SECRET_OPTION.sub(r"\1***", _USER_AND_PASSWORD.sub("***@", text))


def redact_url(url: str) -> str:
    """Returns one URL without anything that could be a password, however malformed the URL is."""
    if url.startswith("file://"):
        return url
    scheme = re.match(r"\w+://", url)
    start = scheme.end() if scheme else 0
    rest = re.sub(r"(?s)^.*@", "***@", url[start:])
    rest = re.sub(r"(?s)^((?:\*\*\*@)?(?:\[[^\]]*\]|[^:/?\[]*):)(?!\d{1,5}(?:[/?]|$)).*", r"\1***", rest)
    return url[:start] + _SECRET_OPTION.sub(r"\1***", rest)
