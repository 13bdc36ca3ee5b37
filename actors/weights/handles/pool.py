"""Has a bucket of tensor handles read on the node whose memory they point to.

Each node's reader is a Ray actor of its own, since a wrong CUDA handle can break the process that opens it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.actors.protocol.controller_client import session_folder
from shoal.actors.protocol.remote_methods import kill_actor, remote_method
from shoal.actors.storage.files import StoreLocation, UploadedFile, UploadInbox
from shoal.actors.weights.handles.bucket import HandleBucket, SharedStorage, TensorHandle, shared_path
from shoal.configs.errors import FleetError, RefusedError, ShoalError, first_line

_ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
_SEARCH_SECONDS = 60

_StoragesByNode = dict[str, set[SharedStorage]]


def _storages_on_this_node(storages: Collection[SharedStorage]) -> set[SharedStorage]:
    return {storage for storage in storages if shared_path(storage).exists()}


class _HandleReaderActor:
    """The Ray actor that reads handles on one node, and holds the files that it has written."""

    def __init__(self) -> None:
        from shoal.actors.weights.handles.reader import HandleReader  # here, so that the gateway need not load torch

        self._reader = HandleReader()
        self._inbox = UploadInbox(session_folder() / "inbox", ray.util.get_node_ip_address())
        self._read_lock = asyncio.Lock()
        self._file_removers: dict[UploadedFile, contextlib.AsyncExitStack] = {}

    @remote_method
    async def find(self, storages: set[SharedStorage]) -> set[SharedStorage]:
        return _storages_on_this_node(storages)

    @remote_method
    async def read(
        self, tensors: dict[str, TensorHandle], storages: set[SharedStorage], notes: str | None, store: StoreLocation
    ) -> UploadedFile:
        """Writes the tensors to a file, which stays until it is passed to `discard`, and releases the storages."""
        async with self._read_lock, contextlib.AsyncExitStack() as stack:
            path, upload = await stack.enter_async_context(self._inbox.new_file(store))
            await asyncio.to_thread(self._reader.write_bucket, tensors, storages, notes, path)
            self._file_removers[upload] = stack.pop_all()
            return upload

    @remote_method
    async def release(self, storages: set[SharedStorage]) -> None:
        self._reader.release(storages)

    @remote_method
    async def discard(self, upload: UploadedFile) -> None:
        await self._file_removers.pop(upload).aclose()


class HandleReaderPool:
    """The readers that this process has started, one on each node that a trainer has sent handles from."""

    def __init__(self) -> None:
        self._readers: dict[str, _HandleReaderActor] = {}  # by node id

    @contextlib.asynccontextmanager
    async def receive(
        self, bucket: HandleBucket, store: StoreLocation, budget_bytes: int
    ) -> AsyncIterator[UploadedFile]:
        """Yields a bucket as a file, which is removed on exit. By then the trainer may reuse its memory.

        Raises RefusedError for handles that cannot be opened, and FleetError if the file cannot be written.
        """
        total_bytes = sum(copies[0].num_bytes for copies in bucket.copies.values())
        if total_bytes > budget_bytes:
            raise RefusedError(f"the bucket's {total_bytes} bytes are over the budget of {budget_bytes}")
        storages_by_node = await self._locate(bucket.storages)
        node_id, tensors = _choose_copies(bucket, storages_by_node)
        storages = storages_by_node.pop(node_id, set())
        for other_node_id, unread in storages_by_node.items():
            self._reader_on(other_node_id).release.remote(unread)
        reader = self._reader_on(node_id)
        with self._translate_errors(node_id, reader):
            upload = await reader.read.remote(tensors, storages, bucket.notes, store)
        try:
            yield upload
        finally:
            reader.discard.remote(upload)

    async def _locate(self, storages: set[SharedStorage]) -> _StoragesByNode:
        """Returns the storages by the node that has their file in /dev/shm. Those on no node are left out.

        It asks the readers first, and the cluster's other nodes only for storages that are still missing.
        """
        located: _StoragesByNode = {}
        missing = set(storages)

        def record(node_id: str, found: set[SharedStorage]) -> None:
            if found & missing:
                located[node_id] = found & missing
                missing.difference_update(found)

        for node_id, reader in list(self._readers.items()):
            with contextlib.suppress(FleetError), self._translate_errors(node_id, reader):
                if missing:
                    record(node_id, await reader.find.remote(missing))
        if missing:
            for node_id, found in await _search_nodes(missing, skipped_nodes=set(located)):
                record(node_id, found)
        return located

    def _reader_on(self, node_id: str) -> _HandleReaderActor:
        if node_id not in self._readers:
            actor_class: Any = ray.remote(_HandleReaderActor)
            self._readers[node_id] = actor_class.options(runtime_env=_ALL_GPUS_VISIBLE, **_on_node(node_id)).remote()
        return self._readers[node_id]

    @contextlib.contextmanager
    def _translate_errors(self, node_id: str, reader: _HandleReaderActor) -> Iterator[None]:
        """Turns Ray's errors into ShoalErrors. A reader that has failed in another way is replaced."""
        try:
            yield
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, ShoalError):
                raise error.cause from None
            kill_actor(reader)
            if self._readers.get(node_id) is reader:
                del self._readers[node_id]
            if isinstance(error, RayTaskError) and isinstance(error.cause, Exception):
                raise RefusedError(f"the tensors' handles could not be opened: {first_line(error.cause)}") from None
            raise FleetError("the process that was reading the tensors' handles died") from None


def _on_node(node_id: str) -> dict[str, Any]:
    """Returns Ray's options for a task or actor that runs on a node, and fails if that node has gone."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


async def _search_nodes(storages: set[SharedStorage], skipped_nodes: set[str]) -> list[tuple[str, set[SharedStorage]]]:
    """Returns the storages on each node that answers. Nodes with GPUs come first, in case several share /dev/shm."""
    nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
    nodes.sort(key=lambda node: "GPU" not in node["Resources"])
    node_ids = [node["NodeID"] for node in nodes if node["NodeID"] not in skipped_nodes]
    task: Any = ray.remote(_storages_on_this_node)
    calls = [task.options(**_on_node(node_id)).remote(storages) for node_id in node_ids]
    answers = await asyncio.gather(*(asyncio.wait_for(call, _SEARCH_SECONDS) for call in calls), return_exceptions=True)
    return [(node_id, found) for node_id, found in zip(node_ids, answers, strict=True) if isinstance(found, set)]


def _choose_copies(bucket: HandleBucket, storages_by_node: _StoragesByNode) -> tuple[str, dict[str, TensorHandle]]:
    """Returns a node that has a copy of every tensor, and the first such copy of each. Raises RefusedError."""
    if not bucket.copies:
        return next(iter(storages_by_node), ray.get_runtime_context().get_node_id()), {}
    for node_id, storages in storages_by_node.items():
        chosen: dict[str, TensorHandle] = {}
        for name, copies in bucket.copies.items():
            if copy := next((copy for copy in copies if copy.storage in storages), None):
                chosen[name] = copy
        if len(chosen) == len(bucket.copies):
            return node_id, chosen
    raise RefusedError(
        "no node of the fleet's Ray cluster has all of the bucket's tensors; the trainer must run on such a node, "
        "share its /dev/shm, and keep the tensors until this call returns"
    )
