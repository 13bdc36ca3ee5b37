"""Compares an engine's outputs with an oracle's, and with the same engine's in other batches.

A *distance* is the mean gap between logprobs, leaving out the largest 2%. In float32 it may be 0.0002, or more for
quantization, sparse attention and Blend. In bfloat16 it may be larger by twice transformers' distance in bfloat16, or
three times that of the reference kernels.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.engine.request import Request
from shoal.ops.gpu_check.check import WrongResultError
from shoal.ops.gpu_check.engines import GenerateFn, OutputsByRequest, bits_of, tokens_of, values_of
from shoal.ops.gpu_check.oracles import OutputOracle

FLOAT32_TOLERANCE = 2e-4  # the largest distance allowed; the CPU kernels' is under a tenth of this

_OUTLIER_SHARE = 0.02  # the share of values that is left out: a last bit can decide a token's experts or keys
_CHUNK_TOKENS = 37  # tokens of a request in a step, chosen so that chunks end inside pages


def trimmed_mean_error(gaps: Tensor) -> float:
    """Returns the mean size of the gaps without the largest few, or infinity if any is not finite."""
    if not gaps.isfinite().all():
        return torch.inf
    kept = len(gaps) - int(_OUTLIER_SHARE * len(gaps))
    return float(gaps.abs().sort().values[:kept].mean())


def check_values(
    requests: Sequence[Request], outputs: OutputsByRequest, oracle: OutputOracle, dtype: torch.dtype, tolerance: float
) -> str:
    """Raises unless the outputs are as near to the oracle's in float32 as their dtype allows.

    In float32 the bound is the tolerance. In bfloat16 it grows by a multiple of the oracle's own distance in
    bfloat16, which differs tenfold between families. Prompts and outputs are judged apart, so neither hides the other.
    """
    gaps: dict[str, list[Tensor]] = {"prompts": [], "outputs": []}
    roundings: dict[str, list[Tensor]] = {"prompts": [], "outputs": []}
    for request in requests:
        tokens = tokens_of(outputs[request.id])
        actual = values_of(outputs[request.id])
        exact = oracle.values(request, tokens, torch.float32)
        if actual.shape != exact.shape:
            raise WrongResultError(f"request {request.id!r} has {len(actual)} values, and should have {len(exact)}")
        rounded = exact if dtype == torch.float32 else oracle.values(request, tokens, dtype)
        first_output = len(exact) - len(tokens)
        for part, span in (("prompts", slice(first_output)), ("outputs", slice(first_output, None))):
            gaps[part].append((actual - exact)[span])
            roundings[part].append((rounded - exact)[span])
    distances = []
    for part in gaps:
        if not any(map(len, gaps[part])):
            continue
        distance = trimmed_mean_error(torch.cat(gaps[part]))
        bound = tolerance + oracle.margin * trimmed_mean_error(torch.cat(roundings[part]))
        if not distance <= bound < torch.inf:
            raise WrongResultError(
                f"in {dtype}, the {part} are {distance:.2g} from {oracle.name}; the bound is {bound:.2g}"
            )
        distances.append((distance, bound))
    distance, bound = max(distances)
    return f"{distance:.1e} of {bound:.1e} in {str(dtype).removeprefix('torch.')}"


def check_same_bits(generate: GenerateFn, requests: Sequence[Request], batched: OutputsByRequest) -> None:
    """Raises unless each request repeats its `batched` bits when it is alone, in other chunks, and resumed."""

    def rerun(request: Request, salt: str) -> Request:
        return replace(request, cache_salt=salt, sampling=replace(request.sampling, prompt_logprobs=None))

    alone: OutputsByRequest = {}
    for request in requests:
        alone |= generate([rerun(request, f"alone {request.id}")])
    require_same_bits(alone, batched, "alone")

    chunked = generate([replace(rerun(request, "chunked"), max_chunk_tokens=_CHUNK_TOKENS) for request in requests])
    require_same_bits(chunked, batched, "in other chunks")

    resumed = []
    rest: OutputsByRequest = {}
    for request in requests:
        outputs = batched[request.id]
        resumed.append(replace(rerun(request, "resumed"), output=tokens_of(outputs[: len(outputs) // 2])))
        rest[request.id] = outputs[len(outputs) // 2 :]
    require_same_bits(generate(resumed), rest, "when resumed")


def require_same_bits(actual: OutputsByRequest, expected: OutputsByRequest, when: str) -> None:
    """Raises unless every request has the expected bits."""
    differing = [name for name, outputs in expected.items() if bits_of(actual.get(name, [])) != bits_of(outputs)]
    if differing:
        raise WrongResultError(f"the bits differ {when}, in the requests {', '.join(map(repr, differing))}")
