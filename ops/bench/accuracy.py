"""What each way of quantizing costs on a text: its perplexity, and a token's mean logprob distance from float32.

The text is cut as llama.cpp's `llama-perplexity -c 512` cuts it, and the same half of each piece is scored.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import read_model_config
from shoal.ops.offline import LLM

_PIECE = 512


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.accuracy", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", help="a file from `shoal calibrate`, made of another text")
    options = parser.parse_args()
    tokenizer = read_model_config(EngineConfig(model=options.model)).tokenizer
    tokens = tokenizer.encode(options.text.read_text(encoding="utf-8-sig")).ids
    if not (pieces := [tokens[first : first + _PIECE] for first in range(0, len(tokens) - _PIECE + 1, _PIECE)]):
        parser.error(f"the text needs at least {_PIECE} tokens")

    ways: list[dict[str, str]] = [{"dtype": "float32"}, {"dtype": "bfloat16"}]
    ways += [{"quantization": kind} for kind in ("int8", "int4", "fp8")]
    if options.calibration:
        ways += [{"quantization": kind, "calibration": options.calibration} for kind in ("int8", "int4")]
    ways += [{"kv_cache_dtype": kind} for kind in ("int8", "fp8")]
    exact = None
    for settings in ways:
        scored = LLM(options.model, **settings).generate(pieces, max_tokens=0, prompt_logprobs=0)
        logprobs = np.array([own.prompt_logprobs for own in scored])[:, _PIECE // 2 :]
        exact = logprobs if exact is None else exact
        print(f"{settings}: perplexity {np.exp(-logprobs.mean()):.3f}, distance {np.abs(logprobs - exact).mean():.3f}")


if __name__ == "__main__":
    try:
        main()
    except (StartupError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")
