"""Checks every causal architecture of the installed transformers, at a small size, against transformers' logprobs.

Each model has four layers and seeded float32 weights. It scores and continues 90 tokens, in chunks and past any window.
It matches if every logprob is within 0.001 of transformers', or within three times float32's rounding error, and if it
gives the same bits alone as in a batch.
"""

import argparse
import copy
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.engine.engine import Engine
from shoal.engine.request import Request, SamplingParams, TokenOutput
from shoal.models.transformers.pretrained import silence_transformers

# "transformers" means that the model matches on the transformers backend.
Verdict = Literal["native", "transformers", "refused", "differs", "not built"]

VOCAB_SIZE = 320
PROMPT_TOKENS = 90
TOLERANCE = 1e-3

_MAX_PARAMETERS = 60e6
# Each size replaces a config's value under any of the space-separated keys. Windows are shorter than the prompt.
_SMALL_SIZE_GROUPS = {
    "vocab_size vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size n_embd d_model word_embed_proj_dim embedding_size": 128,
    "intermediate_size ffn_dim ffn_hidden_size n_inner dff decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 64,
    "moe_shared_expert_intermediate_size dense_intermediate_size prefix_dense_intermediate_size": 64,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": 4,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "mamba_n_heads mamba_num_heads linear_num_value_heads": 4,
    "index_n_heads": 16,  # with few, many keys tie at a score of zero, and torch breaks ties as it likes
    "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k n_groups": 2,
    "head_dim kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim kv_lora_rank q_lora_rank global_head_dim": 32,
    "linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_state ssm_state_size index_head_dim": 32,
    "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num": 6,
    "n_group topk_group first_k_dense_replace n_shared_experts": 1,
    "num_kv_shared_layers": 0,
    "sliding_window sliding_window_size attention_chunk_size attention_window_size index_topk floor_scale": 20,
    "max_position_embeddings n_positions max_seq_len": 256,
    "rotary_dim hidden_size_per_layer_input laurel_rank": 16,
    "mamba_d_ssm": 128,
}
_SMALL_SIZES = {key: size for keys, size in _SMALL_SIZE_GROUPS.items() for key in keys.split()}
_OFTEN_NONE = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")


def small_config(default_config: Any, filled: bool) -> Any:
    """Returns a small config of the same class, which keeps the first two layers and the last two.

    If `filled` is set, sizes that are None get values too.
    """
    values = default_config.to_dict()
    num_layers = getattr(default_config, "num_hidden_layers", None)
    sub_configs = {}
    for key in default_config.sub_configs:
        sub_config = getattr(default_config, key, None)
        if sub_config is not None:
            sub_configs[key] = small_config(sub_config, filled)
    sizes = {key: _SMALL_SIZES[key] for key, value in values.items() if key in _SMALL_SIZES and type(value) is int}
    sizes |= {key: _SMALL_SIZES[key] for key in _OFTEN_NONE if filled and values.get(key, 0) is None}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = _SMALL_SIZES["num_attention_heads"]
    token_ids = {key: 1 + index for index, (key, value) in enumerate(values.items()) if "token_id" in key and value}
    per_layer_lists = {
        key: value[:2] + value[-2:]
        for key, value in values.items()
        if isinstance(value, list) and len(value) == num_layers
    }
    decoder = {"is_decoder": True} if "is_decoder" in values else {}
    changes = (
        sizes | token_ids | decoder | {key: value.to_dict() for key, value in sub_configs.items()} | per_layer_lists
    )
    return type(default_config)(**copy.deepcopy(changes))


