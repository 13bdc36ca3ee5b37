"""The sources of the values that an engine should give: transformers, and the engine on the reference kernels."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from shoal.configs.engine import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.request import Request
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.vision.decoding import decode_image
from shoal.ops.gpu_check.engines import generate, values_of
from shoal.ops.seeded.checkpoints import oracle_logprobs
from shoal.ops.seeded.vision import bind_images

_GPU_LIBRARIES = ("fla", "causal_conv1d", "mamba_ssm")


class OutputOracle(Protocol):
    """Computes the logprobs or the pooled vector that a request should have, in the order of `values_of`."""

    name: str
    margin: float  # an engine's distance in bfloat16 may be this many times the oracle's

    def values(self, request: Request, tokens: list[int], dtype: torch.dtype) -> Tensor:
        """Computes the values in the dtype, given the tokens that the request has generated."""


@contextlib.contextmanager
def gpu_libraries_hidden() -> Iterator[None]:
    """Keeps transformers from finding GPU kernels as it imports a model, since it would hand them CPU tensors."""
    before = {name: sys.modules[name] for name in _GPU_LIBRARIES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_GPU_LIBRARIES))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in _GPU_LIBRARIES:
            del sys.modules[name]
        sys.modules.update(before)


class TransformersOracle:
    """Runs transformers' float32 model. `adapted` has the model with each adapter merged, by the adapter's id."""

    name = "transformers"
    margin = 2.0

    def __init__(self, model: Any, vocab_size: int, adapted: Mapping[str, Any] | None = None) -> None:
        self._vocab_size = vocab_size
        self._models = {}
        for adapter, variant in {"": model, **(adapted or {})}.items():
            _make_plain(variant)
            self._models[adapter, torch.float32] = variant
            self._models[adapter, torch.bfloat16] = _in_bfloat16(variant)

    def values(self, request: Request, tokens: list[int], dtype: torch.dtype) -> Tensor:
        model = self._models[request.adapter, dtype]
        if request.pooling:
            return _vector(model, request.prompt)
        device = str(model.device)
        if request.images:
            model = bind_images(model, [decode_image(image.data) for image in request.images])
        logprobs = oracle_logprobs(model, request.prompt + tokens, self._vocab_size, device)
        scores_prompt = request.sampling.prompt_logprobs is not None
        return logprobs[request.sampling.prompt_logprobs_start if scores_prompt else len(request.prompt) - 1 :]


class ReferenceOracle:
    """Runs the engine on the CPU in plain torch, for methods that change the answer and that transformers lacks."""

    name = "the reference kernels"
    margin = 3.0  # it rounds no more often than an engine does, where transformers also rounds the residual stream

    def __init__(self, config: EngineConfig) -> None:
        self._engines = {dtype: Engine(config, ReferenceBackend(dtype)) for dtype in (torch.float32, torch.bfloat16)}

    def values(self, request: Request, tokens: list[int], dtype: torch.dtype) -> Tensor:
        """Returns the logprobs of `tokens`. Each is forced in turn with a logit bias, which logprobs do not include."""
        values = []
        for count, token in enumerate(tokens):
            sampling = replace(request.sampling, max_tokens=count + 1, logit_bias={token: 100.0}, top_k=1)
            if count:
                sampling = replace(sampling, prompt_logprobs=None)
            forced = replace(request, sampling=sampling, output=tokens[:count])
            values.append(values_of(generate(self._engines[dtype], [forced])[request.id]))
        return torch.cat(values)


def _make_plain(model: Any) -> None:
    """Has the model run its experts one by one, and clamp them as its config says. transformers 5.17 clamps at 7."""
    model.set_experts_implementation("eager")
    if model.config.model_type == "gpt_oss":
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit


def _in_bfloat16(model: Any) -> Any:
    """Rounds a copy's weights. Its buffers, such as the rotary frequencies, stay as loading would leave them."""
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    return rounded


def _vector(model: Any, prompt: list[int]) -> Tensor:
    """Returns a classifier's logits, or else the last token's hidden state."""
    with torch.no_grad():
        result = model(torch.tensor([prompt]))
    vector: Tensor = result.logits[0] if "logits" in result else result.last_hidden_state[0, -1]
    return vector.float()
