"""One rank's connections to the rest of its replica."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch import distributed as dist

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import read_layout
from shoal.engine.channel import Broadcast, connect, interface_of
from shoal.engine.order import Lockstep, Order
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Capacity
from shoal.kernels.dispatch import AllToAllDispatcher, Dispatcher, LocalDispatcher
from shoal.kernels.peers import COLLECTIVE_SECONDS, Peers
from shoal.kernels.shapes import Traffic
from shoal.models.adapter_bank import AdapterBank
from shoal.models.layers import Rig
from shoal.models.shard import Shard
from shoal.models.spec import DecoderSpec

_LOADING = timedelta(hours=6)  # that ranks wait for the slowest at start-up; one that dies is noticed by others


@dataclass(frozen=True)
class Meeting:
    """How a rank finds the others."""

    rank: int
    hosts: tuple[str, ...]  # for each rank; those with the same one can share memory
    address: str  # this rank's own
    store: str | tuple[str, int]  # a file if there is one host, or else where rank 0 listens
    secret: bytes = field(repr=False)
    listener: int | None = None  # rank 0's file descriptor for that


class Group:
    """With no meeting, it is a replica of one rank. A process can be in only one of any larger size."""

    def __init__(
        self, config: EngineConfig, spec: DecoderSpec, ops: Backend, capacity: Capacity, meeting: Meeting | None
    ) -> None:
        self.layout = layout = read_layout(config)
        self.rank, self._meeting = meeting.rank if meeting else 0, meeting
        if layout.size != (len(meeting.hosts) if meeting else 1):
            raise StartupError(f"a layout of {layout.size} ranks needs `shoal serve`, which starts them")
        shard = Shard(spec, layout, self.rank)
        if meeting:
            self._store = _join(meeting)
        self._everyone = self._team("all", ("stage", "lane", "part"), None)
        if len(kinds := set(self.gather(ops.numerics))) > 1:
            raise StartupError(
                f"a replica's ranks must compute alike, but have {' and '.join(sorted(kinds))}; on CPUs, set --cpu-isa"
            )

        self._parts = self._team("parts", ("part",), ops.collectives)
        self._stages = self._team("stages", ("stage",), ops.collectives)
        spread = ("lane", "part") if layout.expert_parallel else ()
        self.movers = self._team("movers", spread, "gloo")  # carries experts, beside the steps
        logits = (capacity.sequences, spec.vocab_size)
        tensor = ops.new_collective(self._parts, capacity.rows, spec.width, logits) if self._parts else None
        dispatchers = _dispatchers(config, shard, ops, capacity, self._team("experts", spread, ops.collectives))
        self.rig = Rig(ops, shard, tensor, dispatchers, AdapterBank(ops, config.max_loras, len(shard.layers)))
        self.by_torch = any(part.by_torch for part in [tensor, *dispatchers] if part)
        self.graph_rows: int | None = None  # as in `Capacity`
        if isinstance(dispatchers[0], AllToAllDispatcher):  # a lane's parts take turns to own a row
            self.graph_rows = dispatchers[0].most_graph_tokens * layout.parts

        self.broadcast, self.lockstep = None, Lockstep([])
        lane, lanes = self._team("lane", ("stage", "part"), None), self._team("lanes", ("lane",), None)
        if meeting and lane:
            depth, features = layout.stages + 3, (1 + spec.vision.deep) * spec.width if spec.vision else 0
            self.broadcast = Broadcast(lane, meeting.address, meeting.secret, Order.longest(capacity, features), depth)
        if meeting and lanes and layout.leads(self.rank):
            self.lockstep = Lockstep(list(connect(lanes, meeting.address, meeting.secret, mesh=True).values()))

    def gather(self, value: Any) -> list[Any]:
        return self._everyone.gather(value) if self._everyone else [value]

    def receive_stream(self, border: Tensor) -> None:
        if self._stages and not self.rig.shard.first:
            dist.recv(border, self._stages.ranks[self._stages.index + 1], self._stages.group)

    def send_stream(self, border: Tensor) -> None:
        if self._stages and not self.rig.shard.last:
            dist.send(border, self._stages.ranks[self._stages.index - 1], self._stages.group)

    def share_tokens(self, sampled: Tensor) -> None:
        """From the leader's device to the other parts', without the host."""
        if self._parts:
            dist.broadcast(sampled, self._parts.ranks[0], self._parts.group)

    def _team(self, name: str, varying: tuple[str, ...], backend: str | None) -> Peers | None:
        """This rank's, unless it is alone in it. With no backend, the team needs no communicator."""
        own = None
        for ranks in self.layout.teams(*varying):
            if self._meeting and len(ranks) > 1:
                # torch wants every rank to make every group, in one order.
                group = backend and dist.new_group(ranks, timedelta(seconds=COLLECTIVE_SECONDS), backend)
                if self.rank in ranks:
                    store = dist.PrefixStore(f"shoal/{name}/{ranks[0]}", self._store)
                    own = Peers(store, group or None, ranks, [self._meeting.hosts[rank] for rank in ranks])
        return own


def _dispatchers(
    config: EngineConfig, shard: Shard, ops: Backend, capacity: Capacity, peers: Peers | None
) -> list[Dispatcher]:
    if not (peers and shard.spec.mixture):
        return [LocalDispatcher(ops)]
    traffic = Traffic(capacity.rows, shard.spec.width, shard.spec.mixture.routing.top_k, shard.slots)
    by_torch = config.all2all_backend == "torch"
    return [
        AllToAllDispatcher(ops, peers, traffic) if by_torch else ops.new_dispatcher(peers, traffic)
        for _ in range(2 if config.enable_dbo else 1)
    ]


def _join(meeting: Meeting) -> dist.Store:
    # Left alone, gloo listens wherever the machine's name points, which other ranks may not reach.
    if interface := interface_of(meeting.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    store: dist.Store
    if isinstance(meeting.store, str):
        store = dist.FileStore(meeting.store)
    else:
        hosting = meeting.rank == 0
        store = dist.TCPStore(
            *meeting.store, is_master=hosting, wait_for_workers=False, master_listen_fd=meeting.listener
        )
    store.set_timeout(_LOADING)
    dist.init_process_group("gloo", store=store, rank=meeting.rank, world_size=len(meeting.hosts), timeout=_LOADING)
    return store