def build_checkpoint(model_type: str, folder: Path, filled: bool = False) -> Any:
    """Saves a small seeded model in `folder`, and returns it as transformers loads it from there.

    Its biases and norm weights are random too.
    """
    config = small_config(transformers.AutoConfig.for_model(model_type), filled)
    auto_model = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        count = auto_model.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
        if count > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = auto_model.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if weight.dim() == 1 and name.endswith("weight") else 0.0, 0.1)
    model.save_pretrained(folder)
    Tokenizer(WordLevel({str(i): i for i in range(VOCAB_SIZE)}, "0")).save(str(folder / "tokenizer.json"))
    model = auto_model.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager").eval()
    expected_logprobs(model, [*range(9)])  # raises if transformers cannot run this config
    return model


def expected_logprobs(model: Any, tokens: list[int]) -> torch.Tensor:
    """Returns transformers' logprob for each token after the first, with shape [len(tokens) - 1]."""
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1, :VOCAB_SIZE]
    return logits.log_softmax(1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def _float32_error(model: Any, tokens: list[int]) -> float:
    """Returns the largest logprob gap between float32 and float64, which random weights may magnify.

    This converts the model to float64 in place.
    """
    return float((expected_logprobs(model, tokens) - expected_logprobs(model.double(), tokens)).abs().max())


def check_architecture(model_type: str) -> tuple[Verdict, str]:
    """Returns the verdict on one model type, and the largest logprob gap or the reason for the verdict.

    A prompt is scored and continued in chunks, in a batch with another. It must then give the same bits alone. A match
    is reported as the backend that ran it: "native" or "transformers".
    """
    prompt = random.Random(0).choices(range(100, VOCAB_SIZE), k=PROMPT_TOKENS)
    with tempfile.TemporaryDirectory() as folder, silence_transformers():
        try:
            try:
                reference = build_checkpoint(model_type, Path(folder))
            except Exception:
                reference = build_checkpoint(model_type, Path(folder), filled=True)
        except Exception as error:
            return "not built", f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        try:
            engine = Engine(EngineConfig(model=folder, kv_cache_memory_bytes=256 << 20, max_num_batched_tokens=37))
        except StartupError as refusal:
            return "refused", str(refusal).removeprefix(f"model type {model_type!r} cannot be served: ")
        sampling = SamplingParams(max_tokens=8, logprobs=0, prompt_logprobs=0)
        batched = _run_requests(engine, Request("other", prompt[:11][::-1], sampling), Request("", prompt, sampling))
        alone = _run_requests(engine, Request("", prompt, sampling, cache_salt="again"))
        if not batched[0].prefill:
            return "differs", str(batched[0].error)
        scores = [*batched[0].prefill.prompt_logprobs, *(output.logprob for output in batched)]
        tokens = prompt + [output.token or 0 for output in batched]
        expected = expected_logprobs(reference, tokens)
    actual = torch.tensor([score.logprob if score else torch.nan for score in scores])
    distance = float((actual - expected).abs().max())
    if [output.logprob for output in batched] != [output.logprob for output in alone]:
        return "differs", "its bits depend on its batch"
    if not (distance <= TOLERANCE or distance <= 3 * _float32_error(reference, tokens)):
        return "differs", f"a logprob is {distance:.2g} off"
    verdict: Verdict = "native" if engine.model_config.spec.is_native else "transformers"
    return verdict, f"{distance:.1g}"


def _run_requests(engine: Engine, *requests: Request) -> list[TokenOutput]:
    """Runs the requests together, and returns the outputs of the last one."""
    outputs = []
    for request in requests:
        engine.add_request(request)
    while engine.has_work:
        outputs += engine.step()
    return [output for output in outputs if output.id == requests[-1].id]


def main() -> None:
    """Prints a verdict for each model type as it is checked, and exits with status 1 if any differs."""
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.architectures", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="default: all")
    counts = Counter[Verdict]()
    for model_type in parser.parse_args().kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = check_architecture(model_type)
        counts[verdict] += 1
        print(f"{model_type}: {verdict} ({detail})", flush=True)
    print(f"transformers {transformers.__version__}: " + ", ".join(f"{n} {v}" for v, n in counts.most_common()))
    sys.exit(counts["differs"] > 0)


if __name__ == "__main__":
    main()
