"""Measures what each kind of quantization costs on a text: perplexity, and mean logprob distance from float32.

The text is cut into chunks of 512 tokens, and the second half of each is scored, as llama.cpp's `llama-perplexity
-c 512` does.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.models.config import read_model_config
from shoal.ops.offline import LLM

_CHUNK_TOKENS = 512


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.bench.accuracy", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", help="a file from `shoal calibrate`, made of another text")
    options = parser.parse_args()
    tokenizer = read_model_config(EngineConfig(model=options.model)).tokenizer
    tokens = tokenizer.encode(options.text.read_text(encoding="utf-8-sig")).ids
    chunks = [
        tokens[first : first + _CHUNK_TOKENS] for first in range(0, len(tokens) - _CHUNK_TOKENS + 1, _CHUNK_TOKENS)
    ]
    if not chunks:
        parser.error(f"the text needs at least {_CHUNK_TOKENS} tokens")

    variants: list[dict[str, str]] = [{"dtype": "float32"}, {"dtype": "bfloat16"}]
    variants += [{"quantization": kind} for kind in ("int8", "int4", "fp8")]
    if options.calibration:
        variants += [{"quantization": kind, "calibration": options.calibration} for kind in ("int8", "int4")]
    variants += [{"kv_cache_dtype": kind} for kind in ("int8", "fp8")]
    reference = None
    for settings in variants:
        scored = LLM(options.model, **settings).generate(chunks, max_tokens=0, prompt_logprobs=0)
        logprobs = np.array([output.prompt_logprobs for output in scored])[:, _CHUNK_TOKENS // 2 :]
        reference = logprobs if reference is None else reference
        print(
            f"{settings}: perplexity {np.exp(-logprobs.mean()):.3f}, distance {np.abs(logprobs - reference).mean():.3f}"
        )


if __name__ == "__main__":
    try:
        main()
    except (StartupError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")
