"""Checks a block indexer against the limits of the kernels, which are the same on every device."""

from shoal.configs.errors import StartupError
from shoal.kernels.interface.shapes import BlockSelection

_MAX_HEAD_SIZE = 256  # repeated in kernels/cpu/csrc/attention/block_attention.h
_MAX_BLOCK_SIZE = 128  # the GPU scores a block in one tile
_PAGE_SIZE = 16


def check_block_indexer(selection: BlockSelection) -> None:
    """Raises StartupError for an indexer that the kernels cannot run."""
    if not selection.rotary_dim <= selection.size <= _MAX_HEAD_SIZE:
        raise StartupError(
            f"an index head must hold the {selection.rotary_dim} channels that RoPE rotates, and at most "
            f"{_MAX_HEAD_SIZE}; config.json gives it {selection.size}"
        )
    if selection.block_size > _MAX_BLOCK_SIZE:
        raise StartupError(f"an indexer's blocks may have up to {_MAX_BLOCK_SIZE} keys, not {selection.block_size}")
    if selection.pools_keys and _PAGE_SIZE % selection.block_size:
        raise StartupError(
            f"a block of pooled keys must divide a page of {_PAGE_SIZE}, and {selection.block_size} does not"
        )
