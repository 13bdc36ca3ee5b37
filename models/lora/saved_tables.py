"""Handles the embedding and the head that PEFT may save whole beside an adapter's factors.

Under `modules_to_save` such a table has been trained. Its difference from the model's is then served as a LoRA update
of full rank, whose other factor is the identity. Otherwise it must be a copy of the model's.
"""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import PAD_MULTIPLE
from shoal.models.config import ModelConfig
from shoal.models.loading.headers import MappedFiles, TensorHeader, as_floats
from shoal.models.loading.names import LM_HEAD_WEIGHT, list_weight_targets
from shoal.models.quantization.tensors import QuantizedHeader

_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")  # as PEFT has them in memory
_ROWS_PER_CHUNK = 4096


@dataclass(frozen=True)
class TrainedTable:
    """An embedding or a head [vocabulary, hidden size] that an adapter replaces."""

    module: str  # the name under which its factors are stored
    trained: TensorHeader
    base: TensorHeader

    @property
    def _rank(self) -> int:
        hidden_size = self.base.shape[1]
        return hidden_size + -hidden_size % PAD_MULTIPLE

    @property
    def num_params(self) -> int:
        """Returns the size of its two factors."""
        return self._rank * sum(self.base.shape)

    def add_factors(self, factors: dict[str, NDArray[np.float32]]) -> None:
        """Adds its A and B to an adapter's `factors`."""
        if f"{self.module}.A" in factors:
            raise StartupError(f"the adapter has {self.module} both as LoRA factors and trained whole")
        vocab_size, hidden_size = self.base.shape
        difference = np.zeros((vocab_size, self._rank), np.float32)
        for rows in _row_chunks(self.base):
            difference[rows, :hidden_size] = _read_rows(self.trained, rows) - _read_rows(self.base, rows)
        if not np.isfinite(difference).all():
            raise StartupError(f"the adapter's {self.module} holds NaN or infinity")
        identity = np.eye(self._rank, hidden_size, dtype=np.float32)
        is_head = f"{self.module}.weight" == LM_HEAD_WEIGHT
        factors[f"{self.module}.A"] = identity if is_head else difference.T
        factors[f"{self.module}.B"] = difference if is_head else identity.T


def find_trained_tables(
    tensors: dict[str, TensorHeader], has_trained_modules: bool, model_config: ModelConfig
) -> list[TrainedTable]:
    """Returns the tables that differ from the model's, among an adapter's `tensors` that are no LoRA factors.

    Raises StartupError for any other tensor, and for a table that differs though the config lists no trained module.
    """
    targets = list_weight_targets(model_config)
    tables = {}
    for wrapped_name, header in tensors.items():
        name = _WRAPPERS.sub("", wrapped_name)
        stored_name = targets[name].parts[0] if name in targets else None
        if stored_name not in (model_config.spec.embedding_name, LM_HEAD_WEIGHT):
            raise StartupError(
                f"the adapter's tensor {name} is no factor of a plain LoRA, and only the embedding and the head may be "
                "trained whole"
            )
        base = model_config.headers[stored_name]
        if header.shape != base.shape:
            raise StartupError(
                f"the adapter's {name} has shape {list(header.shape)}, and the model's {list(base.shape)}"
            )
        if not has_trained_modules or ".base_layer." in wrapped_name:
            _check_is_copy(name, header, base, model_config)
        elif isinstance(base, QuantizedHeader) or model_config.spec.pooler:
            raise StartupError(f"{name} cannot be trained whole if it is quantized, or if the model makes vectors")
        elif not _are_close(header, base, rtol=0):
            # A tied head is adapted apart from the embedding.
            module = (name if name == LM_HEAD_WEIGHT else stored_name).removesuffix(".weight")
            tables[module] = TrainedTable(module, header, base)
    return list(tables.values())


def _check_is_copy(name: str, header: TensorHeader, base: TensorHeader, model_config: ModelConfig) -> None:
    # A trainer may have changed the model's weights since, or quantization may have rounded them.
    if model_config.weights_hash or isinstance(base, QuantizedHeader):
        return
    if not _are_close(header, base, rtol=2**-7):  # either may have been rounded
        raise StartupError(
            f"the adapter's {name} differs from the model's, and is not among its modules_to_save; "
            "if it was not trained, save the adapter with save_embedding_layers=False"
        )


def _are_close(first: TensorHeader, second: TensorHeader, rtol: float) -> bool:
    return all(
        np.allclose(_read_rows(first, rows), _read_rows(second, rows), rtol, atol=1e-7) for rows in _row_chunks(first)
    )


def _row_chunks(header: TensorHeader) -> list[slice]:
    return [slice(start, start + _ROWS_PER_CHUNK) for start in range(0, header.shape[0], _ROWS_PER_CHUNK)]


def _read_rows(header: TensorHeader, rows: slice) -> NDArray[np.float32]:
    return as_floats(MappedFiles().raw_bits(header)[rows], header.dtype)
