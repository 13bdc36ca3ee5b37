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


class RankCoords(NamedTuple):
    pp_rank: int
    dp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class ParallelLayout:
    pp_size: int = 1
    dp_size: int = 1
    tp_size: int = 1
    expert_parallel: bool = False
    redundant_experts: int = 0

    @property
    def world_size(self) -> int:
        return self.pp_size * self.dp_size * self.tp_size

    @property
    def ep_size(self) -> int:
        """How many ranks share out a layer's experts: all of its stage, or none."""
        return self.dp_size * self.tp_size if self.expert_parallel else 1

    @property
    def numerics_suffix(self) -> str:
        """Stages and lanes change no bit."""
        return "" if self.tp_size == 1 else f"/tp{self.tp_size}{'-ep' * self.expert_parallel}"

    def coords(self, rank: int) -> RankCoords:
        from_last, within = divmod(rank, self.dp_size * self.tp_size)
        return RankCoords(self.pp_size - 1 - from_last, *divmod(within, self.tp_size))

    def is_leader(self, rank: int) -> bool:
        return rank < self.dp_size * self.tp_size and rank % self.tp_size == 0

    def rank_groups(self, *varying: str) -> list[list[int]]:
        """The ranks, in sets whose seats differ only in the named fields."""
        teams: dict[RankCoords, list[int]] = {}
        for rank in range(self.world_size):
            teams.setdefault(self.coords(rank)._replace(**dict.fromkeys(varying, 0)), []).append(rank)
        return list(teams.values())


def read_parallel_layout(config: EngineConfig) -> ParallelLayout:
    layout = ParallelLayout(
        pp_size=config.pipeline_parallel_size,
        dp_size=config.data_parallel_size,
        tp_size=config.tensor_parallel_size,
        expert_parallel=config.enable_expert_parallel,
        redundant_experts=config.redundant_experts,
    )
    if layout.world_size > MAX_RANKS:
        raise StartupError(f"a replica may have up to {MAX_RANKS} ranks, and this layout has {layout.world_size}")
    if layout.dp_size > 1 and not layout.expert_parallel:
        raise StartupError(
            "--data-parallel-size needs --enable-expert-parallel; for copies that share nothing, use --replicas"
        )
    asked = {
        "--redundant-experts": config.redundant_experts,
        "--enable-dbo": config.enable_dbo,
        "--all2all-backend": config.all2all_backend != "auto",
    }
    for flag, given in asked.items():
        if given and layout.ep_size == 1:
            raise StartupError(
                f"{flag} needs --enable-expert-parallel, and a --tensor-parallel-size or --data-parallel-size above 1"
            )
    if layout.pp_size > 1 and config.async_scheduling:
        raise StartupError("--async-scheduling cannot be used with pipeline stages, which overlap steps already")
    return layout
