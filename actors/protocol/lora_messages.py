"""What the controller tells replicas and gateways of a model's adapters, and what replicas report."""

from dataclasses import dataclass

from shoal.actors.storage.files import StoreLocation


@dataclass(frozen=True)
class LoraEntry:
    id: str  # of its content. Requests carry this, so one that runs is not touched by what becomes of the name
    source: str  # as the user gave it, or "" if it was pushed
    pinned: bool
    created: int
    configured: bool = False  # it is what the config names, and has not been replaced
    tenants: tuple[str, ...] = ()  # that may use it, beside the operator; if there are none, every tenant may


@dataclass(frozen=True)
class LoraCatalog:
    """A replica answers with the reason why it cannot read what is coming, or None. A gateway answers with the
    ids that its calls use."""

    store: StoreLocation
    entries: dict[str, LoraEntry]  # by name
    incoming: tuple[str, ...] = ()
    retired: frozenset[str] = frozenset()  # no name has these, but requests may

    @property
    def live_ids(self) -> set[str]:
        return {*(entry.id for entry in self.entries.values()), *self.incoming}

    def names_of(self, ids: set[str]) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.id in ids]


@dataclass(frozen=True)
class LoraStats:
    """Of one replica, by id."""

    resident: tuple[str, ...] = ()  # on its devices
    in_use: tuple[str, ...] = ()
    awaited: tuple[str, ...] = ()
    num_loads: int = 0  # into a slot, since it started
