"""Finds a request's `blend_documents` among its prompt's tokens."""

import bisect
import itertools
import re

from shoal.api.errors import ApiError
from shoal.api.tokenization.vocabulary import Vocabulary

_EDGE = re.compile(rb"\S{1,32}(?=\s)")  # a word


def find_document_spans(words: Vocabulary, prompt: list[int], documents: list[str]) -> tuple[tuple[int, int], ...]:
    """As `Request.documents`. The first and last word of each are left out, since their tokens depend on what stands
    beside them."""
    pieces = list(map(words.token_bytes, prompt))
    text, starts, stop, spans = b"".join(pieces), [0, *itertools.accumulate(map(len, pieces))], 0, []
    for number, document in enumerate(documents, 1):
        own = document.encode(errors="replace").strip()
        if text.find(own, stop) < 0:  # the tokenizer may have normalised it
            own = b"".join(map(words.token_bytes, words.encode(own.decode(), add_special_tokens=False).ids)).strip()
        if (start := text.find(own, stop)) < 0:
            raise ApiError(
                f"document {number} is not in the prompt; each must stand there word for word, after the one before",
                param="blend_documents",
            )
        stop, (head, tail) = start + len(own), (_EDGE.match(end) for end in (own, own[::-1]))
        first = max(1, bisect.bisect_left(starts, start + (head.end() if head else 1)))
        last = min(bisect.bisect_right(starts, stop - (tail.end() if tail else 1)) - 1, len(prompt) - 1)
        spans += [(first, last)] * (first < last)
    return tuple(spans)
