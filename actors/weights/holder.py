"""One rank's part in a change of weights: has the files on its node, checks them, and writes them in place."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shoal.actors.link import Address
from shoal.actors.weights.decrees import Regime, Stance
from shoal.actors.weights.depot import Depot, claim, find_route
from shoal.actors.weights.stored import giving_up
from shoal.api.buckets import checksum
from shoal.configs.engine import EngineConfig
from shoal.configs.errors import DiskFullError, FleetError, ShoalError, storing
from shoal.engine.engine import Engine
from shoal.engine.runner import Runner
from shoal.models.checkpoint import Checkpoint
from shoal.models.headers import Mapped
from shoal.models.manifest import Manifest, read_manifest
from shoal.models.quantized.packed import stored_in
from shoal.models.quantized.schemes import as_matrices


class Prepared(NamedTuple):
    error: str | None  # with what is coming
    holds: bool  # the engines must stop for a moment
    rewrites: bool  # and a change must be made on every rank


@dataclass
class _Opened:
    manifest: Manifest
    files: Mapped = field(default_factory=Mapped)
    checked: set[str] = field(default_factory=set)


class Holder:
    def __init__(self, node: str, scratch: Path) -> None:
        """`scratch` is for the node's copies, if it cannot see the store."""
        self.stance = self._wanted = Stance()
        self.relay: Address | None = None
        self._node, self._scratch = node, scratch
        self._depot: Depot | None = None
        self._held: dict[str, tuple[str, str]] = {}  # each tensor's type and checksum, as far as they are known
        self._opened: dict[str, _Opened] = {}
        self._refill: Callable[[], None] | None = None
        self._tending: asyncio.Task[None] | None = None

    async def start(self, config: EngineConfig, regime: Regime, host: str) -> EngineConfig | None:
        """The config that loads the current version, if the store has it."""
        self._folder = Path(regime.store.folder)
        if not regime.store.is_here:
            with storing("a node cannot keep a copy of the weights"):
                self._depot = await asyncio.to_thread(claim, regime.store.copy_under(self._scratch))
            self._folder, self.relay = self._depot.folder, await self._depot.listen(host)
        if not (name := regime.stance.manifest):
            return None
        try:
            await self._open(name, regime)
            await self._fetch(regime.describing, regime)
        except DiskFullError:
            raise
        except ShoalError as error:
            remedy = f"push whole weights, or stop the fleet and {giving_up(Path(regime.store.folder))}"
            raise FleetError(f"version {regime.stance.version} cannot be loaded: {error}; {remedy}") from None
        # What it holds stays unknown: should this version be outdated while it loads, its files may be reused.
        self.stance = Stance(manifest=name)
        return replace(config, model=str(self._folder), revision=name)

    async def prepare(self, runner: Runner, regime: Regime) -> Prepared:
        """While steps go on. Raises ShoalError if the rank cannot take the regime's stance."""
        self._wanted = new = regime.stance
        old, error, self._refill = self.stance, None, None
        if new.manifest and "weights" not in new.asleep and (new.manifest != old.manifest or "weights" in old.asleep):
            self._refill = await self._plan(runner, new.manifest, regime)
        if regime.coming:
            try:
                await self._open(regime.coming, regime)
            except ShoalError as refusal:
                error = str(refusal)
        self._opened = {name: opened for name, opened in self._opened.items() if name == regime.coming}
        self._latest = regime
        if self._depot and not (self._tending and not self._tending.done()):
            self._tending = asyncio.create_task(self._tend(self._depot))
        if not self._refill and replace(old, manifest=new.manifest, keep_kv=new.keep_kv) == new:
            self.stance = new
        return Prepared(error, self.stance != new, self._refill is not None or new.asleep != old.asleep)

    def rewrite(self, runner: Runner) -> None:
        """As a staged change."""
        runner.set_asleep(self._wanted.asleep)
        if "weights" in self._wanted.asleep:
            self._held = {}
        if self._refill:
            self._refill()

    def resume(self, engine: Engine) -> None:
        """On a leader's thread, once every rank has made that change."""
        old, new = self.stance, self._wanted
        if self._refill or new.asleep != old.asleep:
            engine.renew(keep=new.keep_kv and not (old.asleep or new.asleep))
        elif new.flushes != old.flushes:
            engine.cache.flush(engine.runner.model_hash)
        engine.version, engine.held = new.version, new.frozen or bool(new.asleep)

    def finish(self) -> None:
        """Off the engine's thread, since unmapping the files takes a while."""
        self.stance, self._refill = self._wanted, None

    async def _plan(self, runner: Runner, name: str, regime: Regime) -> Callable[[], None] | None:
        if "weights" not in self.stance.asleep and name not in self._opened:
            await self._fetch([name], regime)
            if not (manifest := read_manifest(self._folder / name)).content:
                self._held = _identify(manifest)
                return None  # it is the store's copy of what this rank started with
        opened = await self._open(name, regime)
        tensors, changed = (
            await asyncio.to_thread(as_matrices, runner.card.scheme, opened.manifest.tensors),
            self._changed(opened.manifest),
        )
        stale = {own for own, header in tensors.items() if not changed.isdisjoint(stored_in(own, header))}
        refill = runner.plan_refill(Checkpoint(tensors, files=opened.files), stale)

        def refill_and_rename() -> None:
            refill()
            self._held = _identify(opened.manifest)
            if opened.manifest.content:
                runner.name_weights(bytes.fromhex(opened.manifest.content))

        return refill_and_rename

    def _changed(self, manifest: Manifest) -> set[str]:
        return {name for name, identity in _identify(manifest).items() if self._held.get(name) != identity}

    async def _open(self, name: str, regime: Regime) -> _Opened:
        """Checking the tensors also maps their pages, so that the engine's thread will not wait for that."""
        if name not in self._opened:
            await self._fetch([name], regime)
            manifest = await asyncio.to_thread(read_manifest, self._folder / name)
            await self._fetch(sorted(manifest.files), regime)
            self._opened[name] = _Opened(manifest)
        opened = self._opened[name]
        if unchecked := self._changed(opened.manifest) - opened.checked:
            await asyncio.to_thread(_check, opened, unchecked)
        return opened

    async def _fetch(self, names: Iterable[str], regime: Regime) -> None:
        route = find_route(self._node, regime.relays, regime.store)
        with storing("a node could not fetch the weights"):
            for name in names:
                if self._depot:
                    await self._depot.fetch(name, route)

    async def _tend(self, depot: Depot) -> None:
        """Fetches ahead, and clears away."""
        done = None
        while (regime := self._latest) is not done:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(depot.prune, regime.kept, regime.horizon)
            with contextlib.suppress(ShoalError):  # the update may have been dropped
                await self._fetch(regime.staged, regime)
            done = regime


def _identify(manifest: Manifest) -> dict[str, tuple[str, str]]:
    return {name: (header.dtype, header.checksum) for name, header in manifest.tensors.items()}


def _check(opened: _Opened, names: set[str]) -> None:
    for name in sorted(names):
        header = opened.manifest.tensors[name]
        try:
            if checksum(opened.files.bits(header)) != header.checksum:
                raise FleetError(f"{name} in {header.file} is damaged")
        except (OSError, TypeError, ValueError) as error:  # numpy's are for a file that is too short
            raise FleetError(f"{name} in {header.file} cannot be read: {error}") from None
    opened.checked |= names
