"""The routes by which a trainer changes a model's weights, pauses it or puts it to sleep. They follow SGLang's API."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

from starlette.requests import Request
from starlette.responses import Response

from shoal.actors.gateway.fleet import FleetView, wait_for_controller
from shoal.actors.gateway.routes import uploads
from shoal.actors.gateway.server.http import BodyReader, json_response
from shoal.actors.protocol.control import TrainerReply
from shoal.actors.storage.files import StoreLocation, UploadedFile, UploadInbox
from shoal.actors.weights.handles.bucket import HandleBucket
from shoal.actors.weights.handles.formats import UpdateFromHandlesBody, read_sglang_handles
from shoal.actors.weights.handles.pool import HandleReaderPool
from shoal.actors.weights.staging import staging_budget_bytes
from shoal.api.errors import ApiError, from_api_error
from shoal.api.protocol import training as bodies
from shoal.api.protocol.openai import ModelScopedBody
from shoal.api.serialization.validation import validate_body
from shoal.configs.errors import FleetError, ShoalError
from shoal.engine.request import MemoryTag

Body = TypeVar("Body", bound=ModelScopedBody)


def with_success_field(
    handler: Callable[[Request], Awaitable[TrainerReply]],
) -> Callable[[Request], Awaitable[Response]]:
    """Returns a handler whose reply has `success` and `message`, whether the call is refused or not."""

    async def handle(request: Request) -> Response:
        try:
            return json_response({"success": True} | await handler(request))
        except ApiError as error:
            return json_response({"success": False, "message": str(error)} | error.body(), error.status)

    return handle


class WeightRoutes:
    """The handlers of the trainer's routes. Each validates its body, and has the controller do the work."""

    def __init__(
        self, fleet: FleetView, body_reader: BodyReader, inbox: UploadInbox, allowed_folders: tuple[str, ...]
    ) -> None:
        self._fleet = fleet
        self._body_reader = body_reader
        self._inbox = inbox
        self._handle_readers = HandleReaderPool()
        self._allowed_folders = allowed_folders
        self._controller = fleet.controller

    async def begin_update(self, request: Request) -> TrainerReply:
        """Opens an update. The reply says whether this gateway can read the trainer's shared memory."""
        body = await self._read(request, bodies.BeginUpdateBody)
        shared = bool(body.shared_memory and uploads.can_open_shared_memory(body.shared_memory))
        reply = await wait_for_controller(self._controller.begin_update.remote(self._model_name(body), body))
        return reply | {"shared_memory": shared}

    async def end_update(self, request: Request) -> TrainerReply:
        """Commits the open update."""
        options = await self._read(request, bodies.UpdateOptions)
        return await wait_for_controller(self._controller.end_update.remote(self._model_name(options), options))

    async def cancel_update(self, request: Request) -> TrainerReply:
        """Drops an update."""
        options = await self._read(request, bodies.UpdateOptions)
        return await wait_for_controller(self._controller.cancel_update.remote(self._model_name(options), options))

    async def roll_back(self, request: Request) -> TrainerReply:
        """Returns the model to its previous weights."""
        options = await self._read(request, bodies.UpdateOptions)
        return await wait_for_controller(self._controller.roll_back_weights.remote(self._model_name(options), options))

    async def init_update_group(self, request: Request) -> TrainerReply:
        """Has the fleet join a trainer's process group."""
        body = await self._read(request, bodies.InitUpdateGroupBody)
        return await wait_for_controller(self._controller.open_update_group.remote(self._model_name(body), body))

    async def destroy_update_group(self, request: Request) -> TrainerReply:
        """Has the fleet leave a trainer's process group."""
        body = await self._read(request, bodies.UpdateGroupBody)
        return await wait_for_controller(
            self._controller.close_update_group.remote(self._model_name(body), body.group_name)
        )

    async def update_from_distributed(self, request: Request) -> TrainerReply:
        """Has the fleet receive a bucket that the trainer broadcasts."""
        body = await self._read_bucket(request, bodies.UpdateFromDistributedBody)
        return await wait_for_controller(self._controller.update_from_broadcast.remote(self._model_name(body), body))

    async def update_from_node(self, request: Request) -> TrainerReply:
        """Adds a bucket that the trainer has sent straight to a node."""
        body = await self._read_bucket(request, bodies.UpdateFromNodeBody)
        return await wait_for_controller(self._controller.update_from_node.remote(self._model_name(body), body))

    async def wait_until_durable(self, request: Request) -> TrainerReply:
        """Returns once the current weights are durable."""
        body = await self._read(request, ModelScopedBody)
        label = await wait_for_controller(self._controller.make_weights_durable.remote(self._model_name(body)))
        return {"message": f"Version {label} is durable.", "weight_version": label}

    async def update_from_disk(self, request: Request) -> TrainerReply:
        """Commits the weights in a folder on Ray's head."""
        body = await self._read(request, bodies.UpdateFromDiskBody)
        return await wait_for_controller(
            self._controller.update_from_disk.remote(self._model_name(body), body, self._allowed_folders)
        )

    async def update_from_tensor(self, request: Request) -> TrainerReply:
        """Takes a bucket as a safetensors body, with its options in the query, or as tensor handles in a JSON body."""
        if request.headers.get("content-type", "").startswith("application/json"):
            body = await self._read_bucket(request, UpdateFromHandlesBody)
            return await self.stage_handles(body, functools.partial(read_sglang_handles, body))
        options = await self._read_bucket(request, bodies.UpdateOptions, in_query=True)
        return await self._upload(options, functools.partial(uploads.save_body, request))

    async def update_from_shared_memory(self, request: Request) -> TrainerReply:
        """Takes a bucket from the shared memory of a trainer on this host."""
        body = await self._read_bucket(request, bodies.UpdateFromSharedMemoryBody)

        async def save(path: Path, budget: int) -> None:
            await asyncio.to_thread(uploads.save_shared_memory, body.name, body.size, path, budget)

        return await self._upload(body, save)

    async def update_weight_version(self, request: Request) -> TrainerReply:
        """Gives the current weights another label."""
        body = await self._read(request, bodies.UpdateWeightVersionBody)
        model = self._model_name(body)
        await wait_for_controller(
            self._controller.set_version_label.remote(model, body.new_version, body.abort_all_requests)
        )
        return {"message": f"The weights are labelled {body.new_version}.", "new_version": body.new_version}

    async def pause_generation(self, request: Request) -> TrainerReply:
        """Pauses the model."""
        body = await self._read(request, bodies.PauseGenerationBody)
        reply = await wait_for_controller(self._controller.pause_generation.remote(self._model_name(body), body.mode))
        return reply | {"status": "ok"}

    async def continue_generation(self, request: Request) -> TrainerReply:
        """Ends the pause, and commits the buckets that came during it."""
        body = await self._read(request, bodies.ContinueGenerationBody)
        reply = await wait_for_controller(self._controller.continue_generation.remote(self._model_name(body)))
        return reply | {"status": "ok"}

    async def sleep(self, request: Request) -> TrainerReply:
        """Releases the memory of the weights, the KV cache, or both."""
        return await self._set_asleep(request, True)

    async def wake(self, request: Request) -> TrainerReply:
        """Takes the released memory again."""
        return await self._set_asleep(request, False)

    async def abort_request(self, request: Request) -> TrainerReply:
        """Aborts the requests that the body's `rid` names, or all requests if it sets `abort_all`."""
        body = await self._read(request, bodies.AbortRequestBody)
        if not (body.abort_all or body.rid):
            raise ApiError("give a rid, or abort_all")
        model = self._model_name(body)
        await wait_for_controller(
            self._controller.abort_requests.remote(model, "all" if body.abort_all else "named", body.rid)
        )
        return {"message": "No such request is left."}

    async def flush_cache(self, request: Request) -> TrainerReply:
        """Empties the prefix caches."""
        body = await self._read(request, bodies.FlushCacheBody)
        await wait_for_controller(self._controller.flush_cache.remote(self._model_name(body)))
        return {"message": "Cache flushed."}

    async def check_weights(self, request: Request) -> TrainerReply:
        """Takes or compares checksums of the weights."""
        body = await self._read(request, bodies.CheckWeightsBody)
        return await wait_for_controller(self._controller.check_weights.remote(self._model_name(body), body.action))

    async def get_weights_by_name(self, request: Request) -> Response:
        """Returns the first rows of one tensor."""
        body = await self._read(request, bodies.GetWeightsByNameBody)
        numbers = await wait_for_controller(
            self._controller.peek_weights.remote(self._model_name(body), body.name, body.truncate_size)
        )
        return await asyncio.to_thread(json_response, numbers)

    async def _set_asleep(self, request: Request, asleep: bool) -> TrainerReply:
        body = await self._read(request, bodies.MemoryOccupationBody)
        tags = body.tags or get_args(MemoryTag)
        await wait_for_controller(self._controller.set_asleep.remote(self._model_name(body), tags, asleep))
        return {"message": "The memory is released." if asleep else "The memory is taken again."}

    async def _upload(
        self, options: bodies.UpdateOptions, save: Callable[[Path, int], Awaitable[None]]
    ) -> TrainerReply:
        """Has `save` write a bucket to a file, within a budget in bytes, and hands that file to the controller."""

        @contextlib.asynccontextmanager
        async def receive(store: StoreLocation, budget: int) -> AsyncIterator[UploadedFile]:
            async with self._inbox.new_file(store) as (path, upload):
                await save(path, budget)
                yield upload

        return await self._stage(options, receive)

    async def stage_handles(self, options: bodies.UpdateOptions, read: Callable[[], HandleBucket]) -> TrainerReply:
        """Takes a bucket from a trainer's memory. `read` parses the call's handles, on a thread."""

        @contextlib.asynccontextmanager
        async def receive(store: StoreLocation, budget: int) -> AsyncIterator[UploadedFile]:
            async with self._handle_readers.receive(await asyncio.to_thread(read), store, budget) as upload:
                yield upload

        return await self._stage(options, receive)

    async def _stage(
        self,
        options: bodies.UpdateOptions,
        receive: Callable[[StoreLocation, int], contextlib.AbstractAsyncContextManager[UploadedFile]],
    ) -> TrainerReply:
        """Hands the controller the file that `receive` yields for a store and a budget in bytes.

        The controller is told of the bucket before it is read, so that no commit can overtake it.
        """
        model = self._fleet.get_model(options.model)
        gateway_target = model.pause_control.target
        assert gateway_target
        # The ticket pairs the two calls: `stage_upload` announces the bucket and waits, and `deliver_upload` then
        # gives it the file or an error.
        ticket = secrets.token_hex(8)
        call = self._controller.stage_upload.remote(model.name, options, self._fleet.id, ticket)
        reply = asyncio.ensure_future(wait_for_controller(call))
        # This error is what the controller gets if `receive` is cancelled or fails unexpectedly.
        delivery: UploadedFile | ShoalError = FleetError("the gateway could not take a bucket")
        async with contextlib.AsyncExitStack() as stack:
            try:
                budget = staging_budget_bytes(model.frontend.model_config)
                delivery = await stack.enter_async_context(receive(gateway_target.store, budget))
            except ApiError as error:
                delivery = from_api_error(error)
            except ShoalError as error:
                delivery = error
            finally:
                await wait_for_controller(self._controller.deliver_upload.remote(model.name, ticket, delivery))
            return await reply

    async def _read_bucket(self, request: Request, schema: type[Body], in_query: bool = False) -> Body:
        """Reads the fields of a call that carries a bucket. If they are invalid, the bucket's update is dropped."""
        fields: dict[str, Any] = dict(request.query_params)
        try:
            if not in_query:
                fields |= await self._body_reader.read(request, dict)
            return validate_body(schema, fields)
        except ApiError as error:
            with contextlib.suppress(ApiError):
                options = validate_body(
                    bodies.UpdateOptions, {key: fields.get(key) for key in ("model", "transaction")}
                )
                await wait_for_controller(
                    self._controller.reject_bucket.remote(self._model_name(options), options, str(error))
                )
            raise

    async def _read(self, request: Request, schema: type[Body]) -> Body:
        """Validates a call's fields, which may be in its query or in its optional JSON body."""
        return await self._body_reader.read(
            request, lambda content: validate_body(schema, {**request.query_params, **content}), optional=True
        )

    def _model_name(self, body: ModelScopedBody) -> str:
        return self._fleet.get_model(body.model).name
