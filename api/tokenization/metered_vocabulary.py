"""A vocabulary that reserves the memory that tokenizing takes."""

from collections.abc import Sequence

from tokenizers import Encoding

from shoal.api import memory_quota
from shoal.api.tokenization.vocabulary import Vocabulary

_TOKENIZING_BYTES = 320  # the memory for each byte of text, assuming one token per byte


class MeteredVocabulary(Vocabulary):
    """A `Vocabulary` that reserves scratch memory from the call's quota before it tokenizes."""

    def encode_batch(
        self, inputs: Sequence[tuple[str, ...]], add_special_tokens: bool, ids_only: bool = False
    ) -> list[Encoding]:
        if all(sum(map(len, texts)) <= self._max_characters for texts in inputs):  # otherwise the base class refuses it
            memory_quota.reserve_scratch(
                _TOKENIZING_BYTES * sum(_utf8_length(text) for texts in inputs for text in texts)
            )
        return super().encode_batch(inputs, add_special_tokens, ids_only)


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
