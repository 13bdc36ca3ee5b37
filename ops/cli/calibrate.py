"""`shoal calibrate` runs a text through a model and writes statistics of its activations to a file.

For quantization, it records the largest input of each linear layer's channels. For Double Sparsity, it records which
channels of the keys matter most to attention scores.
"""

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
from shoal.kernels.batch import Batch
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.interface.shapes import FEATURE_QUANTIZED_WEIGHTS
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.decoder import Decoder
from shoal.models.layers.attention import SelfAttention
from shoal.models.layers.linear import Linear
from shoal.models.long_context.channels import write_channel_importance
from shoal.models.quantization.calibration import write_activation_peaks
from shoal.ops.text_files import read_text_file

_MIN_TOKENS = 128
# The text is cut into prompts of at most this many tokens.
_QUANTIZATION_PROMPT_TOKENS = 512
_SPARSE_PROMPT_TOKENS = 4096


class _ActivationPeakBackend(ReferenceBackend):
    """A reference backend that records the largest absolute input of each matrix, per input channel."""

    extras = ReferenceBackend.ALL_EXTRAS - {FEATURE_QUANTIZED_WEIGHTS}

    def __init__(self) -> None:
        super().__init__(torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
        self.peaks: dict[Tensor, Tensor] = {}  # by the matrix's weight tensor; each is [in_features]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if len(x):
            peaks = x.abs().amax(0).float()
            self.peaks[matrix.data] = torch.maximum(peaks, self.peaks.get(matrix.data, peaks))
        return super().linear(x, matrix)


def calibrate(
    model: str, text: Path, output: Path, max_tokens: int, revision: str | None = None, sparse_attention: str = ""
) -> None:
    """Writes a calibration file from the first `max_tokens` tokens of a text file.

    The file is for --sparse-calibration if `sparse_attention` is given, and otherwise for --calibration.
    """
    content = read_text_file(text)
    if output.is_dir() or not output.parent.is_dir():
        raise StartupError(f"cannot write {output}: it must be a file in a folder that exists")
    settings = EngineConfig(model=model, revision=revision, max_loras=0, enforce_eager=True)
    model_config = read_model_config(replace(settings, sparse_attention="esa") if sparse_attention else settings)
    unquantizable = not model_config.spec.is_native or model_config.spec.pooler or model_config.quant_plan.quant_forms
    if unquantizable and not sparse_attention:
        raise StartupError("only a native model that generates, and is not quantized, can be calibrated")
    tokens = model_config.tokenizer.encode(content, add_special_tokens=False).ids[: max(max_tokens, 0)]
    if len(tokens) < _MIN_TOKENS:
        raise StartupError(f"calibration needs at least {_MIN_TOKENS} tokens, and has {len(tokens)}")

    bos_tokens = model_config.tokenizer.encode("").ids
    max_prompt_tokens = _SPARSE_PROMPT_TOKENS if sparse_attention else _QUANTIZATION_PROMPT_TOKENS
    chunk_tokens = min(max_prompt_tokens, model_config.max_model_len - 1 - len(bos_tokens))
    prompts = [bos_tokens + tokens[first : first + chunk_tokens] for first in range(0, len(tokens), chunk_tokens)]
    measure = _measure_channel_importance if sparse_attention else _measure_activation_peaks
    write, summary = measure(replace(settings, max_model_len=chunk_tokens + len(bos_tokens) + 1), prompts)
    try:
        write(output)
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror}") from None
    print(f"{output}: {summary}, from {len(tokens)} tokens")


def _measure_activation_peaks(settings: EngineConfig, prompts: list[list[int]]) -> tuple[Callable[[Path], None], str]:
    """Measures the inputs of the layers' matrices. Returns a function that writes the file, and a summary."""
    backend = _ActivationPeakBackend()
    engine = Engine(settings, backend)
    _prefill(engine, prompts)
    peaks = {}
    for module in _get_decoder(engine).loadable_modules():
        if isinstance(module, Linear) and module.role == "layer":
            checkpoint_name = module.parts[0][0]
            peaks[f"{checkpoint_name}.weight"] = backend.peaks[module.matrix.data].cpu().numpy()
    return partial(write_activation_peaks, peaks=peaks), f"{len(peaks)} matrices"


def _measure_channel_importance(settings: EngineConfig, prompts: list[list[int]]) -> tuple[Callable[[Path], None], str]:
    """Measures the key channels of every layer. Returns a function that writes the file, and a summary.

    A channel's importance to attention scores is the mean magnitude of the queries in that channel, times the standard
    deviation of the keys in it.
    """
    engine = Engine(settings)
    backend = engine.backend
    spec = engine.model_config.spec
    long_context_ops = backend.long_context_ops()
    # Per layer, KV head and channel: the token count, and the sums of |query|, key and key squared.
    sums = torch.zeros(
        len(spec.layers), 4, spec.num_kv_heads, spec.head_size, dtype=torch.float64, device=backend.device
    )
    # A rotary table of one position (cos 1, sin 0), which leaves the stored keys as they are.
    identity_rope = _get_decoder(engine).rope_tables.new_tensor([[1.0, 0.0]]).repeat_interleave(spec.head_size // 2, 1)

    def record_and_attend(
        layer_sums: Tensor, layer: SelfAttention, qkv: Tensor, queries: Tensor, cache: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        heads = layer.attention_spec
        is_stored = batch.slots >= 0
        stored = long_context_ops.read_unrotated_kv(
            cache, heads, batch.slots[is_stored], 0 * batch.slots[is_stored], identity_rope
        )
        keys = stored.unflatten(1, (-1, heads.size))[:, 1 : 1 + heads.kv].double()
        group_queries = queries[is_stored].double().unflatten(1, (heads.kv, -1, heads.size)).mean(2)
        layer_sums += torch.stack([torch.ones_like(keys), group_queries.abs(), keys, keys.square()], 1).sum(0)
        return layer.dense_attention(queries, cache, batch)

    for index, layer in _get_decoder(engine).full_attention_layers().items():
        layer.attention_override = partial(record_and_attend, sums[index])
    _prefill(engine, prompts)
    _, query_magnitudes, means, squares = (sums / sums[:, :1].clamp(min=1)).unbind(1)
    importance = (query_magnitudes * (squares - means.square()).clamp(min=0).sqrt()).float().cpu().numpy()
    return (lambda path: write_channel_importance(path, importance)), f"{len(importance)} layers"


def _prefill(engine: Engine, prompts: list[list[int]]) -> None:
    for number, prompt in enumerate(prompts):  # prompt logprobs make every token run through every layer
        engine.add_request(Request(str(number), prompt, SamplingParams(max_tokens=0, prompt_logprobs=0)))
    while engine.has_work:
        engine.step()


def _get_decoder(engine: Engine) -> Decoder:
    assert isinstance(engine.runner.model, Decoder)
    return engine.runner.model
