"""Seeded checkpoints in the shapes of published models, for timings and for kernels that depend on the shape."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from shoal.models.spec import HFConfig

LLAMA_8B: HFConfig = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}
QWEN3_SMALL: HFConfig = {  # Qwen3-0.6B
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 16384,
}
QWEN3_MOE: HFConfig = {  # Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_hidden_layers": 48,
    "head_dim": 128,
    "norm_topk_prob": True,
    "max_position_embeddings": 16384,
}


def seeded_checkpoint(folder: Path, shape: HFConfig, device: str) -> Any:
    """Saves a bfloat16 model as transformers initializes it on the device, and returns it. The default is Llama."""
    torch.manual_seed(0)
    config = _config(shape)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    _save_tokenizer(folder, config.vocab_size)
    return model.eval()


def _config(shape: HFConfig) -> Any:
    return transformers.AutoConfig.for_model(**{"model_type": "llama"} | shape)


def _save_tokenizer(folder: Path, vocab_size: int) -> None:
    Tokenizer(WordLevel({str(i): i for i in range(vocab_size)}, "0")).save(str(folder / "tokenizer.json"))
