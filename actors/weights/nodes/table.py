"""The controller's table of one model's node stores: where each can be reached, and which files it holds."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, TypeVar

from shoal.actors.policies.weight_placement import HEAD
from shoal.actors.storage.files import FetchRoute, StoreLocation
from shoal.actors.weights.nodes.node_store import NodeAddresses, NodeStore
from shoal.actors.weights.nodes.store_handles import (
    LocalNodeStore,
    NodeStoreHandle,
    NodeStoreLostError,
    RemoteNodeStore,
)
from shoal.configs.errors import ShoalError
from shoal.engine.background_tasks import BackgroundTasks

_LISTING_TIMEOUT_SECONDS = 5
_FROZEN_SECONDS = 90  # a store that has not answered for this long is killed, which fails the calls to it
_CONFIRM_TIMEOUT_SECONDS = 30

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class _Node:
    """One node that may hold files. Its store's process is started when it is first called, and after it dies."""

    files: set[str] | None = None  # None until the node has been asked
    handle: NodeStoreHandle | None = None
    starting: asyncio.Task[NodeAddresses] | None = None
    addresses: NodeAddresses | None = None
    silent_seconds: float = 0  # for which its listings have timed out, one after another

    def end_process(self) -> None:
        """Ends the store's process, and with it the calls that are under way."""
        if self.handle:
            self.handle.close()
        self.handle = None
        self.addresses = None
        self.silent_seconds = 0


class NodeStoreTable:
    """Calls node stores by their node's id, which for Ray's head is `HEAD`."""

    def __init__(self, head: NodeStore, node_ids: Iterable[str], get_location: Callable[[], StoreLocation]) -> None:
        """`node_ids` are the other nodes that held files before the controller restarted."""
        self._head = LocalNodeStore(head)
        self._get_location = get_location
        self._head_addresses: NodeAddresses | None = None
        self._nodes = {node_id: _Node() for node_id in node_ids}
        self._must_reconnect = bool(self._nodes)
        self._num_changes = 0  # a running total, by which `refresh` knows that its listings may be outdated
        self._tasks = BackgroundTasks()

    async def listen(self, host: str) -> NodeAddresses:
        """Has the head's store begin to serve other nodes."""
        self._head.host = host
        self._head_addresses = await self._head.start()
        return self._head_addresses

    def close(self) -> None:
        """Ends every store."""
        for node_id in self.node_ids():
            self.remove(node_id)
        self._head.close()

    def node_ids(self) -> tuple[str, ...]:
        """Returns the nodes other than the head."""
        return tuple(self._nodes)

    def add(self, node_ids: Iterable[str]) -> None:
        """Notes that those nodes may hold files."""
        for node_id in node_ids:
            if node_id != HEAD:
                self._nodes.setdefault(node_id, _Node())

    def remove(self, node_id: str) -> None:
        """Forgets a node, and fails the calls to it that are under way."""
        self._nodes.pop(node_id).end_process()

    def addresses(self) -> list[NodeAddresses]:
        """Returns where the running stores serve: first the one that was last given files, and last the head's."""
        found = [*(node.addresses for node in reversed(self._nodes.values())), self._head_addresses]
        return [addresses for addresses in found if addresses]

    # Calls

    async def call(
        self,
        node_id: str,
        method: Callable[Concatenate[NodeStore, P], Awaitable[T]],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> T:
        """Returns the result of a method of one node's `NodeStore`. Raises FleetError if the node is lost."""
        if node_id == HEAD:
            return await self._head.call(self._route(self._head_addresses), method, *arguments, **options)
        if node_id not in self._nodes:
            raise NodeStoreLostError("a node that held the weights was lost")
        node = self._nodes[node_id]
        if not (node.handle and node.starting):
            node.handle = RemoteNodeStore(node_id, self._get_location())
            node.starting = asyncio.ensure_future(node.handle.start())
        handle = node.handle
        try:
            node.addresses = await asyncio.shield(node.starting)
            return await handle.call(self._route(node.addresses), method, *arguments, **options)
        except NodeStoreLostError:
            if node.handle is handle:
                node.end_process()
            raise

    def call_in_background(
        self,
        node_id: str,
        method: Callable[Concatenate[NodeStore, P], Awaitable[object]],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> asyncio.Task[None]:
        """Makes a call whose failure does not matter."""

        async def call() -> None:
            with contextlib.suppress(ShoalError):
                await self.call(node_id, method, *arguments, **options)

        return self._tasks.start(call())

    def _route(self, own: NodeAddresses | None) -> FetchRoute:
        return tuple(addresses.files for addresses in self.addresses() if addresses != own)

    # Which node holds which file

    def holdings(self) -> dict[str, set[str]]:
        """Returns the files of each node other than the head, for the nodes that have been asked."""
        return {node_id: node.files for node_id, node in self._nodes.items() if node.files is not None}

    def may_hold(self, name: str) -> bool:
        """Returns whether a node other than the head has a file, or has not been asked yet."""
        return any(node.files is None or name in node.files for node in self._nodes.values())

    def best_holder(self, names: Collection[str]) -> str:
        """Returns the node other than the head that has the most of those files, or `HEAD` if none has any."""
        counts = {node_id: len(files.intersection(names)) for node_id, files in self.holdings().items()}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else HEAD

    async def update_listing(self, node_id: str) -> None:
        """Records what a node holds, after it has been given files."""
        if node_id != HEAD:
            files = await self.call(node_id, NodeStore.list_files)
            self._num_changes += 1
            if node := self._nodes.pop(node_id, None):
                node.files = files
                self._nodes[node_id] = node  # at the end, so that `addresses` has it first

    async def find_missing(self, names: Collection[str]) -> set[str]:
        """Returns those of the files that no node other than the head can show to have at this moment."""
        missing = set(names)
        if not missing:
            return missing
        asking = [asyncio.ensure_future(self._list_if_alive(node_id)) for node_id in self._nodes]
        with contextlib.suppress(TimeoutError):
            for listing in asyncio.as_completed(asking, timeout=_CONFIRM_TIMEOUT_SECONDS):
                missing -= await listing
                if not missing:
                    break
        for task in asking:
            task.cancel()
        return missing

    async def _list_if_alive(self, node_id: str) -> set[str]:
        with contextlib.suppress(ShoalError):
            return await self.call(node_id, NodeStore.list_files)
        return set()

    async def reconnect(self) -> None:
        """Waits, once after a restart of the controller, for the stores on the nodes that held files before it."""
        if self._must_reconnect:
            await self.refresh(_FROZEN_SECONDS)
            self._must_reconnect = False

    async def refresh(self, timeout_seconds: float = _LISTING_TIMEOUT_SECONDS) -> None:
        """Asks every node what it holds. One that does not answer soon is taken to hold what it last did."""

        async def ask(node_id: str, node: _Node) -> None:
            num_changes = self._num_changes
            try:
                async with asyncio.timeout(timeout_seconds):
                    files = await self.call(node_id, NodeStore.list_files)
            except ShoalError:
                return
            except TimeoutError:
                node.silent_seconds += timeout_seconds
                if node.silent_seconds >= _FROZEN_SECONDS:
                    node.end_process()
                return
            node.silent_seconds = 0
            # A listing from before the last change may lack the files that the node has since been given.
            node.files = files if num_changes == self._num_changes else files | (node.files or set())

        await asyncio.gather(*(ask(node_id, node) for node_id, node in self._nodes.items()))
