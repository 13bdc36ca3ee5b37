"""One rank's connections to the rest of its replica."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch import distributed as dist

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_parallel_layout
from shoal.engine.distributed.channel import BroadcastChannel, connect_ranks, network_interface_of
from shoal.engine.distributed.worker_input import DPSync, WorkerInput
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Capacity
from shoal.kernels.distributed.peers import COLLECTIVE_TIMEOUT_SECONDS, RankPeers
from shoal.kernels.distributed.token_dispatcher import AllToAllDispatcher, LocalDispatcher, TokenDispatcher
from shoal.kernels.interface.shapes import DispatchShape
from shoal.models.layers.linear import LayerContext
from shoal.models.lora.bank import LoraBank
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec

_LOADING = timedelta(hours=6)  # that ranks wait for the slowest at start-up; one that dies is noticed by others


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others."""

    rank: int
    hosts: tuple[str, ...]  # for each rank; those with the same one can share memory
    address: str  # this rank's own
    store: str | tuple[str, int]  # a file if there is one host, or else where rank 0 listens
    secret: bytes = field(repr=False)
    listener_fd: int | None = None  # rank 0's file descriptor for that


class ParallelState:
    """With no meeting, it is a replica of one rank. A process can be in only one of any larger size."""

    def __init__(
        self, config: EngineConfig, spec: DecoderSpec, ops: Backend, capacity: Capacity, meeting: Rendezvous | None
    ) -> None:
        self.layout = layout = read_parallel_layout(config)
        self.rank, self._meeting = meeting.rank if meeting else 0, meeting
        if layout.world_size != (len(meeting.hosts) if meeting else 1):
            raise StartupError(f"a layout of {layout.world_size} ranks needs `shoal serve`, which starts them")
        shard = ModelShard(spec, layout, self.rank)
        if meeting:
            self._store = _join(meeting)
        self._everyone = self._team("all", ("pp_rank", "dp_rank", "tp_rank"), None)
        if len(kinds := set(self.all_gather_object(ops.numerics))) > 1:
            raise StartupError(
                f"a replica's ranks must compute alike, but have {' and '.join(sorted(kinds))}; on CPUs, set --cpu-isa"
            )

        self._parts = self._team("parts", ("tp_rank",), ops.collectives)
        self._stages = self._team("stages", ("pp_rank",), ops.collectives)
        spread = ("dp_rank", "tp_rank") if layout.expert_parallel else ()
        self.expert_transfer_group = self._team("movers", spread, "gloo")  # carries experts, beside the steps
        logits = (capacity.sequences, spec.vocab_size)
        tensor = ops.new_collective(self._parts, capacity.rows, spec.hidden_size, logits) if self._parts else None
        dispatchers = _dispatchers(config, shard, ops, capacity, self._team("experts", spread, ops.collectives))
        self.ctx = LayerContext(ops, shard, tensor, dispatchers, LoraBank(ops, config.max_loras, len(shard.layers)))
        self.uses_torch_collectives = any(part.uses_torch_ops for part in [tensor, *dispatchers] if part)
        self.max_graph_tokens: int | None = None  # as in `Capacity`
        if isinstance(dispatchers[0], AllToAllDispatcher):  # a lane's parts take turns to own a row
            self.max_graph_tokens = dispatchers[0].max_graph_tokens * layout.tp_size

        self.broadcast, self.dp_sync = None, DPSync([])
        lane, lanes = self._team("lane", ("pp_rank", "tp_rank"), None), self._team("lanes", ("dp_rank",), None)
        if meeting and lane:
            depth, features = (
                layout.pp_size + 3,
                (1 + spec.vision.num_deepstack_layers) * spec.hidden_size if spec.vision else 0,
            )
            self.broadcast = BroadcastChannel(
                lane, meeting.address, meeting.secret, WorkerInput.max_packed_bytes(capacity, features), depth
            )
        if meeting and lanes and layout.is_leader(self.rank):
            self.dp_sync = DPSync(list(connect_ranks(lanes, meeting.address, meeting.secret, mesh=True).values()))

    def all_gather_object(self, value: Any) -> list[Any]:
        return self._everyone.all_gather_json(value) if self._everyone else [value]

    def recv_intermediate_tensors(self, border: Tensor) -> None:
        if self._stages and not self.ctx.shard.is_first_stage:
            dist.recv(border, self._stages.ranks[self._stages.rank_in_group + 1], self._stages.group)

    def send_intermediate_tensors(self, border: Tensor) -> None:
        if self._stages and not self.ctx.shard.is_last_stage:
            dist.send(border, self._stages.ranks[self._stages.rank_in_group - 1], self._stages.group)

    def broadcast_sampled_tokens(self, sampled: Tensor) -> None:
        """From the leader's device to the other parts', without the host."""
        if self._parts:
            dist.broadcast(sampled, self._parts.ranks[0], self._parts.group)

    def _team(self, name: str, varying: tuple[str, ...], backend: str | None) -> RankPeers | None:
        """This rank's, unless it is alone in it. With no backend, the team needs no communicator."""
        own = None
        for ranks in self.layout.rank_groups(*varying):
            if self._meeting and len(ranks) > 1:
                # torch wants every rank to make every group, in one order.
                group = backend and dist.new_group(ranks, timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS), backend)
                if self.rank in ranks:
                    store = dist.PrefixStore(f"shoal/{name}/{ranks[0]}", self._store)
                    own = RankPeers(store, group or None, ranks, [self._meeting.hosts[rank] for rank in ranks])
        return own


def _dispatchers(
    config: EngineConfig, shard: ModelShard, ops: Backend, capacity: Capacity, peers: RankPeers | None
) -> list[TokenDispatcher]:
    if not (peers and shard.spec.moe):
        return [LocalDispatcher(ops)]
    traffic = DispatchShape(capacity.rows, shard.spec.hidden_size, shard.spec.moe.routing.top_k, shard.num_expert_slots)
    by_torch = config.all2all_backend == "torch"
    return [
        AllToAllDispatcher(ops, peers, traffic) if by_torch else ops.new_dispatcher(peers, traffic)
        for _ in range(2 if config.enable_dbo else 1)
    ]


def _join(meeting: Rendezvous) -> dist.Store:
    # Left alone, gloo listens wherever the machine's name points, which other ranks may not reach.
    if interface := network_interface_of(meeting.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    store: dist.Store
    if isinstance(meeting.store, str):
        store = dist.FileStore(meeting.store)
    else:
        hosting = meeting.rank == 0
        store = dist.TCPStore(
            *meeting.store, is_master=hosting, wait_for_workers=False, master_listen_fd=meeting.listener_fd
        )
    store.set_timeout(_LOADING)
    dist.init_process_group("gloo", store=store, rank=meeting.rank, world_size=len(meeting.hosts), timeout=_LOADING)
    return store
