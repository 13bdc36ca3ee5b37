"""Loads, replaces and unloads one model's adapters, on all its replicas and gateways together.

A new adapter is stored, read by every replica, saved under its name, and only then made known to the gateways. One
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
from shoal.configs.errors import FleetError, RefusedError, ShoalError, StartupError, make_fleet_error, reraise_as
from shoal.configs.settings import ModelSettings
from shoal.models.config import ModelConfig, dtype_itemsize, read_model_config
from shoal.models.lora.file import adapter_budget_bytes, check_adapter_size, num_adapter_params

MAX_ADAPTERS = 10_000
GRACE_SECONDS = 10.0  # how long an adapter's files stay after their last known use


class LoraRegistry:
    """One model's adapters by name. A method that raises RefusedError or FleetError has changed nothing."""

    def __init__(
        self,
        coordinator: WeightCoordinator,
        lora_store: LoraStore,
        store: StoreLocation,
        replica_ids: Callable[[], Collection[str]],
        is_name_taken: Callable[[str], bool],
    ) -> None:
        """`replica_ids` returns all replicas that exist. `is_name_taken` knows the names outside this registry."""
        self.lora_store = lora_store
        self._coordinator = coordinator
        self._store = store
        self._replica_ids = replica_ids
        self._is_name_taken = is_name_taken
        self._change_lock = asyncio.Lock()
        self._model_config: tuple[str | None, ModelConfig] | None = None  # with the manifest that it was read for
        # The adapters that replicas are being asked to read, before they get their names.
        self._incoming_ids: tuple[str, ...] = ()
        # The stored adapters that no name stands for any more, each with the monotonic time of its last known use.
        self._retired = dict.fromkeys(lora_store.stored_ids() - _ids(self.entries), time.monotonic())
        self._collecting: asyncio.Task[None] | None = None
        self.replicas = LongPollHost[LoraCatalog, FleetError](self.catalog(), coordinator.required_replica_ids)
        self.gateways = LongPollHost[LoraCatalog, set[str]](self.catalog(), coordinator.gateway_ids)

    @property
    def entries(self) -> dict[str, LoraEntry]:
        return self.lora_store.index.entries

    def catalog(self) -> LoraCatalog:
        """Returns what replicas and gateways must know of the adapters."""
        return LoraCatalog(self._store, self.entries, self._incoming_ids, frozenset(self._retired))

    async def load(self, options: LoraLoadOptions, source: str, allowed_folders: tuple[str, ...]) -> str:
        """Loads an adapter from a folder or from the hub, and returns its id."""
        return await self._load(options, source, functools.partial(read_lora_source, source, allowed_folders))

    async def load_uploaded(self, options: LoraLoadOptions, upload: UploadedFile) -> str:
        """Loads an adapter from a file that a gateway has received, and returns its id."""
        async with self.lora_store.receive_upload(upload) as path:
            return await self._load(options, "", functools.partial(read_uploaded_lora, path))

    async def unload(self, name: str) -> None:
        """Removes an adapter's name. Its files stay until no call uses them."""
        async with self._change_lock:
            if name not in self.entries:
                raise RefusedError(f"there is no adapter {quote_for_error(name)}")
            await self._commit({other: entry for other, entry in self.entries.items() if other != name}, [])

    @contextlib.asynccontextmanager
    async def apply_config(self, settings: ModelSettings, running: bool) -> AsyncIterator[None]:
        """Reads and saves a config's adapters, and undoes that if the block raises.

        An adapter whose entry in the config is unchanged stays as the HTTP routes left it. A new cluster, however,
        reads such an adapter again from its source, unless a route has replaced it.

        `running` is False for the first config of a new cluster.
        """
        wanted = _configured_sources(settings)
        before = self.lora_store.index.configured
        new_entries: dict[str, LoraEntry] = {}
        staged_loras = []
        async with contextlib.AsyncExitStack() as stack:
            for name, (source, pinned) in wanted.items():
                replaced = name in self.entries and not self.entries[name].configured
                if before.get(name) != (source, pinned) or not (running or replaced):
                    with reraise_as(StartupError, f"adapter {name!r}: "):
                        self._check_name(name)
                        read = functools.partial(read_lora_source, source, None)
                        staged = await stack.enter_async_context(self._stage(read, settings))
                    staged_loras.append(staged)
                    new_entries[name] = LoraEntry(staged.id, source, pinned, int(time.time()), configured=True)
            async with self._change_lock:
                entries = {name: entry for name, entry in self.entries.items() if name in wanted or name not in before}
                entries |= new_entries
                for name in wanted.keys() & entries.keys():
                    entries[name] = replace(
                        entries[name], tenants=self._tenants_after(name, settings, name in new_entries)
                    )
                await self._check_fits(entries, staged_loras, settings)
                index = LoraIndex(entries=entries, configured=wanted, bound=_configured_tenants(settings))
                changes = index != self.lora_store.index or staged_loras
                async with self._committing(index, staged_loras) if changes else contextlib.nullcontext():
                    yield

    def is_configured(self, settings: ModelSettings) -> bool:
        """Returns whether these settings name the same adapters and tenants as the last config."""
        index = self.lora_store.index
        last_sources = index.configured
        last_tenants = index.bound
        return last_sources == _configured_sources(settings) and last_tenants == _configured_tenants(settings)

    def prune_subscribers(self) -> None:
        """Forgets the replicas and gateways that have gone."""
        self.replicas.retain_subscribers(self._replica_ids())
        self.gateways.retain_subscribers(self._coordinator.gateway_ids())

    async def check_settings(self, settings: ModelSettings) -> None:
        """Raises RefusedError unless the loaded adapters would fit a model with these settings."""
        await self._check_fits(self.entries, [], settings)

    def schedule_garbage_collection(self) -> None:
        """Starts to remove the retired adapters whose grace period is over."""
        due = any(time.monotonic() - since > GRACE_SECONDS for since in self._retired.values())
        is_collecting = self._collecting is not None and not self._collecting.done()
        if due and not is_collecting:
            self._collecting = asyncio.create_task(self._collect_garbage())

    def _tenants_after(self, name: str, settings: ModelSettings, read_again: bool) -> tuple[str, ...]:
        """Returns the tenants that one of a config's adapters is bound to once that config is applied.

        A binding made through a route stays, unless the config's binding has changed, or the config has one and the
        adapter was read again.
        """
        given = _configured_tenants(settings).get(name, ())
        if name not in self.entries or given != self.lora_store.index.bound.get(name, ()) or (given and read_again):
            return given
        return self.entries[name].tenants

    async def _load(self, options: LoraLoadOptions, source: str, read: Callable[[], PeftCheckpoint]) -> str:
        name = options.lora_name
        settings = self._coordinator.settings

        def check() -> None:
            self._check_name(name)
            if name in self.entries and not options.load_inplace:
                raise RefusedError(
                    f"the adapter {quote_for_error(name)} is loaded already; set load_inplace to replace it"
                )

        check()
        async with self._stage(read, settings) as staged, self._change_lock:
            check()
            was_pinned = name in self.entries and self.entries[name].pinned
            pinned = was_pinned if options.pinned is None else options.pinned
            bound = self.entries[name].tenants if name in self.entries else ()
            tenants = bound if options.tenants is None else tuple(options.tenants)
            entries = self.entries | {name: LoraEntry(staged.id, source, pinned, int(time.time()), tenants=tenants)}
            await self._check_fits(entries, [staged], self._coordinator.settings)
            await self._commit(entries, [staged])
        return staged.id

    @contextlib.asynccontextmanager
    async def _stage(self, read: Callable[[], PeftCheckpoint], settings: ModelSettings) -> AsyncIterator[StagedLora]:
        """Reads and checks an adapter, and yields it, ready to be committed to the store."""
        model_config = await self._read_model_config()
        budget, itemsize = _adapter_budget(settings, model_config)
        async with self.lora_store.stage(
            read, model_config, lambda num_params: check_adapter_size(num_params, budget, itemsize)
        ) as staged:
            yield staged

    def _check_name(self, name: str) -> None:
        if self._is_name_taken(name):
            raise RefusedError(f"the name {quote_for_error(name)} is that of a model, or of another model's adapter")

    async def _check_fits(
        self, entries: dict[str, LoraEntry], staged_loras: list[StagedLora], settings: ModelSettings
    ) -> None:
        """Raises RefusedError unless a model with these settings can serve all these adapters."""
        if not entries:
            return
        if len(entries) > MAX_ADAPTERS:
            raise RefusedError(f"a model can have at most {MAX_ADAPTERS} adapters; unload some")
        model_config = await self._read_model_config()
        largest = max(entries, key=lambda name: num_adapter_params(entries[name].id))
        budget, itemsize = _adapter_budget(settings, model_config)
        try:
            check_adapter_size(num_adapter_params(entries[largest].id), budget, itemsize)
        except StartupError as error:
            raise RefusedError(f"{quote_for_error(largest)} would have to be unloaded first: {error}") from None
        if pinned := {entry.id for entry in entries.values() if entry.pinned}:
            unpinned_by_size = sorted(_ids(entries) - pinned, key=num_adapter_params)
            needed = [*pinned, *unpinned_by_size[-1:]]
            if len(needed) > settings.max_loras or sum(map(num_adapter_params, needed)) * itemsize > budget:
                raise RefusedError(
                    "the pinned adapters and the largest other must fit together; unpin one, or raise --max-loras or "
                    "--lora-memory-bytes"
                )

        if settings.all2all_backend != "deepep":
            return
        for name, entry in entries.items():
            if await asyncio.to_thread(self.lora_store.targets_experts, entry.id, staged_loras):
                raise RefusedError(
                    f"the adapter {quote_for_error(name)} changes experts, which --all2all-backend deepep cannot"
                )

    async def _commit(self, entries: dict[str, LoraEntry], staged_loras: list[StagedLora]) -> None:
        async with self._committing(replace(self.lora_store.index, entries=entries), staged_loras):
            pass

    @contextlib.asynccontextmanager
    async def _committing(self, index: LoraIndex, staged_loras: list[StagedLora]) -> AsyncIterator[None]:
        """Has the replicas read the new adapters, and saves the index. Gateways learn of it if the block succeeds."""
        before = self.lora_store.index
        in_store = _ids(before.entries) | self._retired.keys()
        self._incoming_ids = tuple(staged.id for staged in staged_loras)
        try:
            for staged in staged_loras:
                self.lora_store.commit(staged)
            self.replicas.retain_subscribers(self._replica_ids())
            answers = await self.replicas.publish_and_wait(self.catalog()) if staged_loras else []
            if refusals := [answer for answer in answers if answer]:
                raise make_fleet_error(f"a replica could not take the adapter: {refusals[0]}", refusals[0])
            for name in index.entries.keys() - before.entries.keys():  # another model may have taken it meanwhile
                self._check_name(name)
            self.lora_store.save(index)
            yield
        except BaseException:
            self.lora_store.roll_back(before)
            # No gateway has learned of these new adapters, so no request can use them. They are removed at once, in
            # case the failure was a full disk.
            for adapter in set(self._incoming_ids) - in_store:
                self.lora_store.remove(adapter)
            raise
        finally:
            live = _ids(self.entries)
            retired = dict.fromkeys({*_ids(before.entries), *self._incoming_ids}, time.monotonic())
            self._retired = {adapter: at for adapter, at in (self._retired | retired).items() if adapter not in live}
            self._incoming_ids = ()
            self.replicas.publish(self.catalog())
        await self._sync_gateways()

    async def _collect_garbage(self) -> None:
        """Removes the retired adapters that no gateway has used for the grace period."""
        async with self._change_lock:
            used = await self._sync_gateways()
            now = time.monotonic()
            for adapter, since in list(self._retired.items()):
                if adapter in used:
                    self._retired[adapter] = now
                elif now - since > GRACE_SECONDS:
                    self.lora_store.remove(adapter)
                    del self._retired[adapter]
            self.replicas.publish(self.catalog())

    async def _sync_gateways(self) -> set[str]:
        """Sends the gateways the catalog, and returns the ids of the adapters that their calls use."""
        self.gateways.retain_subscribers(self._coordinator.gateway_ids())
        answers = await self.gateways.publish_and_wait(self.catalog())
        return {adapter_id for answer in answers if answer for adapter_id in answer}

    async def _read_model_config(self) -> ModelConfig:
        weight_store = self._coordinator.weight_store
        if not self._model_config or self._model_config[0] != weight_store.state.current.manifest:
            manifest = weight_store.state.current.manifest
            located = weight_store.config_for_current(self._coordinator.settings)
            try:
                self._model_config = manifest, await weight_store.run_in_thread(read_model_config, located)
            except ShoalError:  # the checkpoint has gone, but the replicas have it
                self._model_config = manifest, await self._coordinator.import_checkpoint()
        return self._model_config[1]


def _ids(entries: dict[str, LoraEntry]) -> set[str]:
    return {entry.id for entry in entries.values()}


def _configured_sources(settings: ModelSettings) -> dict[str, tuple[str, bool]]:
    return {name: (source, name in settings.pinned_loras) for name, source in settings.lora_sources.items()}


def _configured_tenants(settings: ModelSettings) -> dict[str, tuple[str, ...]]:
    return {name: tuple(sorted(tenants)) for name in settings.lora_sources if (tenants := settings.tenants_of(name))}


def _adapter_budget(settings: ModelSettings, model_config: ModelConfig) -> tuple[int, int]:
    """Returns the memory for adapters, and the size of one parameter, both in bytes."""
    itemsize = dtype_itemsize(settings, model_config.spec)
    return adapter_budget_bytes(settings, model_config.spec, itemsize), itemsize
