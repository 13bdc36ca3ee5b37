"""The real models that the tests use. Run as a program, this downloads them all."""

import functools
import warnings

from shoal.configs.errors import StartupError
from shoal.models.loading.hub import download_model

REAL_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
REAL_BERT = "google-bert/bert-base-uncased"
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REAL_TRANSFORMERS_MODEL = "openai-community/gpt2"
REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@functools.cache
def chat_model():
    """Most tests need one, and take its sizes from its config. The larger is slower, and there for when a mirror of
    the hub lacks the smaller."""
    small, large = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
    try:
        download_model(small)
    except StartupError as error:
        download_model(large)
        warnings.warn(f"testing with {large}, since {error}", stacklevel=1)
        return large
    return small


if __name__ == "__main__":
    encoders = (REAL_EMBEDDER, REAL_BERT, REAL_RERANKER)
    for name in (chat_model(), REAL_MOE, *encoders, REAL_TRANSFORMERS_MODEL, REAL_VISION_MODEL):
        download_model(name)
