"""The controller's side of an update that is being staged. It sends each bucket to a node, and touches no tensor."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from shoal.actors.policies.weight_placement import HEAD, StagingPlan
from shoal.actors.storage.files import UploadedFile
from shoal.actors.weights.nodes.node_store import NodeStore, UpdateSpec
from shoal.actors.weights.nodes.table import NodeStoreTable
from shoal.actors.weights.staging import TensorHeaders
from shoal.configs.errors import RefusedError
from shoal.models.loading.headers import TensorHeader

P = ParamSpec("P")


class StagingArea:
    """One update's parts on the nodes of its plan, from its first bucket until it is committed or dropped."""

    def __init__(self, nodes: NodeStoreTable, plan: StagingPlan, spec: UpdateSpec) -> None:
        self.stamp = spec.stamp
        self.plan = plan
        self.files: dict[str, None] = {}  # the names of the files that hold finished tensors, in order of arrival
        self.replaces_all = False  # whether the update must bring every tensor that the model requires
        self._nodes = nodes
        self._spec = spec
        self._opening: dict[str, asyncio.Task[None]] = {}  # by node
        self._takes_uploads = False
        nodes.add(plan.nodes)

    def close(self) -> None:
        """Has the nodes forget the update. Its files stay until they are pruned."""
        for node_id in self._opening:
            self._nodes.call_in_background(node_id, NodeStore.close_update, self.stamp)

    async def accept_uploads(self) -> dict[str, Any] | None:
        """Returns where a trainer should send each tensor, or None if the update is staged on the head alone."""
        if self.plan.nodes == [HEAD]:
            return None

        async def accept(node_id: str) -> dict[str, str]:
            await self._open(node_id)
            return (await self._nodes.call(node_id, NodeStore.accept_uploads, self.stamp))._asdict()

        endpoints = await asyncio.gather(*map(accept, self.plan.nodes))
        self._takes_uploads = True
        numbers = {node_id: number for number, node_id in enumerate(self.plan.nodes)}
        return {"nodes": endpoints, "prefixes": {name: numbers[node] for name, node in self.plan.by_prefix.items()}}

    async def add_received(self, node_number: int, name: str) -> None:
        """Adds a bucket that the trainer has sent to one of the nodes that `accept_uploads` listed."""
        if not self._takes_uploads or node_number >= len(self.plan.nodes):
            raise RefusedError(f"/begin_weight_update gave no node {node_number} for this update")
        await self._add(self.plan.nodes[node_number], NodeStore.add_received, name)

    async def add_upload(self, upload: UploadedFile, origin: str) -> None:
        """Adds a bucket that a gateway or a broadcast receiver holds. `origin` is what errors call it."""
        await self._add(self.plan.main_node, NodeStore.add_upload, upload, origin)

    async def add_copy(self, source: Path) -> None:
        """Adds a copy of a file on the head."""
        await self._add(HEAD, NodeStore.add_copy, source)

    async def seal(self, base: TensorHeaders) -> str:
        """Has the main node write the manifest of `base` with this update on top, and returns the manifest's name."""
        main_node = self.plan.main_node
        await self._open(main_node)
        elsewhere: dict[str, TensorHeader] = {}
        for node_id in self._opening.keys() - {main_node}:
            elsewhere |= await self._nodes.call(node_id, NodeStore.finished_tensors, self.stamp)
        name = await self._nodes.call(main_node, NodeStore.seal, self.stamp, base, elsewhere, self.replaces_all)
        await asyncio.gather(*map(self._nodes.update_listing, self._opening))
        return name

    async def _open(self, node_id: str) -> None:
        if node_id not in self._opening:
            self._opening[node_id] = asyncio.ensure_future(self._nodes.call(node_id, NodeStore.open_update, self._spec))
        await self._opening[node_id]

    async def _add(
        self,
        node_id: str,
        method: Callable[Concatenate[NodeStore, str, P], Awaitable[list[str]]],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> None:
        await self._open(node_id)
        self.files |= dict.fromkeys(await self._nodes.call(node_id, method, self.stamp, *arguments, **options))
