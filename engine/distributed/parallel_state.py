"""Sets up one rank's connections to the rest of its replica: process groups, collectives and channels."""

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
from shoal.models.layers.context import LayerContext
from shoal.models.lora.bank import LoraBank
from shoal.models.shard import ModelShard
from shoal.models.spec import DecoderSpec

_LOADING_TIMEOUT = timedelta(hours=6)  # how long ranks wait for the slowest to load; deaths are noticed elsewhere


@dataclass(frozen=True)
class Rendezvous:
    """What a rank needs to find the other ranks of its replica."""

    rank: int
    hosts: tuple[str, ...]  # each rank's host; ranks on the same host can share memory
    address: str  # this rank's IP address
    store: str | tuple[str, int]  # a file if there is one host, or else where rank 0 listens
    secret: bytes = field(repr=False)
    listener_fd: int | None = None  # on rank 0, the file descriptor of the socket that listens there


class ParallelState:
    """One rank's process groups, and the `LayerContext` through which its layers communicate.

    With no rendezvous, the replica has one rank. A process can be in only one replica of more than one rank.
    """

    def __init__(
        self,
        config: EngineConfig,
        spec: DecoderSpec,
        backend: Backend,
        capacity: Capacity,
        rendezvous: Rendezvous | None,
    ) -> None:
        self.layout = layout = read_parallel_layout(config)
        self.rank = rendezvous.rank if rendezvous else 0
        self._rendezvous = rendezvous
        if layout.world_size != (len(rendezvous.hosts) if rendezvous else 1):
            raise StartupError(f"a layout of {layout.world_size} ranks needs `shoal serve`, which starts them")
        shard = ModelShard(spec, layout, self.rank)
        if rendezvous:
            self._store = _init_process_group(rendezvous)
        self._world = self._create_group("all", ("pp_rank", "dp_rank", "tp_rank"), None)
        kinds = set(self.all_gather_object(backend.numerics))
        if len(kinds) > 1:
            raise StartupError(
                f"a replica's ranks must compute alike, but have {' and '.join(sorted(kinds))}; on CPUs, set --cpu-isa"
            )

        self._tp_group = self._create_group("tp", ("tp_rank",), backend.collectives)
        self._pp_group = self._create_group("pp", ("pp_rank",), backend.collectives)
        expert_axes = ("dp_rank", "tp_rank") if layout.expert_parallel else ()
        # Experts that move use a group of their own, since they travel while steps go on.
        self.expert_transfer_group = self._create_group("expert_transfer", expert_axes, "gloo")
        logits_shape = (capacity.sequences, spec.vocab_size)
        tp_collective = None
        if self._tp_group:
            tp_collective = backend.new_collective(self._tp_group, capacity.rows, spec.hidden_size, logits_shape)
        expert_group = self._create_group("experts", expert_axes, backend.collectives)
        dispatchers = _create_dispatchers(config, shard, backend, capacity, expert_group)
        self.ctx = LayerContext(
            backend, shard, tp_collective, dispatchers, LoraBank(backend, config.max_loras, len(shard.layers))
        )
        self.uses_torch_collectives = any(part.uses_torch_ops for part in [tp_collective, *dispatchers] if part)
        self.max_graph_tokens: int | None = None  # the most tokens that a captured graph may have, if that is limited
        if isinstance(dispatchers[0], AllToAllDispatcher):  # each tensor-parallel rank dispatches its share of tokens
            self.max_graph_tokens = dispatchers[0].max_graph_tokens * layout.tp_size

        self.broadcast: BroadcastChannel | None = None
        self.dp_sync = DPSync([])
        engine_group = self._create_group("engine", ("pp_rank", "tp_rank"), None)
        dp_group = self._create_group("dp", ("dp_rank",), None)
        if rendezvous and engine_group:
            image_feature_size = (1 + spec.vision.num_deepstack_layers) * spec.hidden_size if spec.vision else 0
            max_bytes = WorkerInput.max_packed_bytes(capacity, image_feature_size)
            depth = layout.pp_size + 3
            self.broadcast = BroadcastChannel(engine_group, rendezvous.address, rendezvous.secret, max_bytes, depth)
        if rendezvous and dp_group and layout.is_leader(self.rank):
            sockets = connect_ranks(dp_group, rendezvous.address, rendezvous.secret, mesh=True)
            self.dp_sync = DPSync(list(sockets.values()))

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's value, which must be JSON-serializable. All the replica's ranks must call it."""
        return self._world.all_gather_json(value) if self._world else [value]

    def recv_intermediate_tensors(self, tensors: Tensor) -> None:
        """Receives the hidden states from the previous pipeline stage, if there is one."""
        if self._pp_group and not self.ctx.shard.is_first_stage:
            dist.recv(tensors, self._pp_group.ranks[self._pp_group.rank_in_group + 1], self._pp_group.group)

    def send_intermediate_tensors(self, tensors: Tensor) -> None:
        """Sends the hidden states to the next pipeline stage, if there is one."""
        if self._pp_group and not self.ctx.shard.is_last_stage:
            dist.send(tensors, self._pp_group.ranks[self._pp_group.rank_in_group - 1], self._pp_group.group)

    def broadcast_sampled_tokens(self, sampled: Tensor) -> None:
        """Copies the sampled tokens from the leader's device to the other tensor-parallel ranks', without the host."""
        if self._tp_group:
            dist.broadcast(sampled, self._tp_group.ranks[0], self._tp_group.group)

    def _create_group(self, name: str, varying: tuple[str, ...], torch_backend: str | None) -> RankPeers | None:
        """Creates the groups of ranks that differ only in the `varying` coordinates, and returns this rank's.

        Returns None if this rank is alone in its group. With no `torch_backend`, the group gets no communicator.
        """
        peers = None
        for ranks in self.layout.rank_groups(*varying):
            if self._rendezvous and len(ranks) > 1:
                # torch wants every rank to make every group, in one order.
                timeout = timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS)
                group = dist.new_group(ranks, timeout, torch_backend) if torch_backend else None
                if self.rank in ranks:
                    store = dist.PrefixStore(f"shoal/{name}/{ranks[0]}", self._store)
                    peers = RankPeers(store, group or None, ranks, [self._rendezvous.hosts[rank] for rank in ranks])
        return peers


def _create_dispatchers(
    config: EngineConfig, shard: ModelShard, backend: Backend, capacity: Capacity, peers: RankPeers | None
) -> list[TokenDispatcher]:
    """Returns the MoE token dispatchers: one, or with dual-batch overlap one for each half of the batch."""
    if not (peers and shard.spec.moe):
        return [LocalDispatcher(backend)]
    shape = DispatchShape(capacity.rows, shard.spec.expert_width, shard.spec.moe.routing.top_k, shard.num_expert_slots)
    uses_torch = config.all2all_backend == "torch"
    return [
        AllToAllDispatcher(backend, peers, shape) if uses_torch else backend.new_dispatcher(peers, shape)
        for _ in range(2 if config.enable_dbo else 1)
    ]


def _init_process_group(rendezvous: Rendezvous) -> dist.Store:
    """Joins the replica's default process group, and returns its key-value store."""
    # Left alone, gloo listens wherever the machine's name points, which other ranks may not reach.
    if interface := network_interface_of(rendezvous.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    store: dist.Store
    if isinstance(rendezvous.store, str):
        store = dist.FileStore(rendezvous.store)
    else:
        is_master = rendezvous.rank == 0
        store = dist.TCPStore(
            *rendezvous.store, is_master=is_master, wait_for_workers=False, master_listen_fd=rendezvous.listener_fd
        )
    store.set_timeout(_LOADING_TIMEOUT)
    dist.init_process_group(
        "gloo", store=store, rank=rendezvous.rank, world_size=len(rendezvous.hosts), timeout=_LOADING_TIMEOUT
    )
    return store
