"""GRPO with TRL: SmolLM2-135M learns to answer sums with the bare number. Rollouts come from Shoal, which gets
the new weights before each step.

    pip install '.[grpo]'
    shoal serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python examples/grpo.py

In one run on two Zen 3 cores, the mean reward of each five steps was 0.47, 0.64, 0.69, 0.66, 0.53, 0.74, 0.89 and
0.93.
"""

import argparse
import random
import tempfile
from statistics import fmean

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import shoal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 5


class MixedPrecision(TrainerCallback):
    """The model computes with its matrices rounded to bfloat16, as Shoal serves them, while the optimizer moves
    float32 copies. `bf16=True` has that effect too, but is very slow on a CPU without bfloat16 instructions.

    Most steps are too small to change a rounded weight, so a model that used them at once would soon be another
    policy than the one that makes its rollouts.
    """

    def on_train_begin(self, *_, model, **__):
        self.masters = {weight: weight.detach().clone() for weight in model.parameters() if weight.dim() > 1}

    def on_pre_optimizer_step(self, *_, **__):
        for weight, master in self.masters.items():
            weight.detach().copy_(master)

    def on_optimizer_step(self, *_, **__):
        for weight, master in self.masters.items():
            weight.detach().copy_(master.copy_(weight.detach()).bfloat16())


def sums(count):
    """Returns a data set of addition prompts and their answers."""
    draw = random.Random(0).randrange
    pairs = [(draw(20), draw(20)) for _ in range(count)]
    return Dataset.from_list([{"prompt": f"Q: 2 + 2\nA: 4\nQ: {a} + {b}\nA:", "answer": str(a + b)} for a, b in pairs])


def correct(completions, answer, **_):
    """Rewards each completion with 1 if it is exactly the answer, and otherwise with 0."""
    return [float(text.strip() == expected) for text, expected in zip(completions, answer, strict=True)]


@torch.no_grad()
def logprob_gap(model, rollouts):
    """Returns the mean distance, over all their tokens, between the rollouts' logprobs and the trainer's."""
    sequences = [torch.tensor(rollout.prompt_token_ids + rollout.token_ids) for rollout in rollouts]
    logits = model(torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(model.device)).logits
    gaps = []
    for rollout, sequence_logits in zip(rollouts, logits, strict=True):
        logprobs = sequence_logits[len(rollout.prompt_token_ids) - 1 :][: len(rollout.token_ids)].log_softmax(-1)
        gaps += [abs(logprobs[i, token].item() - rollout.logprobs[i]) for i, token in enumerate(rollout.token_ids)]
    return fmean(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    client = shoal.Client(options.url)

    def roll_out(prompts, trainer):
        """Pushes the trainer's weights, and samples one rollout per prompt. TRL has repeated each for its group."""
        step = trainer.state.global_step
        update = client.update_weights(trainer.model, version=step, delta=True)
        rollouts = client.generate(prompts, max_tokens=MAX_TOKENS, stop="\n", seed=step * len(prompts))
        print(
            f"step {step}: pushed {update.bytes_sent / 1e6:.1f} of {update.tensor_bytes / 1e6:.1f} MB "
            f"in {update.seconds:.1f} s; logprob gap {logprob_gap(trainer.model, rollouts):.3f}",
            flush=True,
        )
        return {
            "prompt_ids": [rollout.prompt_token_ids for rollout in rollouts],
            "completion_ids": [rollout.token_ids for rollout in rollouts],
            "logprobs": [rollout.logprobs for rollout in rollouts],
        }

    with client, tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            activation_checkpointing=False,
            max_steps=options.steps,
            learning_rate=3e-5,
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=MAX_TOKENS,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            MODEL, correct, config, sums(4 * options.steps), callbacks=[MixedPrecision()], rollout_func=roll_out
        )
        trainer.train()
        client.update_weights(trainer.model, version=options.steps, delta=True)
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(
        "mean reward, five steps at a time:", *(f"{fmean(rewards[i : i + 5]):.2f}" for i in range(0, len(rewards), 5))
    )


if __name__ == "__main__":
    main()
