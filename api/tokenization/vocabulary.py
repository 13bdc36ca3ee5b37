"""Converts between text and token ids with a model's tokenizer."""

import functools
import re
from collections.abc import Sequence

from tokenizers import Encoding

from shoal.api.errors import ApiError
from shoal.api.tokenization.control_tokens import MarkedTextEncoder, has_control_token_marks
from shoal.models.config import ModelConfig
from shoal.models.tokenizer_conversion import byte_alphabet

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# What transformers' clean_up_tokenization_spaces closes up, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Vocabulary:
    """Wraps a model's tokenizer. `token_bytes` and `token_text` return one token's bytes and text, and are cached."""

    def __init__(self, model_config: ModelConfig) -> None:
        self._tokenizer = tokenizer = model_config.tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._bos = tokenizer.token_to_id(model_config.special_tokens.get("bos_token", ""))
        decoder = tokenizer.decoder.__getstate__() if tokenizer.decoder else b""  # its JSON
        self._alphabet = byte_alphabet() if b'"ByteLevel"' in decoder else None
        self._anchor_tokens = tokenizer.encode("a", add_special_tokens=False).ids
        self.special_token_ids = frozenset(token for token, added in self._added.items() if added.special)
        # The tokens that llguidance does not treat as text, so that a grammar must name them by id. A token that
        # lies beyond the model's embedding table is never written, so a grammar spells its text.
        self.marker_token_ids = {
            added.content: token
            for token, added in self._added.items()
            if token < model_config.vocab_size
            and (added.special or (added.content.startswith("<") and added.content.endswith(">")))
        }
        self.find_marker_ids = functools.cache(
            lambda text: frozenset(token for marker, token in self.marker_token_ids.items() if marker in text)
        )
        self.added_tokens = frozenset(added.content for added in self._added.values())
        self._cleans_spaces = model_config.loaded_tokenizer.cleans_spaces
        self._marked_text_encoder = (
            MarkedTextEncoder(tokenizer) if model_config.loaded_tokenizer.control_tokens else None
        )
        self._max_model_len = model_config.max_model_len
        self._max_characters = max(2**20, 16 * model_config.max_model_len)  # prose has about four to a token
        self.token_bytes = functools.cache(self._compute_token_bytes)
        self.token_text = functools.cache(self._compute_token_text)

    def encode(self, text: str, add_special_tokens: bool, ids_only: bool = False) -> Encoding:
        """Tokenizes one text. A text that begins with the BOS token does not get a second one."""
        encoding = self.encode_batch([(text,)], add_special_tokens, ids_only)[0]
        if add_special_tokens and encoding.ids[:2] == [self._bos] * 2 and encoding.special_tokens_mask[0]:
            return self.encode(text, False, ids_only)
        return encoding

    def encode_batch(
        self, inputs: Sequence[tuple[str, ...]], add_special_tokens: bool, ids_only: bool = False
    ) -> list[Encoding]:
        """Tokenizes inputs that are each one text or a pair, with the GIL released.

        With `ids_only` it is a quarter faster, and the encodings have neither offsets nor the tokens' texts.
        """
        longest = max(sum(map(len, texts)) for texts in inputs)
        if longest > self._max_characters:
            raise ApiError(
                f"a text of {longest} characters is over the limit of {self._max_characters}; "
                f"this model's maximum context length is {self._max_model_len} tokens"
            )
        plain = [texts if len(texts) > 1 else texts[0] for texts in inputs]
        encode = self._tokenizer.encode_batch_fast if ids_only else self._tokenizer.encode_batch
        if self._marked_text_encoder and len(inputs) == 1 and has_control_token_marks(inputs[0][0]):
            return [self._marked_text_encoder.encode(inputs[0][0])]
        return list(encode(plain, add_special_tokens=add_special_tokens))

    def decode(self, tokens: list[int]) -> str:
        """Returns the tokens' text, special tokens included, as transformers would decode it."""
        text = self._decode(tokens)
        if self._cleans_spaces:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0])

    def _compute_token_text(self, token: int) -> str:
        """Returns one token's text. A token that is part of a character is written as OpenAI writes it."""
        try:
            return self.token_bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token))

    def _compute_token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds to a text that has already begun."""
        if token in self._added:
            return str(self._added[token].content).encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if self._alphabet and self._alphabet.keys() >= set(piece):
            return bytes(self._alphabet[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoded alone, it would lose its leading space.
        return self._decode([*self._anchor_tokens, token])[len(self._decode(self._anchor_tokens)) :].encode()
