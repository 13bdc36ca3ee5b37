"""How a replica's ranks are arranged.

A replica has one engine for each data-parallel rank: a copy of attention with its own requests and KV cache. An engine
has one rank for each tensor-parallel shard in each pipeline stage. The last stage comes first in rank order. It has the
logits, so its first rank leads the engine, and nothing needs to travel back up the pipeline.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError

MAX_RANKS = 1024


class RankCoords(NamedTuple):
    """A rank's position along the pipeline-, data- and tensor-parallel dimensions."""

    pp_rank: int
    dp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class ParallelLayout:
    """The sizes of a replica's parallel dimensions, and the mapping from ranks to coordinates."""

    pp_size: int = 1
    dp_size: int = 1
    tp_size: int = 1
    expert_parallel: bool = False
    redundant_experts: int = 0

    @property
    def world_size(self) -> int:
        """The number of ranks in the replica."""
        return self.pp_size * self.dp_size * self.tp_size

    @property
    def ep_size(self) -> int:
        """The number of ranks that a layer's experts are divided among: the whole stage, or 1."""
        return self.dp_size * self.tp_size if self.expert_parallel else 1

    @property
    def numerics_suffix(self) -> str:
        """The layout's part of the numerics name. Pipeline and data parallelism change no bit, so they are left out."""
        if self.tp_size == 1:
            return ""
        return f"/tp{self.tp_size}-ep" if self.expert_parallel else f"/tp{self.tp_size}"

    def coords(self, rank: int) -> RankCoords:
        """Returns a rank's coordinates."""
        stages_from_last, rank_in_stage = divmod(rank, self.dp_size * self.tp_size)
        return RankCoords(self.pp_size - 1 - stages_from_last, *divmod(rank_in_stage, self.tp_size))

    def is_leader(self, rank: int) -> bool:
        """Returns whether the rank leads an engine: it is tensor-parallel rank 0 of the last stage."""
        return rank < self.dp_size * self.tp_size and rank % self.tp_size == 0

    def rank_groups(self, *varying: str) -> list[list[int]]:
        """Returns the ranks, in groups whose coordinates differ only in the named fields of `RankCoords`."""
        groups: dict[RankCoords, list[int]] = {}
        for rank in range(self.world_size):
            fixed_coords = self.coords(rank)._replace(**dict.fromkeys(varying, 0))
            groups.setdefault(fixed_coords, []).append(rank)
        return list(groups.values())


def read_parallel_layout(config: EngineConfig) -> ParallelLayout:
    """Returns the layout that the flags ask for. Raises StartupError if they do not fit together."""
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
    expert_parallel_flags = {
        "--redundant-experts": config.redundant_experts,
        "--enable-dbo": config.enable_dbo,
        "--all2all-backend": config.all2all_backend != "auto",
    }
    for flag, given in expert_parallel_flags.items():
        if given and layout.ep_size == 1:
            raise StartupError(
                f"{flag} needs --enable-expert-parallel, and a --tensor-parallel-size or --data-parallel-size above 1"
            )
    if layout.pp_size > 1 and config.async_scheduling:
        raise StartupError("--async-scheduling cannot be used with pipeline stages, which overlap steps already")
    return layout
