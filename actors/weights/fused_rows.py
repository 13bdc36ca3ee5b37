"""Joins tensors that a trainer holds apart and the checkpoint holds as one, such as a vision tower's QKV matrices."""

from collections.abc import Mapping

import numpy as np

from shoal.configs.errors import RefusedError
from shoal.models.loading.headers import ITEM_BYTES, MappedFiles, RawBits, TensorHeader
from shoal.models.loading.names import WeightTarget


def fuse_rows(
    name: str,
    parts: Mapping[str, TensorHeader],
    earlier: TensorHeader | None,
    targets: Mapping[str, WeightTarget],
    files: MappedFiles,
) -> RawBits:
    """Returns the checkpoint's tensor `name` with the rows of `parts`, and its `earlier` version's elsewhere."""
    dtype, *other_dtypes = {header.dtype for header in parts.values()}
    if other_dtypes:
        raise RefusedError(f"the parts of {name} differ in type")
    fused = np.empty(targets[name].shape, f"<u{ITEM_BYTES[dtype]}")
    if sum(header.shape[0] for header in parts.values()) < len(fused):
        if not earlier or earlier.dtype != dtype:
            raise RefusedError(f"{min(parts)} must come together with the other parts of {name}")
        fused[:] = files.raw_bits(earlier)
    for part_name, header in parts.items():
        fused[list(targets[part_name].rows)] = files.raw_bits(header)
    return fused
