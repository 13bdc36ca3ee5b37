"""The controller's two ways to call a `NodeStore`: directly for the head's, and as a Ray actor for any other node's."""

import abc
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from shoal.actors.protocol.controller_client import session_folder, unwrap_task_error
from shoal.actors.protocol.remote_methods import kill_actor
from shoal.actors.storage.files import FetchRoute, StoreLocation, claim_file_cache
from shoal.actors.weights.nodes.node_store import NodeAddresses, NodeStore
from shoal.configs.errors import FleetError

P = ParamSpec("P")
T = TypeVar("T")


class NodeStoreLostError(FleetError):
    """A node store's process or its node has ended."""


class NodeStoreHandle(abc.ABC):
    """Calls one node's store."""

    @abc.abstractmethod
    async def start(self) -> NodeAddresses:
        """Has the store begin to serve other nodes, and returns where."""

    @abc.abstractmethod
    async def call(
        self,
        route: FetchRoute,
        method: Callable[Concatenate[NodeStore, P], Awaitable[T]],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> T:
        """Returns the result of a method of `NodeStore`, which fetches the files that it lacks along `route`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the store's process or threads. Its files stay."""


class LocalNodeStore(NodeStoreHandle):
    """A store in this process."""

    def __init__(self, store: NodeStore, host: str = "") -> None:
        self.store = store
        self.host = host  # the address to listen on

    async def start(self) -> NodeAddresses:
        return await self.store.listen(self.host)

    async def call(
        self,
        route: FetchRoute,
        method: Callable[Concatenate[NodeStore, P], Awaitable[T]],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> T:
        self.store.route = route
        return await method(self.store, *arguments, **options)

    def close(self) -> None:
        self.store.close()


class _NodeStoreActor(LocalNodeStore):
    """The Ray actor that holds a node's store. It uses the folder that the node's workers read."""

    def __init__(self, location: StoreLocation) -> None:
        folder = Path(location.folder)
        if not location.is_local:
            folder = claim_file_cache(location.cache_folder_under(session_folder() / "weights")).folder
        super().__init__(NodeStore(folder), ray.util.get_node_ip_address())


class RemoteNodeStore(NodeStoreHandle):
    """A store on another node. It is a process of its own, so an update outlives any replica there.

    The process ends with the controller. Its files stay, and a restarted controller starts another over them.
    """

    def __init__(self, node_id: str, location: StoreLocation) -> None:
        actor_class: Any = ray.remote(_NodeStoreActor)
        self._actor = actor_class.options(num_cpus=0, label_selector={"ray.io/node-id": node_id}).remote(location)

    async def start(self) -> NodeAddresses:
        addresses: NodeAddresses = await _result(self._actor.start.remote())
        return addresses

    async def call(
        self,
        route: FetchRoute,
        method: Callable[Concatenate[NodeStore, P], Awaitable[T]],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> T:
        result: T = await _result(self._actor.call.remote(route, method, *arguments, **options))
        return result

    def close(self) -> None:
        kill_actor(self._actor)


async def _result(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except RayTaskError as error:
        raise unwrap_task_error(error) from None
    except RayError:
        raise NodeStoreLostError("a node that held the weights was lost") from None
