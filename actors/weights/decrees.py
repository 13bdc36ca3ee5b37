"""What the controller has a model's replicas and gateways converge on, for its trainer."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shoal.actors.link import Address
from shoal.actors.weights.depot import Source
from shoal.engine.request import FIRST_VERSION, Part

# Which calls a gateway keeps from the replicas. With "retract", it also takes back those that they have.
Hold = Literal["none", "new", "all", "retract"]


@dataclass(frozen=True)
class Stance:
    """What an engine does."""

    version: str = FIRST_VERSION
    manifest: str | None = None
    keep_kv: bool = False  # of running sequences, when the manifest changes
    frozen: bool = False
    asleep: frozenset[Part] = frozenset()
    flushes: int = 0


@dataclass(frozen=True)
class Regime:
    """For replicas. One answers with the reason why it could not prepare what is coming, or None."""

    stance: Stance
    store: Source
    coming: str | None = None  # a manifest to be ready for
    describing: tuple[str, ...] = ()  # the files beside the weights
    staged: tuple[str, ...] = ()  # files that are worth fetching already
    relays: dict[str, Address] = field(default_factory=dict)  # by node
    kept: frozenset[str] = frozenset()  # these two are for `Depot.prune`
    horizon: str = ""


class Abort(NamedTuple):
    number: int
    which: Literal["all", "begun", "named"]
    rid: str = ""


@dataclass(frozen=True)
class Gate:
    """For gateways. One answers with its `Loads`."""

    version: str
    store: Source
    manifest: str | None  # these two are for a gateway that finds no checkpoint to read the model's card from
    describing: tuple[str, ...]
    hold: Hold = "none"
    asleep: bool = False
    aborts: tuple[Abort, ...] = ()  # the latest, each to be carried out once


class Loads(NamedTuple):
    """In choices."""

    begun: int
    waiting: int
