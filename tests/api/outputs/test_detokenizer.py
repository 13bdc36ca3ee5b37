import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from shoal.api.outputs.detokenizer import IncrementalDetokenizer
from shoal.api.tokenization.vocabulary import Vocabulary
from shoal.configs.engine import EngineConfig
from shoal.models.config import read_model_config


def stream_all(stream, pieces):
    sent = ""
    for i, piece in enumerate(pieces):
        sent += stream.feed(piece, last=i == len(pieces) - 1)
        if stream.stopped_by:
            break
    return sent


@settings(max_examples=500)
@given(
    st.text("abé世", max_size=30),
    st.lists(st.text("abé世", min_size=1, max_size=5), max_size=3),
    st.booleans(),
    st.data(),
)
def test_any_cutting_of_the_bytes_gives_the_text_before_the_first_stop(text, stops, keep, data):
    encoded = text.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(encoded)))))
    pieces = [encoded[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(lengths)]
            break
    assert stream_all(IncrementalDetokenizer(stops, keep), pieces) == expected


def test_only_what_could_become_a_stop_is_held():
    stream = IncrementalDetokenizer(["END"])
    assert [stream.feed(piece) for piece in (b"an E", b"N", b"EMY E")] == ["an ", "", "ENEMY "]
    assert stream.feed(b"", last=True) == "E"


@pytest.fixture(scope="module")
def real_model_config(real_folder):
    return read_model_config(EngineConfig(model=str(real_folder)))


def test_streamed_tokens_decode_as_the_tokenizer_decodes_them(real_model_config):
    vocabulary = Vocabulary(real_model_config)

    @given(st.lists(st.integers(0, real_model_config.vocab_size - 1) | st.integers(100, 260), min_size=1))
    def check(tokens):
        expected = real_model_config.tokenizer.decode(tokens, skip_special_tokens=False)
        assert stream_all(IncrementalDetokenizer([]), [vocabulary.token_bytes(token) for token in tokens]) == expected

    check()


def test_sentencepiece_tokens_keep_their_spaces_and_fall_back_to_bytes(tiny_copy):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.enable_truncation(2)  # as a trainer may leave it
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    vocabulary = Vocabulary(read_model_config(EngineConfig(model=str(tiny_copy))))
    tokens = vocabulary.encode("b  ab 世é", add_special_tokens=False).ids
    assert stream_all(IncrementalDetokenizer([]), [vocabulary.token_bytes(token) for token in tokens]) == " b  ab 世é"
