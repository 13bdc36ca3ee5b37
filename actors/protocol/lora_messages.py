"""What the controller tells replicas and gateways about a model's LoRA adapters, and what replicas report back."""

from dataclasses import dataclass

from shoal.actors.storage.files import StoreLocation


@dataclass(frozen=True)
class LoraEntry:
    """The adapter that a name stands for. The names of the fields are saved keys in `adapters.json`."""

    # Identifies the adapter's content. Requests carry the id, so replacing or unloading the name does not affect them.
    id: str
    source: str  # the folder or hub name that the user gave, or "" if the adapter was uploaded
    pinned: bool  # whether replicas keep it in a slot even while no request uses it
    created: int  # seconds since the epoch
    configured: bool = False  # whether it comes from the config and has not been replaced since
    tenants: tuple[str, ...] = ()  # the tenants that may use it, besides the operator; empty means every tenant


@dataclass(frozen=True)
class LoraCatalog:
    """All of a model's adapters, as the controller publishes them by long poll.

    A replica acknowledges it with the reason why it cannot read an incoming adapter, or None. A gateway acknowledges it
    with the ids that its running calls use.
    """

    store: StoreLocation
    entries: dict[str, LoraEntry]  # by name
    incoming: tuple[str, ...] = ()  # the ids of adapters that get a name once every replica has read them
    retired: frozenset[str] = frozenset()  # ids that no name stands for any more, but that requests may still use

    @property
    def live_ids(self) -> set[str]:
        """Returns the ids of the adapters that have a name or are about to get one."""
        return {*(entry.id for entry in self.entries.values()), *self.incoming}

    def names_of(self, ids: set[str]) -> list[str]:
        """Returns every name that stands for one of these ids."""
        return [name for name, entry in self.entries.items() if entry.id in ids]


@dataclass(frozen=True)
class LoraStats:
    """The state of one replica's adapters, which are given by id."""

    resident: tuple[str, ...] = ()  # in a device slot
    in_use: tuple[str, ...] = ()  # used by running requests
    awaited: tuple[str, ...] = ()  # needed by waiting requests
    num_loads: int = 0  # loads into a slot since the replica started
