"""A device on which a model costs nothing, so that a benchmark sees only the host's work.

It runs the host side of the CUDA backend: overlapped steps, padding to a graph's size and the planning of attention.
It launches no kernel and replays no graph. The tokens that it samples are those of a real text.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from shoal.configs.engine import EngineConfig
from shoal.kernels.backend import ModelTraits
from shoal.kernels.cuda.backend import TritonBackend
from shoal.kernels.devices import ENTRY_POINT_GROUP, Device
from shoal.kernels.interface.dense import Matrix
from shoal.kernels.replay import GraphRecorder

DEVICE_NAME = "costless"
STEP_MS_ENV_VAR = "SHOAL_COSTLESS_STEP_MS"

_NUM_LOGITS = 64  # logits per sequence; few, since what torch does with them would be a GPU's work
_WIDEST_LAYER = 1024  # in outputs. A wider product is the model's head


def prose_tokens(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens of Python's language reference, a long English text that every installation has."""
    words = " ".join(topics.values()).split()
    return list(tokenizer.encode(" ".join(words), add_special_tokens=False).ids)


def register_plugin(folder: Path) -> None:
    """Offers this device as a plug-in to the processes that have `folder` on their `PYTHONPATH`."""
    package = folder / f"shoal_{DEVICE_NAME}-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: shoal-{DEVICE_NAME}\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\n{DEVICE_NAME} = {__name__}:DEVICE\n")


class CostlessBackend(TritonBackend):
    """The CUDA backend with every kernel launch left out.

    Each step takes `step_seconds` of simulated device time, which the host sleeps through if it has nothing to
    do.
    """

    def __init__(self, dtype: torch.dtype, text: list[int], sequences: int, step_seconds: float) -> None:
        super().__init__(dtype, "cpu", invariant=True, launch=lambda *arguments, **options: None)
        self._step_seconds = step_seconds
        self._busy_until = 0.0
        self._logits = torch.zeros(sequences, _NUM_LOGITS)
        self._logprobs = -10 * torch.rand(sequences, _NUM_LOGITS + 1)
        # Each position in the batch gets consecutive tokens from its own part of the text.
        whole_parts = text[: len(text) - len(text) % sequences]
        self._parts = torch.tensor(whole_parts, dtype=torch.int32).view(sequences, -1)
        self._columns: Iterator[Tensor] = itertools.cycle(self._parts.T.contiguous())

    def new_recorder(self) -> GraphRecorder:
        return lambda work: lambda: self._logits

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Does a product's host work. For the model's head it returns the narrow logits, as a replayed graph does."""
        product = super().linear(x, matrix)
        return self._logits[: len(x)] if matrix.outputs > _WIDEST_LAYER else product

    def resolve_pending_tokens(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        return super().resolve_pending_tokens(tokens, sampled).zero_()

    def sample(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """Books one step of device time, and returns the next token of each sequence's part of the text."""
        super().sample(logits, settings, keys)
        self._busy_until = max(self._busy_until, time.monotonic()) + self._step_seconds
        return next(self._columns)[: len(logits)]

    def compute_logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        super().compute_logprobs(logits, tokens, alternatives)
        return self._logprobs[: len(logits), : 1 + alternatives], self._parts[: len(logits), : 1 + alternatives]

    def download(self, tensor: Tensor) -> Callable[[], list[Any]]:
        """Returns a function that sleeps until the simulated step ends, and then gives the tensor's values."""
        done = self._busy_until

        def wait() -> list[Any]:
            if done > time.monotonic():
                time.sleep(max(0.0, done - time.monotonic()))
            return tensor.tolist()

        return wait


def _open_backend(config: EngineConfig, model: ModelTraits) -> CostlessBackend:
    torch.set_num_threads(1)  # a pool's threads would spin after each operation
    text = prose_tokens(Tokenizer.from_file(str(Path(config.model, "tokenizer.json"))))
    return CostlessBackend(model.dtype, text, config.max_num_seqs, float(os.environ[STEP_MS_ENV_VAR]) / 1000)


DEVICE = Device(_open_backend)
