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
    """Llama's decoder layer, except that its attention reads the next token's embedding beside the hidden state."""

    def __init__(self, config: transformers.LlamaConfig) -> None:
        super().__init__()
        self.self_attn = llama.LlamaAttention(config, 0)
        self.mlp = llama.LlamaMLP(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(2 * config.hidden_size, outputs, bias=False))
        norms = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(3))
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = norms

    def forward(self, embedded: Tensor, hidden: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
        both = torch.cat([self.input_layernorm(embedded), self.hidden_norm(hidden)], -1)
        hidden = hidden + self.self_attn(both, rope, None)[0]
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Head(nn.Module):
    """An EAGLE-3 draft head of one layer. It drafts only the token ids in `draft_vocab`."""

    def __init__(self, config: transformers.LlamaConfig, draft_vocab: Tensor) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.rope = llama.LlamaRotaryEmbedding(config)
        self.fc = nn.Linear(3 * hidden_size, hidden_size, bias=False)
        self.midlayer = Layer(config)
        self.norm = nn.RMSNorm(hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden_size, len(draft_vocab), bias=False)
        self.register_buffer("d2t", draft_vocab - torch.arange(len(draft_vocab)))
        self.register_buffer("t2d", torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, draft_vocab, True))

    def forward(self, features: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Maps each position's feature and the embedding of the token after it to the next feature and its logits."""
        hidden = self.midlayer(embedded, features, self.rope(features, torch.arange(features.shape[1])[None]))
        return hidden, self.lm_head(self.norm(hidden))


def head_config(target: transformers.PreTrainedConfig, draft_vocab_size: int) -> transformers.LlamaConfig:
    """Returns the config of a head for the target model."""
    inherited = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    shape = {key: getattr(target, key) for key in (*inherited, "max_position_embeddings")}
    overrides = {
        "num_hidden_layers": 1,
        "draft_vocab_size": draft_vocab_size,
        "architectures": ["LlamaForCausalLMEagle3"],
    }
    return transformers.LlamaConfig(**shape, **overrides, attn_implementation="sdpa")


def concat_hidden_states(hidden_states: tuple[Tensor, ...]) -> Tensor:
    """Concatenates the hidden states of the three target layers that the head reads."""
    depth = len(hidden_states) - 1
    return torch.cat([hidden_states[index] for index in (2, depth // 2, depth - 3)], -1)


def save(head: nn.Module, config: transformers.LlamaConfig, folder: Path) -> None:
    """Saves the head in the published EAGLE-3 layout."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(head.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config.to_dict(), indent=2))


def chats(topics: list[str]) -> list[list[dict[str, str]]]:
    """Returns a one-message conversation for each topic in each form of question."""
    questions = (form.format(topic.replace("_", " ")) for topic, form in itertools.product(topics, FORMS))
    return [[{"role": "user", "content": question}] for question in questions]


def train_head(
    target: transformers.PreTrainedModel, texts: list[Tensor], draft_vocab: Tensor, head: Head, epochs: int
) -> None:
    """Trains the head to match the target's next-token distributions on the texts, each of shape [1, tokens]."""
    embed = target.get_input_embeddings()
    output_weights = target.get_output_embeddings().weight[draft_vocab]
    examples = []
    for text in texts:
        run = target.base_model(text, output_hidden_states=True)
        examples.append((concat_hidden_states(run.hidden_states), embed(text), run.last_hidden_state))
    # The layers' hidden states differ in size by orders of magnitude, so the head learns on scaled ones.
    scales = torch.cat([states[0, 1:] for states, _, _ in examples[:32]]).square().mean(0).sqrt()

    head.lm_head.weight.data.copy_(output_weights)
    head.norm.weight.data.copy_(target.base_model.norm.weight)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=epochs * len(examples), pct_start=0.05)
    for epoch in range(epochs):
        total = 0.0
        for states, embedded, last in random.sample(examples, len(examples)):
            features = head.fc(states / scales)
            target_probs = (last @ output_weights.T).softmax(-1)
            loss = 0
            for ahead in (1, 2):  # the second time from its own features, as when it drafts a second token
                features, logits = head(features[:, :-1], embedded[:, ahead:])
                loss = loss + nn.functional.cross_entropy(logits[0], target_probs[0, ahead:])
            loss.backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item() / 2
        print(f"epoch {epoch + 1}: loss {total / len(examples):.2f}")
    head.fc.weight.data /= scales


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small EAGLE-3 head.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)

    llm = shoal.LLM(options.model, quantization="int8")
    answers = llm.chat(chats(TOPICS.split()), n=2, max_tokens=160, temperature=0.7, seed=0)
    texts = [torch.tensor([answer.prompt_token_ids + answer.token_ids]) for answer in answers]
    print(f"{sum(text.numel() for text in texts)} tokens to learn from")

    target = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    draft_vocab = torch.cat(texts, 1).unique()
    config = head_config(target.config, len(draft_vocab))
    head = Head(config, draft_vocab)
    train_head(target, texts, draft_vocab, head, options.epochs)
    save(head, config, options.folder)

    embed = target.get_input_embeddings()
    agreed = count = 0
    for answer in llm.chat(chats(HELD_OUT), max_tokens=160, temperature=0):
        text = torch.tensor([answer.prompt_token_ids + answer.token_ids])
        prompt_length = len(answer.prompt_token_ids)
        states = concat_hidden_states(target.base_model(text, output_hidden_states=True).hidden_states)
        _, logits = head(head.fc(states[:, :-2]), embed(text[:, 1:-1]))
        draft_tokens = draft_vocab[logits[0].argmax(-1)]
        agreed += int((draft_tokens == text[0, 2:])[prompt_length:].sum())
        count += len(draft_tokens[prompt_length:])
    print(f"on other topics, it predicts {agreed / count:.0%} of the next tokens")


if __name__ == "__main__":
    main()
