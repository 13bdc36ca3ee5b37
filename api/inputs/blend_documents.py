"""Finds a request's `blend_documents` among its prompt's tokens."""

import bisect
import itertools
import re

from shoal.api.errors import ApiError
from shoal.api.tokenization.vocabulary import Vocabulary

_FIRST_WORD = re.compile(rb"\S{1,32}(?=\s)")


def find_document_spans(vocabulary: Vocabulary, prompt: list[int], documents: list[str]) -> tuple[tuple[int, int], ...]:
    """Returns each document's span of tokens, for `Request.documents`.

    The first and last word of each are left out, since their tokens depend on the text beside them.
    """
    pieces = list(map(vocabulary.token_bytes, prompt))
    text = b"".join(pieces)
    token_starts = [0, *itertools.accumulate(map(len, pieces))]  # in bytes
    stop = 0
    spans = []
    for number, document in enumerate(documents, 1):
        encoded = document.encode(errors="replace").strip()
        if text.find(encoded, stop) < 0:  # the tokenizer may have normalised it
            tokens = vocabulary.encode(encoded.decode(), add_special_tokens=False).ids
            encoded = b"".join(map(vocabulary.token_bytes, tokens)).strip()
        start = text.find(encoded, stop)
        if start < 0:
            raise ApiError(
                f"document {number} is not in the prompt; each must stand there word for word, after the one before",
                param="blend_documents",
            )
        stop = start + len(encoded)
        first_word = _FIRST_WORD.match(encoded)
        last_word = _FIRST_WORD.match(encoded[::-1])
        inner_start = start + (first_word.end() if first_word else 1)
        inner_stop = stop - (last_word.end() if last_word else 1)
        first = max(1, bisect.bisect_left(token_starts, inner_start))
        last = min(bisect.bisect_right(token_starts, inner_stop) - 1, len(prompt) - 1)
        if first < last:
            spans.append((first, last))
    return tuple(spans)
