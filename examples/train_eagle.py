"""Trains a small EAGLE-3 head on a model's own answers, and saves it as such heads are published.

    python examples/train_eagle.py /tmp/head
    shoal serve HuggingFaceTB/SmolLM2-135M-Instruct --speculative /tmp/head

It needs the `transformers` extra. A head for real use wants a thousand times the text.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

import shoal

FORMS = ["Explain {}.", "Write a short story about {}.", "Give three facts about {}.", "Why should I care about {}?"]
TOPICS = """rain volcanoes chess gravity libraries bees electricity coffee sleep the_moon rivers trains music bread maps
vaccines whales money deserts photography democracy recycling bridges clocks computers gardens exercise languages stars
painting oceans friendship"""
HELD_OUT = ["glaciers", "telescopes", "owls", "tea"]


class Layer(nn.Module):
    """Llama's, but its attention reads the next token's embedding beside the stream."""

    def __init__(self, config: transformers.LlamaConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = llama.LlamaAttention(config, 0), llama.LlamaMLP(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(2 * config.hidden_size, outputs, bias=False))
        norms = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(3))
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = norms

    def forward(self, embedded: Tensor, hidden: Tensor, turning: tuple[Tensor, Tensor]) -> Tensor:
        both = torch.cat([self.input_layernorm(embedded), self.hidden_norm(hidden)], -1)
        hidden = hidden + self.self_attn(both, turning, None)[0]
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Head(nn.Module):
    def __init__(self, config: transformers.LlamaConfig, known: Tensor) -> None:
        """It guesses only the `known` tokens."""
        super().__init__()
        width, self.rope = config.hidden_size, llama.LlamaRotaryEmbedding(config)
        self.fc, self.midlayer = nn.Linear(3 * width, width, bias=False), Layer(config)
        self.norm, self.lm_head = nn.RMSNorm(width, config.rms_norm_eps), nn.Linear(width, len(known), bias=False)
        self.register_buffer("d2t", known - torch.arange(len(known)))
        self.register_buffer("t2d", torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, known, True))

    def forward(self, features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """From each position's feature and the token after it, to the next feature and its logits."""
        hidden = self.midlayer(embedded, features, self.rope(features, torch.arange(features.shape[1])[None]))
        return hidden, self.lm_head(self.norm(hidden))


def head_config(target: transformers.PreTrainedConfig, known: int) -> transformers.LlamaConfig:
    same = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    shape = {key: getattr(target, key) for key in (*same, "max_position_embeddings")}
    own = {"num_hidden_layers": 1, "draft_vocab_size": known, "architectures": ["LlamaForCausalLMEagle3"]}
    return transformers.LlamaConfig(**shape, **own, attn_implementation="sdpa")


def tapped(streams: tuple[Tensor, ...]) -> Tensor:
    depth = len(streams) - 1
    return torch.cat([streams[index] for index in (2, depth // 2, depth - 3)], -1)


def save(head: nn.Module, config: transformers.LlamaConfig, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(head.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config.to_dict(), indent=2))


def chats(topics: list[str]) -> list[list[dict[str, str]]]:
    questions = (form.format(topic.replace("_", " ")) for topic, form in itertools.product(topics, FORMS))
    return [[{"role": "user", "content": question}] for question in questions]


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small EAGLE-3 head.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    torch.manual_seed(0), random.seed(0)

    writer = shoal.LLM(options.model, quantization="int8")
    answers = writer.chat(chats(TOPICS.split()), n=2, max_tokens=160, temperature=0.7, seed=0)
    texts = [torch.tensor([answer.prompt_token_ids + answer.token_ids]) for answer in answers]
    print(f"{sum(text.numel() for text in texts)} tokens to learn from")

    target = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    known, embed = torch.cat(texts, 1).unique(), target.get_input_embeddings()
    scoring, lessons = target.get_output_embeddings().weight[known], []
    for text in texts:
        run = target.base_model(text, output_hidden_states=True)
        lessons.append((tapped(run.hidden_states), embed(text), run.last_hidden_state))
    # The streams differ in size by orders of magnitude, so it learns on scaled ones.
    sizes = torch.cat([streams[0, 1:] for streams, _, _ in lessons[:32]]).square().mean(0).sqrt()

    head = Head(config := head_config(target.config, len(known)), known)
    head.lm_head.weight.data.copy_(scoring), head.norm.weight.data.copy_(target.base_model.norm.weight)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, total_steps=options.epochs * len(lessons), pct_start=0.05
    )
    for epoch in range(options.epochs):
        total = 0.0
        for streams, embedded, last in random.sample(lessons, len(lessons)):
            features, wanted, loss = head.fc(streams / sizes), (last @ scoring.T).softmax(-1), 0
            for ahead in (1, 2):  # the second time from its own features, as when it guesses on
                features, logits = head(features[:, :-1], embedded[:, ahead:])
                loss = loss + nn.functional.cross_entropy(logits[0], wanted[0, ahead:])
            loss.backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
            total += loss.item() / 2
        print(f"epoch {epoch + 1}: loss {total / len(lessons):.2f}")
    head.fc.weight.data /= sizes
    save(head, config, options.folder)

    agreed = count = 0
    for answer in writer.chat(chats(HELD_OUT), max_tokens=160, temperature=0):
        text, first = torch.tensor([answer.prompt_token_ids + answer.token_ids]), len(answer.prompt_token_ids)
        streams = tapped(target.base_model(text, output_hidden_states=True).hidden_states)
        guesses = known[head(head.fc(streams[:, :-2]), embed(text[:, 1:-1]))[1][0].argmax(-1)]
        agreed, count = agreed + int((guesses == text[0, 2:])[first:].sum()), count + len(guesses[first:])
    print(f"on other topics, it guesses {agreed / count:.0%} of the next tokens")


if __name__ == "__main__":
    main()
