"""How a replica's ranks are arranged.

A *lane* is one data-parallel copy of attention, with its own requests and cache. Each lane has a *part*
for each tensor-parallel rank in each pipeline *stage*. The last stage comes first in rank order: it has
the logits, so its first part leads the lane, and nothing need travel back up the pipeline.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError

MAX_RANKS = 1024


class Seat(NamedTuple):
    stage: int
    lane: int
    part: int


@dataclass(frozen=True)
class Layout:
    stages: int = 1
    lanes: int = 1
    parts: int = 1
    expert_parallel: bool = False
    redundant_experts: int = 0

    @property
    def size(self) -> int:
        return self.stages * self.lanes * self.parts

    @property
    def expert_ranks(self) -> int:
        """How many ranks share out a layer's experts: all of its stage, or none."""
        return self.lanes * self.parts if self.expert_parallel else 1

    @property
    def numerics(self) -> str:
        """Stages and lanes change no bit."""
        return "" if self.parts == 1 else f"/tp{self.parts}{'-ep' * self.expert_parallel}"

    def seat(self, rank: int) -> Seat:
        from_last, within = divmod(rank, self.lanes * self.parts)
        return Seat(self.stages - 1 - from_last, *divmod(within, self.parts))

    def leads(self, rank: int) -> bool:
        return rank < self.lanes * self.parts and rank % self.parts == 0

    def teams(self, *varying: str) -> list[list[int]]:
        """The ranks, in sets whose seats differ only in the named fields."""
        teams: dict[Seat, list[int]] = {}
        for rank in range(self.size):
            teams.setdefault(self.seat(rank)._replace(**dict.fromkeys(varying, 0)), []).append(rank)
        return list(teams.values())


def read_layout(config: EngineConfig) -> Layout:
    layout = Layout(
        stages=config.pipeline_parallel_size,
        lanes=config.data_parallel_size,
        parts=config.tensor_parallel_size,
        expert_parallel=config.enable_expert_parallel,
        redundant_experts=config.redundant_experts,
    )
    if layout.size > MAX_RANKS:
        raise StartupError(f"a replica may have up to {MAX_RANKS} ranks, and this layout has {layout.size}")
    if layout.lanes > 1 and not layout.expert_parallel:
        raise StartupError(
            "--data-parallel-size needs --enable-expert-parallel; for copies that share nothing, use --replicas"
        )
    asked = {
        "--redundant-experts": config.redundant_experts,
        "--enable-dbo": config.enable_dbo,
        "--all2all-backend": config.all2all_backend != "auto",
    }
    for flag, given in asked.items():
        if given and layout.expert_ranks == 1:
            raise StartupError(
                f"{flag} needs --enable-expert-parallel, and a --tensor-parallel-size or --data-parallel-size above 1"
            )
    if layout.stages > 1 and config.async_scheduling:
        raise StartupError("--async-scheduling cannot be used with pipeline stages, which overlap steps already")
    return layout
