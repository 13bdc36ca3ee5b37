"""Describes the GPU that kernels are compiled for."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class GpuTarget:
    """The properties of a GPU that decide how kernels are tiled and launched."""

    name: str  # part of the numerics
    capability: int  # 90 for compute capability 9.0
    shared_memory_bytes: int  # the most that one program may use
    num_sms: int
    has_pdl: bool  # whether it has programmatic dependent launch; see `pdl.py`

    @property
    def has_fp8(self) -> bool:
        """Returns whether its tensor cores multiply FP8, as Ada's and later ones do."""
        return self.capability >= 89

    @property
    def has_tuned_tiles(self) -> bool:
        """Returns whether this is the chip of the H100 and the H200, on which the tables of tiles were measured."""
        return (self.capability, self.num_sms) == (H200.capability, H200.num_sms)


H200 = GpuTarget("sm_90", 90, 227 << 10, 132, has_pdl=True)
INTERPRETER = replace(H200, name="interpreter", has_pdl=False)
