"""Keeps the names of control tokens in users' text from being read as those tokens.

A tokenizer asks for this with `sanitize_control_tokens`. The names are marked before the chat template runs, and what
is between marks is then encoded as plain text.
"""

import re
import uuid
from collections.abc import Collection
from typing import Any

from tokenizers import Encoding, Tokenizer
from tokenizers.models import WordLevel

_MARK_ID = str(uuid.uuid4().int)  # random, so that no client can write a mark
_START = f"\ue000{_MARK_ID}\ue000"
_END = f"\ue001{_MARK_ID}\ue001"


def _any_of(tokens: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))


class ControlTokenMarker:
    """Puts marks around the names of control tokens in a request's text."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = re.compile(_any_of(tokens))

    def mark(self, value: Any) -> Any:
        """Returns a JSON value with the control tokens in its strings marked."""
        if isinstance(value, str):
            return self._pattern.sub(lambda token: _START + token[0] + _END, value)
        if isinstance(value, dict):
            return {key: self.mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item) for item in value]
        return value


def has_control_token_marks(text: str) -> bool:
    """Returns whether `ControlTokenMarker` marked anything in the text."""
    return _MARK_ID in text


class MarkedTextEncoder:
    """Tokenizes a prompt in which marked control tokens are to be encoded as plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._plain_tokenizer = Tokenizer(tokenizer.model)  # it has no added tokens
        self._plain_tokenizer.normalizer = tokenizer.normalizer
        self._plain_tokenizer.pre_tokenizer = tokenizer.pre_tokenizer
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        # A template that splits a text may leave a mark without its partner.
        self._marks = re.compile(f"{_START}({_any_of(added)}){_END}|{_START}|{_END}")
        self._newline = tokenizer.encode("\n", add_special_tokens=False).ids

    def encode(self, text: str) -> Encoding:
        """Returns the ids and the tokens of a chat. The encoding's offsets mean nothing."""
        first, *rest = self._marks.split(text)
        ids = self._tokenizer.encode(first, add_special_tokens=False).ids
        for marked, following in zip(rest[::2], rest[1::2], strict=True):
            if marked:
                ids += self._encode_continuation(self._plain_tokenizer, marked)
            if following:
                ids += self._encode_continuation(self._tokenizer, following)
        # Only a tokenizer can make an `Encoding`.
        tokens = [self._tokenizer.id_to_token(token) or "" for token in ids]
        lookup = Tokenizer(WordLevel(dict(zip(tokens, ids, strict=True))))
        return lookup.encode(tokens, is_pretokenized=True)

    def _encode_continuation(self, tokenizer: Tokenizer, piece: str) -> list[int]:
        """Encodes a piece without the space that some tokenizers put at the start of a text."""
        ids: list[int] = tokenizer.encode("\n" + piece, add_special_tokens=False).ids
        if ids[: len(self._newline)] == self._newline:
            return ids[len(self._newline) :]
        return list(tokenizer.encode(piece, add_special_tokens=False).ids)
