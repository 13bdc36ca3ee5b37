"""The targets by which the controller carries out a trainer's weight updates, pauses and sleep.

Each target is a complete desired state. The controller publishes it by long poll, and the model's replicas and gateways
converge on it and acknowledge it.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shoal.actors.protocol.connection import Address
from shoal.actors.storage.files import StoreLocation
from shoal.engine.request import INITIAL_WEIGHT_VERSION, MemoryTag

# Which streams a gateway holds back from the replicas. "new" holds those that have never started, "all" also holds
# requeued ones, and "retract" also requeues those that are running.
HoldMode = Literal["none", "new", "all", "retract"]


@dataclass(frozen=True)
class EngineState:
    """The weights that an engine serves, and whether it is paused or asleep."""

    version: str = INITIAL_WEIGHT_VERSION  # the label that outputs carry
    manifest: str | None = None  # the file in the store that lists the weights, or None for the start-up checkpoint
    keep_kv: bool = False  # whether running sequences keep their KV when the manifest changes
    paused: bool = False  # only for an in_place pause; in the other modes the gateways empty the engine
    asleep: frozenset[MemoryTag] = frozenset()  # the kinds of device memory that are released
    num_flushes: int = 0  # the prefix cache is flushed whenever this changes


@dataclass(frozen=True)
class ReplicaTarget:
    """The state that a model's replicas should be in, and the files that they need for it.

    A replica acknowledges it with the reason why it could not prepare `next_manifest`, or None.
    """

    engine_state: EngineState
    store: StoreLocation
    next_manifest: str | None = None  # a version to fetch and verify now, ahead of its commit
    metadata_files: tuple[str, ...] = ()  # the model's other files in the store, such as its config and tokenizer
    staged_files: tuple[str, ...] = ()  # the files that an open update has so far, which are worth prefetching
    file_caches: dict[str, Address] = field(default_factory=dict)  # the nodes that relay the store's files, by node id
    # The next three fields are for `FileCache.prune`. A stamp begins the name of each file of one update, and sorts by
    # time. A node removes the files that are older than the horizon, unless their name or stamp is to be kept.
    files_to_keep: frozenset[str] = frozenset()
    # A stamp, or "" to remove nothing.
    prune_horizon: str = ""
    spare_bytes: int = 0
    holders: tuple[Address, ...] = ()  # the file servers of the node stores other than the head's
    # Where a rank can fetch only its slices of a tensor: an address for each node store, the head's included.
    slice_servers: tuple[Address, ...] = ()


class AbortCommand(NamedTuple):
    """Tells gateways to abort all requests, those that have been sent to an engine, or those named by `rid`."""

    serial: int  # distinguishes commands that are otherwise equal
    scope: Literal["all", "begun", "named"]
    rid: str = ""  # the client's request id, as SGLang calls it


@dataclass(frozen=True)
class GatewayTarget:
    """Tells gateways how to treat a model's calls. Each acknowledges it with its `GatewayRequestCounts`."""

    version: str
    store: StoreLocation
    # A gateway that finds no checkpoint on its node reads the model's config from these files in the store.
    manifest: str | None
    metadata_files: tuple[str, ...]
    hold: HoldMode = "none"
    asleep: bool = False
    aborts: tuple[AbortCommand, ...] = ()  # the latest commands, each of which a gateway carries out once
    paused: bool = False  # whether a trainer has paused the model; a commit may also set `hold`


class GatewayRequestCounts(NamedTuple):
    """Unfinished requests at the gateways, counting each of a call's `n` samples."""

    num_started: int  # sent to an engine at least once
    num_waiting: int  # not sent to any engine yet
