"""`shoal calibrate`: runs a text through a model, and notes how large each matrix's inputs get, or which channels of
its keys matter."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams
from shoal.kernels.backend import Matrix
from shoal.kernels.batch import Batch
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.decoder import Decoder
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.linear import Linear
from shoal.models.long_context.channels import write_channel_importance
from shoal.models.quantization.calibration import write_activation_peaks
from shoal.ops.text_files import read_text_file

_LEAST_TOKENS = 128
_PIECE, _LONG_PIECE = 512, 4096


class _ActivationPeakBackend(ReferenceBackend):
    def __init__(self) -> None:
        super().__init__(torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
        self.peaks: dict[Tensor, Tensor] = {}

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if len(x):
            peaks = x.abs().amax(0).float()
            self.peaks[matrix.data] = torch.maximum(peaks, self.peaks.get(matrix.data, peaks))
        return super().linear(x, matrix)


def calibrate(
    model: str, text: Path, output: Path, max_tokens: int, revision: str | None = None, sparse_attention: str = ""
) -> None:
    content = read_text_file(text)
    if output.is_dir() or not output.parent.is_dir():
        raise StartupError(f"cannot write {output}: it must be a file in a folder that exists")
    settings = EngineConfig(model=model, revision=revision, max_loras=0, enforce_eager=True)
    card = read_model_config(replace(settings, sparse_attention="esa") if sparse_attention else settings)
    if not sparse_attention and (card.spec.num_transformers_params or card.spec.pooler or card.quant_plan.quant_forms):
        raise StartupError("only a native model that generates, and is not quantized, can be calibrated")
    tokens = card.tokenizer.encode(content, add_special_tokens=False).ids[: max(max_tokens, 0)]
    if len(tokens) < _LEAST_TOKENS:
        raise StartupError(f"calibration needs at least {_LEAST_TOKENS} tokens, and has {len(tokens)}")

    start = card.tokenizer.encode("").ids
    size = min(_LONG_PIECE if sparse_attention else _PIECE, card.max_model_len - 1 - len(start))
    pieces = [start + tokens[first : first + size] for first in range(0, len(tokens), size)]
    measure = _channels if sparse_attention else _peaks
    write, what = measure(replace(settings, max_model_len=size + len(start) + 1), pieces)
    try:
        write(output)
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror}") from None
    print(f"{output}: {what}, from {len(tokens)} tokens")


def _peaks(settings: EngineConfig, pieces: list[list[int]]) -> tuple[Callable[[Path], None], str]:
    engine = Engine(settings, ops := _ActivationPeakBackend())
    _run(engine, pieces)
    linears = (module for module in _decoder(engine).loadable_modules() if isinstance(module, Linear))
    peaks = {
        f"{own.parts[0][0]}.weight": ops.peaks[own.matrix.data].cpu().numpy() for own in linears if own.role == "layer"
    }
    return partial(write_activation_peaks, peaks=peaks), f"{len(peaks)} matrices"


def _channels(settings: EngineConfig, pieces: list[list[int]]) -> tuple[Callable[[Path], None], str]:
    """A channel sways a score by the size of the query there, times the spread of the keys."""
    engine = Engine(settings)
    ops, spec, long = engine.backend, engine.model_config.spec, engine.backend.long_context_ops()
    sums = torch.zeros(len(spec.layers), 4, spec.num_kv_heads, spec.head_size, dtype=torch.float64, device=ops.device)
    still = _decoder(engine).rope_tables.new_tensor([[1.0, 0.0]]).repeat_interleave(spec.head_size // 2, 1)

    def watch(
        own: Tensor, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        heads, new = layer.attention_spec, batch.slots >= 0
        stored = long.read_unrotated_kv(cache, heads, batch.slots[new], 0 * batch.slots[new], still)
        keys = stored.unflatten(1, (-1, heads.size))[:, 1 : 1 + heads.kv].double()
        voters = queries[new].double().unflatten(1, (heads.kv, -1, heads.size)).mean(2)
        own += torch.stack([torch.ones_like(keys), voters.abs(), keys, keys.square()], 1).sum(0)
        return layer.dense_attention(queries, cache, batch)

    for index, layer in _decoder(engine).full_attention_layers().items():
        layer.attention_override = partial(watch, sums[index])
    _run(engine, pieces)
    _, sizes, means, squares = (sums / sums[:, :1].clamp(min=1)).unbind(1)
    sway = (sizes * (squares - means.square()).clamp(min=0).sqrt()).float().cpu().numpy()
    return partial(write_channel_importance, sway=sway), f"{len(sway)} layers"


def _run(engine: Engine, pieces: list[list[int]]) -> None:
    for number, piece in enumerate(pieces):  # scored, so that all rows run through all layers
        engine.add_request(Request(str(number), piece, SamplingParams(max_tokens=0, prompt_logprobs=0)))
    while engine.has_work:
        engine.step()


def _decoder(engine: Engine) -> Decoder:
    assert isinstance(engine.runner.model, Decoder)
    return engine.runner.model
