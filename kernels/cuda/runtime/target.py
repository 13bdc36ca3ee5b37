"""What the kernels need to know of the GPU that they run on."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class GpuTarget:
    name: str  # part of the numerics
    capability: int  # 90 for compute capability 9.0
    shared_memory_bytes: int  # the most bytes for one program
    num_sms: int
    has_pdl: bool  # it has programmatic dependent launch; see `pdl.py`

    @property
    def has_tuned_tiles(self) -> bool:
        """Whether this is the chip of the H100 and the H200, which the tables of tiles were measured on."""
        return (self.capability, self.num_sms) == (H200.capability, H200.num_sms)


H200 = GpuTarget("sm_90", 90, 227 << 10, 132, has_pdl=True)
INTERPRETER = replace(H200, name="interpreter", has_pdl=False)
