"""`shoal calibrate`: runs a text through the unquantized model, and notes how large each matrix's inputs get."""

from pathlib import Path

import torch
from torch import Tensor

from shoal.configs.engine import EngineConfig, StartupError
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.backend import Matrix
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.card import read_card
from shoal.models.decoder import Decoder
from shoal.models.layers import Linear
from shoal.models.quantized.calibration import write_peaks

_LEAST_TOKENS = 128
_PIECE = 512


class _Watching(ReferenceBackend):
    def __init__(self) -> None:
        super().__init__(torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
        self.peaks: dict[Tensor, Tensor] = {}

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if len(x):
            peaks = x.abs().amax(0).float()
            self.peaks[matrix.data] = torch.maximum(peaks, self.peaks.get(matrix.data, peaks))
        return super().linear(x, matrix)


def calibrate(model: str, text: Path, output: Path, max_tokens: int, revision: str | None = None) -> None:
    try:
        content = text.read_bytes()
        content_text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {text} as UTF-8 or UTF-16: {error}") from None
    if output.is_dir() or not output.parent.is_dir():
        raise StartupError(f"cannot write {output}: it must be a file in a folder that exists")
    card = read_card(EngineConfig(model=model, revision=revision))
    if card.spec.hosted or card.spec.pooler or card.plan.forms:
        raise StartupError("only a native model that generates, and is not quantized, can be calibrated")
    tokens = card.tokenizer.encode(content_text.replace("\r\n", "\n"), add_special_tokens=False).ids[
        : max(max_tokens, 0)
    ]
    if len(tokens) < _LEAST_TOKENS:
        raise StartupError(f"calibration needs at least {_LEAST_TOKENS} tokens, and has {len(tokens)}")

    start = card.tokenizer.encode("").ids
    size, ops = min(_PIECE, card.context - 1 - len(start)), _Watching()
    settings = EngineConfig(model=model, revision=revision, max_model_len=size + len(start) + 1, max_loras=0)
    engine, scored = Engine(settings, ops), SamplingParams(max_tokens=0, prompt_logprobs=0)  # so that all rows run
    for first in range(0, len(tokens), size):
        engine.add(Request(str(first), start + tokens[first : first + size], scored))
    while engine.busy:
        engine.step()

    decoder = engine.runner.model
    assert isinstance(decoder, Decoder)
    layers = [module for module in decoder.weighted() if isinstance(module, Linear) and module.role == "layer"]
    peaks = {f"{own.parts[0][0]}.weight": ops.peaks[own.matrix.data].cpu().numpy() for own in layers}
    try:
        write_peaks(output, peaks)
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror}") from None
    print(f"{output}: {len(peaks)} matrices, from {len(tokens)} tokens")
