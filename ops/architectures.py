"""Tries every causal architecture of the installed transformers at a small size, and holds those that start to it."""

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

Verdict = Literal["native", "hosted", "refused", "differs", "not built"]

VOCAB_SIZE, PROMPT_TOKENS, TOLERANCE = 320, 90, 1e-3

_MOST_WEIGHTS = 60e6
# Each value replaces a config's own, under any of those keys. Windows are a fraction of the prompt.
_SMALL = {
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
_SIZES = {key: size for keys, size in _SMALL.items() for key in keys.split()}
_OFTEN_NONE = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")


def small_config(usual: Any, filled: bool) -> Any:
    """Of the same class, with its first two layers and its last two. If `filled`, sizes that are None get values."""
    values, depth = usual.to_dict(), getattr(usual, "num_hidden_layers", None)
    parts = {
        key: small_config(own, filled) for key in usual.sub_configs if (own := getattr(usual, key, None)) is not None
    }
    sizes = {key: _SIZES[key] for key, value in values.items() if key in _SIZES and type(value) is int}
    sizes |= {key: _SIZES[key] for key in _OFTEN_NONE if filled and values.get(key, 0) is None}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = _SIZES["num_attention_heads"]
    ids = {key: 1 + nth for nth, (key, value) in enumerate(values.items()) if "token_id" in key and value}
    lists = {key: own[:2] + own[-2:] for key, own in values.items() if isinstance(own, list) and len(own) == depth}
    decoder = {"is_decoder": True} if "is_decoder" in values else {}
    changes = sizes | ids | decoder | {key: own.to_dict() for key, own in parts.items()} | lists
    return type(usual)(**copy.deepcopy(changes))


def build_checkpoint(kind: str, folder: Path, filled: bool = False) -> Any:
    """Saves a seeded model with random biases and norm weights too, and gives it as transformers loads that."""
    config, automatic = small_config(transformers.AutoConfig.for_model(kind), filled), transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (
            count := automatic.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
        ) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = automatic.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if weight.dim() == 1 and name.endswith("weight") else 0.0, 0.1)
    model.save_pretrained(folder)
    Tokenizer(WordLevel({str(i): i for i in range(VOCAB_SIZE)}, "0")).save(str(folder / "tokenizer.json"))
    model = automatic.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager").eval()
    expected_logprobs(model, [*range(9)])
    return model


def expected_logprobs(model: Any, tokens: list[int]) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1, :VOCAB_SIZE]
    return logits.log_softmax(1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def _own_error(model: Any, tokens: list[int]) -> float:
    """Of float32, which a model with random weights may magnify."""
    return float((expected_logprobs(model, tokens) - expected_logprobs(model.double(), tokens)).abs().max())


def check_architecture(kind: str) -> tuple[Verdict, str]:
    """A prompt is scored and continued in chunks beside another. Alone, it must then give the same bits."""
    prompt = random.Random(0).choices(range(100, VOCAB_SIZE), k=PROMPT_TOKENS)
    with tempfile.TemporaryDirectory() as folder, silence_transformers():
        try:
            try:
                oracle = build_checkpoint(kind, Path(folder))
            except Exception:
                oracle = build_checkpoint(kind, Path(folder), filled=True)
        except Exception as error:
            return "not built", f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        try:
            engine = Engine(EngineConfig(model=folder, kv_cache_memory_bytes=256 << 20, max_num_batched_tokens=37))
        except StartupError as refusal:
            return "refused", str(refusal).removeprefix(f"model type {kind!r} cannot be served: ")
        sampling = SamplingParams(max_tokens=8, logprobs=0, prompt_logprobs=0)
        crowded = _outputs(engine, Request("other", prompt[:11][::-1], sampling), Request("", prompt, sampling))
        alone = _outputs(engine, Request("", prompt, sampling, cache_salt="again"))
        if not crowded[0].prefill:
            return "differs", str(crowded[0].error)
        scores = [*crowded[0].prefill.prompt_logprobs, *(output.logprob for output in crowded)]
        expected = expected_logprobs(oracle, tokens := prompt + [output.token or 0 for output in crowded])
    distance = float((torch.tensor([score.logprob if score else torch.nan for score in scores]) - expected).abs().max())
    if [output.logprob for output in crowded] != [output.logprob for output in alone]:
        return "differs", "its bits depend on its batch"
    if not (distance <= TOLERANCE or distance <= 3 * _own_error(oracle, tokens)):
        return "differs", f"a logprob is {distance:.2g} off"
    return "hosted" if engine.model_config.spec.num_transformers_params else "native", f"{distance:.1g}"


def _outputs(engine: Engine, *requests: Request) -> list[TokenOutput]:
    """Of the last."""
    outputs = []
    for request in requests:
        engine.add_request(request)
    while engine.has_work:
        outputs += engine.step()
    return [output for output in outputs if output.id == requests[-1].id]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shoal.ops.architectures", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="default: all")
    counts = Counter[Verdict]()
    for kind in parser.parse_args().kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = check_architecture(kind)
        counts[verdict] += 1
        print(f"{kind:28} {verdict:10} {detail}", flush=True)
    print(f"transformers {transformers.__version__}: " + ", ".join(f"{n} {v}" for v, n in counts.most_common()))
    sys.exit(counts["differs"] > 0)


if __name__ == "__main__":
    main()
