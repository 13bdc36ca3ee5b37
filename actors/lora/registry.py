"""Loads, replaces and unloads one model's adapters, on all its replicas and gateways together.

A new content is stored, read by every replica, saved under its name, and only then made known to the gateways. One
that has lost its name stays in the store until no gateway has a call that uses it.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import replace

from shoal.actors.controller.long_poll import LongPollHost
from shoal.actors.lora.sources import PeftCheckpoint, read_lora_source, read_uploaded_lora
from shoal.actors.lora.store import LoraIndex, LoraStore, StagedLora
from shoal.actors.protocol.lora_messages import LoraCatalog, LoraEntry
from shoal.actors.storage.files import StoreLocation, UploadedFile
from shoal.actors.weights.coordinator import WeightCoordinator
from shoal.api.errors import quote_for_error
from shoal.api.protocol.lora import LoraLoadOptions
from shoal.configs.errors import RefusedError, ShoalError, StartupError, make_fleet_error, reraise_as
from shoal.configs.settings import ModelSettings
from shoal.models.config import ModelConfig, dtype_itemsize, read_model_config
from shoal.models.lora.file import adapter_budget_bytes, check_adapter_size, num_adapter_params

MAX_ADAPTERS = 10_000
GRACE_SECONDS = 10.0  # that a content stays after its last known use


class LoraRegistry:
    """A method that refuses raises RefusedError, and one that fails FleetError. Either has changed nothing."""

    def __init__(
        self,
        coordinator: WeightCoordinator,
        lora_store: LoraStore,
        store: StoreLocation,
        replica_ids: Callable[[], Collection[str]],
        is_name_taken: Callable[[str], bool],
    ) -> None:
        """`members` gives all the replicas that there are. `is_taken` knows the names outside this registry."""
        self.lora_store, self._conductor, self._store = lora_store, coordinator, store
        self._members, self._is_taken = replica_ids, is_name_taken
        self._one_change = asyncio.Lock()
        self._card: tuple[str | None, ModelConfig] | None = None  # with the manifest that it is of
        self._coming: tuple[str, ...] = ()
        self._retired = dict.fromkeys(lora_store.stored_ids() - _ids(self.entries), time.monotonic())
        self._collecting: asyncio.Task[None] | None = None
        self.replicas = LongPollHost(self.catalog(), coordinator.required_replica_ids)
        self.gateways = LongPollHost(self.catalog(), coordinator.gateway_ids)

    @property
    def entries(self) -> dict[str, LoraEntry]:
        return self.lora_store.index.entries

    def catalog(self) -> LoraCatalog:
        return LoraCatalog(self._store, self.entries, self._coming, frozenset(self._retired))

    async def load(self, naming: LoraLoadOptions, source: str, allowed: tuple[str, ...]) -> str:
        """Gives its id."""
        return await self._load(naming, source, functools.partial(read_lora_source, source, allowed))

    async def load_uploaded(self, naming: LoraLoadOptions, upload: UploadedFile) -> str:
        async with self.lora_store.receive_upload(upload) as path:
            return await self._load(naming, "", functools.partial(read_uploaded_lora, path))

    async def unload(self, name: str) -> None:
        async with self._one_change:
            if name not in self.entries:
                raise RefusedError(f"there is no adapter {quote_for_error(name)}")
            await self._commit({other: entry for other, entry in self.entries.items() if other != name}, [])

    @contextlib.asynccontextmanager
    async def apply_config(self, settings: ModelSettings, running: bool) -> AsyncIterator[None]:
        """Reads and saves a config's adapters, and takes that back if the body raises. What the config has not changed
        stays as the routes left it; but a new cluster reads those again that they have not replaced."""
        wanted = _named_by(settings)
        before = self.lora_store.index.configured
        news: dict[str, LoraEntry] = {}
        drafts = []
        async with contextlib.AsyncExitStack() as stack:
            for name, (source, pinned) in wanted.items():
                replaced = name in self.entries and not self.entries[name].configured
                if before.get(name) != (source, pinned) or not (running or replaced):
                    with reraise_as(StartupError, f"adapter {name!r}: "):
                        self._check_name(name)
                        read = functools.partial(read_lora_source, source, None)
                        draft = await stack.enter_async_context(self._draft(read, settings))
                    drafts.append(draft)
                    news[name] = LoraEntry(draft.id, source, pinned, int(time.time()), configured=True)
            async with self._one_change:
                entries = {name: own for name, own in self.entries.items() if name in wanted or name not in before}
                entries |= news
                for name in wanted.keys() & entries.keys():
                    entries[name] = replace(entries[name], tenants=self._tenants_after(name, settings, name in news))
                await self._check(entries, drafts, settings)
                index = LoraIndex(entries=entries, configured=wanted, bound=_bound_by(settings))
                changes = index != self.lora_store.index or drafts
                async with self._committing(index, drafts) if changes else contextlib.nullcontext():
                    yield

    def is_configured(self, settings: ModelSettings) -> bool:
        index = self.lora_store.index
        return index.configured == _named_by(settings) and index.bound == _bound_by(settings)

    def prune_subscribers(self) -> None:
        """Forgets the replicas and gateways that have gone."""
        self.replicas.retain_subscribers(self._members())
        self.gateways.retain_subscribers(self._conductor.gateway_ids())

    async def check_settings(self, settings: ModelSettings) -> None:
        await self._check(self.entries, [], settings)

    def schedule_garbage_collection(self) -> None:
        due = any(time.monotonic() - since > GRACE_SECONDS for since in self._retired.values())
        if due and not (self._collecting and not self._collecting.done()):
            self._collecting = asyncio.create_task(self._collect())

    def _tenants_after(self, name: str, settings: ModelSettings, read_again: bool) -> tuple[str, ...]:
        """Returns whom a config leaves one of its adapters bound to. A route's binding holds unless it gives one."""
        given = _bound_by(settings).get(name, ())
        if name not in self.entries or given != self.lora_store.index.bound.get(name, ()) or (given and read_again):
            return given
        return self.entries[name].tenants

    async def _load(self, naming: LoraLoadOptions, source: str, read: Callable[[], PeftCheckpoint]) -> str:
        name, settings = naming.lora_name, self._conductor.settings

        def check() -> None:
            self._check_name(name)
            if name in self.entries and not naming.load_inplace:
                raise RefusedError(
                    f"the adapter {quote_for_error(name)} is loaded already; set load_inplace to replace it"
                )

        check()
        async with self._draft(read, settings) as draft, self._one_change:
            check()
            pinned = (name in self.entries and self.entries[name].pinned) if naming.pinned is None else naming.pinned
            bound = self.entries[name].tenants if name in self.entries else ()
            tenants = bound if naming.tenants is None else tuple(naming.tenants)
            entries = self.entries | {name: LoraEntry(draft.id, source, pinned, int(time.time()), tenants=tenants)}
            await self._check(entries, [draft], self._conductor.settings)
            await self._commit(entries, [draft])
        return draft.id

    @contextlib.asynccontextmanager
    async def _draft(self, read: Callable[[], PeftCheckpoint], settings: ModelSettings) -> AsyncIterator[StagedLora]:
        card = await self._read_card()
        room = _room(settings, card)
        async with self.lora_store.stage(read, card, lambda numbers: check_adapter_size(numbers, *room)) as draft:
            yield draft

    def _check_name(self, name: str) -> None:
        if self._is_taken(name):
            raise RefusedError(f"the name {quote_for_error(name)} is that of a model, or of another model's adapter")

    async def _check(self, entries: dict[str, LoraEntry], drafts: list[StagedLora], settings: ModelSettings) -> None:
        """That a model with those settings can serve them all."""
        if not entries:
            return
        if len(entries) > MAX_ADAPTERS:
            raise RefusedError(f"a model can have at most {MAX_ADAPTERS} adapters; unload some")
        card, largest = await self._read_card(), max(entries, key=lambda name: num_adapter_params(entries[name].id))
        budget, item = _room(settings, card)
        try:
            check_adapter_size(num_adapter_params(entries[largest].id), budget, item)
        except StartupError as error:
            raise RefusedError(f"{quote_for_error(largest)} would have to be unloaded first: {error}") from None
        if pinned := {entry.id for entry in entries.values() if entry.pinned}:
            needed = [*pinned, *sorted(_ids(entries) - pinned, key=num_adapter_params)[-1:]]
            if len(needed) > settings.max_loras or sum(map(num_adapter_params, needed)) * item > budget:
                raise RefusedError(
                    "the pinned adapters and the largest other must fit together; unpin one, or raise --max-loras or "
                    "--lora-memory-bytes"
                )
        for name, entry in entries.items() if settings.all2all_backend == "deepep" else ():
            if await asyncio.to_thread(self.lora_store.targets_experts, entry.id, drafts):
                raise RefusedError(
                    f"the adapter {quote_for_error(name)} changes experts, which --all2all-backend deepep cannot"
                )

    async def _commit(self, entries: dict[str, LoraEntry], drafts: list[StagedLora]) -> None:
        async with self._committing(replace(self.lora_store.index, entries=entries), drafts):
            pass

    @contextlib.asynccontextmanager
    async def _committing(self, index: LoraIndex, drafts: list[StagedLora]) -> AsyncIterator[None]:
        """Has the replicas read the drafts, and saves the index. Gateways learn of it only if the body succeeds."""
        before = self.lora_store.index
        in_store = _ids(before.entries) | self._retired.keys()
        self._coming = tuple(draft.id for draft in drafts)
        try:
            for draft in drafts:
                self.lora_store.commit(draft)
            self.replicas.retain_subscribers(self._members())
            if drafts and (refusals := list(filter(None, await self.replicas.publish_and_wait(self.catalog())))):
                raise make_fleet_error(f"a replica could not take the adapter: {refusals[0]}")
            for name in index.entries.keys() - before.entries.keys():  # another model may have taken it meanwhile
                self._check_name(name)
            self.lora_store.save(index)
            yield
        except BaseException:
            self.lora_store.roll_back(before)
            for adapter in set(self._coming) - in_store:  # no request can have it, and the disk may need the room
                self.lora_store.remove(adapter)
            raise
        finally:
            live, retired = _ids(self.entries), dict.fromkeys({*_ids(before.entries), *self._coming}, time.monotonic())
            self._retired = {adapter: at for adapter, at in (self._retired | retired).items() if adapter not in live}
            self._coming = ()
            self.replicas.publish(self.catalog())
        await self._tell_gateways()

    async def _collect(self) -> None:
        async with self._one_change:
            used, now = await self._tell_gateways(), time.monotonic()
            for adapter, since in list(self._retired.items()):
                if adapter in used:
                    self._retired[adapter] = now
                elif now - since > GRACE_SECONDS:
                    self.lora_store.remove(adapter)
                    del self._retired[adapter]
            self.replicas.publish(self.catalog())

    async def _tell_gateways(self) -> set[str]:
        self.gateways.retain_subscribers(self._conductor.gateway_ids())
        return set().union(*filter(None, await self.gateways.publish_and_wait(self.catalog())))

    async def _read_card(self) -> ModelConfig:
        archive = self._conductor.weight_store
        if not self._card or self._card[0] != archive.state.current.manifest:
            manifest, located = archive.state.current.manifest, archive.config_for_current(self._conductor.settings)
            try:
                self._card = manifest, await archive.run_in_thread(read_model_config, located)
            except ShoalError:  # the checkpoint has gone, but the replicas have it
                self._card = manifest, await self._conductor.load_model_config()
        return self._card[1]


def _ids(entries: dict[str, LoraEntry]) -> set[str]:
    return {entry.id for entry in entries.values()}


def _named_by(settings: ModelSettings) -> dict[str, tuple[str, bool]]:
    return {name: (source, name in settings.pinned_loras) for name, source in settings.lora_sources.items()}


def _bound_by(settings: ModelSettings) -> dict[str, tuple[str, ...]]:
    return {name: tuple(sorted(tenants)) for name in settings.lora_sources if (tenants := settings.tenants_of(name))}


def _room(settings: ModelSettings, card: ModelConfig) -> tuple[int, int]:
    """The bytes for adapters, and those of one number."""
    return adapter_budget_bytes(settings, card.spec, item := dtype_itemsize(settings, card)), item
