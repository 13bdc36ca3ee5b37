"""Looking at the weights that a model serves. They are read from the store, which each rank checks as it loads."""

import hashlib
import math
from typing import Any

import numpy as np

from shoal.actors.controller.conductor import Conductor
from shoal.actors.weights.staging import Tensors
from shoal.api.buckets import checksum
from shoal.api.errors import quoted
from shoal.configs.errors import FleetError, RefusedError
from shoal.models.headers import Mapped
from shoal.models.names import list_targets
from shoal.models.quantized.packed import leading_floats
from shoal.models.quantized.schemes import as_matrices

MAX_PEEK = 2**22  # numbers


class Inspector:
    def __init__(self, conductor: Conductor) -> None:
        self._conductor, self._archive = conductor, conductor.archive
        self._snapshot: dict[str, str] | None = None
        self._reset: Tensors = {}

    async def peek(self, name: str, rows: int) -> Any:
        """The first of a tensor's rows."""
        target, tensors = list_targets(await self._conductor.card()).get(name), await self._tensors()
        if not target:
            raise RefusedError(f"the model has no tensor {quoted(name)}")
        if (count := min(rows, target.shape[0]) * math.prod(target.shape[1:])) > MAX_PEEK:
            raise RefusedError(f"that would be more than {MAX_PEEK} numbers; lower truncate_size")

        def read() -> Any:
            files, numbers = Mapped(), np.empty(0, np.float32)
            for header in map(tensors.__getitem__, target.parts):
                numbers = np.append(numbers, leading_floats(files, header, count - len(numbers)))
            return numbers.reshape(-1, *target.shape[1:]).tolist()

        return await self._archive.run(read)

    async def check(self, action: str) -> dict[str, Any]:
        """After `reset_tensors` the weights stay as they are, but `compare` wants each of them sent again."""
        tensors = await self._tensors()
        if action == "reset_tensors":
            self._reset = tensors
            return {"message": "Each tensor must now be sent again."}
        sums = await self._archive.run(_sum_values, tensors)
        if action == "checksum":
            whole = hashlib.sha256(repr(sorted(sums.items())).encode()).hexdigest()
            return {"message": "Success.", "ranks": [{"checksums": sums}], "per_engine_checksum": whole}
        if action == "snapshot":
            self._snapshot, self._reset = sums, {}
        elif self._snapshot is None:
            raise RefusedError("there is no snapshot to compare with")
        elif unsent := [name for name, header in self._reset.items() if tensors[name] == header]:
            raise RefusedError(f"{len(unsent)} tensors have not been sent since the reset, such as {min(unsent)}")
        elif changed := [name for name in sums if sums[name] != self._snapshot[name]]:
            raise RefusedError(f"{len(changed)} tensors differ from the snapshot, such as {min(changed)}")
        return {"message": "Success."}

    async def _tensors(self) -> Tensors:
        card = await self._conductor.card()
        if not (tensors := self._archive.tensors(self._archive.saved.current)):
            cause = self._archive.lost or "their checkpoint has been written over"
            raise FleetError(f"the weights cannot be read: {cause}")
        return await self._archive.run(as_matrices, card.scheme, tensors)


def _sum_values(tensors: Tensors) -> dict[str, str]:
    """Whatever type they are stored in."""
    files = Mapped()
    return {name: checksum(leading_floats(files, h, h.count).view(np.uint32)) for name, h in tensors.items()}
