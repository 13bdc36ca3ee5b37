"""What the controller has a model's replicas and gateways converge on, for its trainer."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shoal.actors.protocol.connection import Address
from shoal.actors.storage.files import StoreLocation
from shoal.engine.request import INITIAL_WEIGHT_VERSION, MemoryTag

# Which calls a gateway keeps from the replicas. With "retract", it also takes back those that they have.
HoldMode = Literal["none", "new", "all", "retract"]


@dataclass(frozen=True)
class EngineState:
    """What an engine does."""

    version: str = INITIAL_WEIGHT_VERSION
    manifest: str | None = None
    keep_kv: bool = False  # of running sequences, when the manifest changes
    paused: bool = False
    asleep: frozenset[MemoryTag] = frozenset()
    num_flushes: int = 0


@dataclass(frozen=True)
class ReplicaTarget:
    """For replicas. One answers with the reason why it could not prepare what is coming, or None."""

    engine_state: EngineState
    store: StoreLocation
    next_manifest: str | None = None  # a manifest to be ready for
    metadata_files: tuple[str, ...] = ()  # the files beside the weights
    staged_files: tuple[str, ...] = ()  # files that are worth fetching already
    file_caches: dict[str, Address] = field(default_factory=dict)  # by node
    files_to_keep: frozenset[str] = frozenset()  # these two are for `Depot.prune`
    prune_horizon: str = ""


class AbortCommand(NamedTuple):
    serial: int
    scope: Literal["all", "begun", "named"]
    rid: str = ""


@dataclass(frozen=True)
class GatewayTarget:
    """For gateways. One answers with its `Loads`."""

    version: str
    store: StoreLocation
    manifest: str | None  # these two are for a gateway that finds no checkpoint to read the model's card from
    metadata_files: tuple[str, ...]
    hold: HoldMode = "none"
    asleep: bool = False
    aborts: tuple[AbortCommand, ...] = ()  # the latest, each to be carried out once


class GatewayRequestCounts(NamedTuple):
    """In choices."""

    num_started: int
    num_waiting: int
