"""Copies committed weights behind the commit, so that they outlive the nodes on which they were staged.

A version is *durable* once all its files are in the store's own folder. With --state-dir every version is copied
there, except one that is replaced while an earlier copy runs. Without it, a version is kept on two nodes, and is copied
to the head only if the replicas have no two, or if a caller asks.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from shoal.actors.policies.weight_placement import HEAD, plan_copies
from shoal.actors.weights.nodes.node_store import NodeStore
from shoal.actors.weights.saved_state import WeightVersion
from shoal.actors.weights.store import WeightStore
from shoal.api.protocol.weight_buckets import matches_checksum
from shoal.configs import private_files
from shoal.configs.errors import FleetError, ShoalError
from shoal.engine.background_tasks import BackgroundTasks
from shoal.models.loading.headers import MappedFiles, TensorHeader

_DELAY_SECONDS = 2  # before a copy begins, so that the replicas have loaded the version first
_RETRY_SECONDS = 60  # after a copy has failed, as on a full disk


class WeightCopier:
    """Keeps enough copies of one model's versions, and lets go of the nodes that its replicas have left."""

    def __init__(
        self, weight_store: WeightStore, publish_changes: Callable[[], object], emit_event: Callable[[str], None]
    ) -> None:
        """`publish_changes` tells the replicas where the files are, if that has changed."""
        self._weight_store = weight_store
        self._nodes = weight_store.nodes
        self._publish_changes = publish_changes
        self._emit_event = emit_event
        self._replica_nodes: Collection[str] = ()
        self._copy_lock = asyncio.Lock()
        self._refreshing = BackgroundTasks()
        self._copying = BackgroundTasks()

    def tick(self, replica_nodes: Collection[str], living_nodes: Collection[str]) -> None:
        """Takes the nodes on which the model has ranks and all that live, and starts whatever work is due."""
        self._replica_nodes = replica_nodes
        # Replicas have fetched what they serve, so their nodes are asked before a lost node's files are given up.
        if self._nodes.node_ids():
            self._nodes.add(node_id for node_id in replica_nodes if node_id in living_nodes)
        for node_id in set(self._nodes.node_ids()).difference(living_nodes):
            self._nodes.remove(node_id)
        self._weight_store.save_node_ids()
        self._publish_changes()
        if self._nodes.node_ids() and not self._refreshing:
            self._refreshing.start(self._refresh())

    def close(self) -> None:
        """Stops the work that is under way."""
        for task in self._refreshing | self._copying:
            task.cancel()

    async def make_durable(self) -> WeightVersion:
        """Returns the current version once it is durable. Raises FleetError if it cannot be copied."""
        await self._nodes.reconnect()
        async with self._copy_lock:
            version = self._weight_store.state.current
            if self._weight_store.state.last_durable:
                if damage := self._weight_store.current_damage:
                    raise FleetError(f"the store has lost version {version.label}: {damage}")
                await self._copy_to_head(version)
            return version

    async def finish(self) -> None:
        """Makes the copies that a --state-dir still lacks, before the fleet stops."""
        try:
            await self._nodes.reconnect()
            await self._copy_versions()
        except ShoalError as error:
            self._emit_event(f"warning: the last weights could not be saved: {error}")

    async def _refresh(self) -> None:
        await self._nodes.refresh()
        self._weight_store.scan_for_damage()
        self._publish_changes()
        if not self._copying:
            self._copying.start(self._copy_and_release())

    async def _copy_and_release(self) -> None:
        try:
            if self._lacks_copies():
                await asyncio.sleep(_DELAY_SECONDS)
                await self._copy_versions()
        except ShoalError as error:
            self._emit_event(f"warning: {error}; it will be tried again")
            await asyncio.sleep(_RETRY_SECONDS)
            return
        busy_nodes = {*self._replica_nodes, *self._weight_store.staging_nodes()}
        idle_nodes = [node_id for node_id in self._nodes.holdings() if node_id not in busy_nodes]
        # An update may have been committed while the copies ran, so the need for them is checked again.
        if idle_nodes and not self._lacks_copies():
            for node_id in idle_nodes:
                self._nodes.remove(node_id)
            self._publish_changes()

    def _lacks_copies(self) -> bool:
        return any(self._plan(version) for version in self._weight_store.saved_versions())

    async def _copy_versions(self) -> None:
        """Makes the copies that the current version lacks, and then those of the previous one."""
        for version in self._weight_store.saved_versions():
            async with self._copy_lock:
                plan = self._plan(version)
                if HEAD in plan:
                    await self._copy_to_head(version)
                    continue
                with self._weight_store.protected(version):
                    for node_id, names in plan.items():
                        await self._nodes.call(node_id, NodeStore.fetch, names)
                        await self._nodes.update_listing(node_id)

    def _plan(self, version: WeightVersion) -> dict[str, list[str]]:
        """Returns the files of a version that each node must fetch."""
        store = self._weight_store
        if version not in store.saved_versions() or not store.is_usable(version):
            return {}
        names = store.files_off_the_head(version)
        was_pushed = store.state.previous is not None
        is_current = version == store.state.current
        if not names:  # a rank on the head may have fetched them all, and they must then be flushed
            return {HEAD: []} if is_current and store.state.last_durable else {}
        if store.has_state_dir and was_pushed:
            return {HEAD: names}
        holdings = self._nodes.holdings()
        staying_nodes = [node_id for node_id in self._nodes.node_ids() if node_id in self._replica_nodes]
        staying = {node_id: holdings.get(node_id, set()) for node_id in staying_nodes}
        return plan_copies(names, staying, num_copies=2 if is_current and was_pushed else 1)

    async def _copy_to_head(self, version: WeightVersion) -> None:
        """Copies a version into the store's folder. A node that can see the folder has written its files already."""
        with self._weight_store.protected(version):
            names = self._weight_store.files_off_the_head(version)
            assert version.manifest
            tensors = self._weight_store.manifest(version.manifest).tensors.values()
            for name in names:
                await self._nodes.call(HEAD, NodeStore.fetch, [name])
                await self._weight_store.run_in_thread(_verify_or_remove, self._weight_store.folder / name, tensors)
            await self._weight_store.mark_durable(version)


def _verify_or_remove(path: Path, tensors: Iterable[TensorHeader]) -> None:
    """Checks those of the tensors that are in a copied file. If one is damaged, it removes the file and raises."""
    files = MappedFiles()
    in_file = [header for header in tensors if header.file == path]
    with contextlib.suppress(TypeError, ValueError):  # numpy raises these for a file that is too short
        if all(matches_checksum(header, files) for header in in_file):
            return
    private_files.remove_quietly(path)
    raise FleetError(f"a node's copy of {path.name} is damaged")
