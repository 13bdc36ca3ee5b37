"""The routes that load, replace and unload adapters: vLLM's under /v1, and SGLang's."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from shoal.actors.gateway.fleet import FleetView, ServedModel, controller_result
from shoal.actors.gateway.routes import uploads
from shoal.actors.gateway.server.http import BodyReader, RouteHandler, json_response
from shoal.actors.storage.files import UploadInbox
from shoal.actors.weights.staging import staging_budget_bytes
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.protocol.lora import LoadLoraBody, LoraLoadOptions, UnloadLoraBody
from shoal.api.serialization.validation import validate_body

# A load or an unload. It returns the model, the adapter's name, and the adapter's id unless it was unloaded.
LoraOperation = Callable[[Request], Awaitable[tuple[ServedModel, str, str | None]]]


def with_vllm_reply(operation: LoraOperation) -> RouteHandler:
    """Returns a handler that runs an operation, and replies in plain text as vLLM does."""

    async def handle(request: Request) -> Response:
        _, name, adapter_id = await operation(request)
        return PlainTextResponse(
            f"Success: the adapter {quote_for_error(name)} is {'loaded' if adapter_id else 'unloaded'}."
        )

    return handle


def with_sglang_reply(operation: LoraOperation) -> RouteHandler:
    """Returns a handler that runs an operation, and replies with SGLang's JSON for both success and refusal."""

    async def handle(request: Request) -> Response:
        try:
            model, _, adapter_id = await operation(request)
        except ApiError as error:
            refusal = {"success": False, "error_message": str(error)} | error.body()
            return json_response(refusal, 400 if error.status == 404 else error.status)
        loaded = {name: entry.source for name, entry in model.lora_resolver.entries.items()}
        return json_response(
            {"success": True, "error_message": "", "loaded_adapters": loaded, "adapter_id": adapter_id}
        )

    return handle


def _query_fields(request: Request) -> dict[str, object]:
    """Returns a query's fields. A list of tenants repeats its key, and an empty list is written `tenants=`."""
    fields: dict[str, object] = dict(request.query_params)
    if "tenants" in fields:
        fields["tenants"] = [tenant for tenant in request.query_params.getlist("tenants") if tenant]
    return fields


class LoraRoutes:
    """The operations behind the adapter routes. Each is a `LoraOperation`."""

    def __init__(
        self, fleet: FleetView, body_reader: BodyReader, inbox: UploadInbox, allowed_folders: tuple[str, ...]
    ) -> None:
        self._fleet = fleet
        self._body_reader = body_reader
        self._inbox = inbox
        self._allowed_folders = allowed_folders

    async def load(self, request: Request, always_replaces: bool = False) -> tuple[ServedModel, str, str]:
        """Loads an adapter from a folder on Ray's head, or from the hub. `always_replaces` implies `load_inplace`."""
        body = await self._body_reader.read(request, lambda content: validate_body(LoadLoraBody, content))
        body.load_inplace |= always_replaces
        model = self._model_for(body)
        call = self._fleet.controller.load_adapter.remote(model.name, body, body.lora_path, self._allowed_folders)
        adapter_id = await controller_result(call, timeout_seconds=None)
        return model, body.lora_name, adapter_id

    async def load_from_tensors(self, request: Request) -> tuple[ServedModel, str, str]:
        """Loads an adapter whose safetensors file is the request's body."""
        try:
            options = validate_body(LoraLoadOptions, _query_fields(request))
            model = self._model_for(options)
        except ApiError as error:
            await uploads.discard_body(request)
            message = str(error)
            if "lora_name" not in request.query_params:
                message += "; this route takes its fields in the query, and safetensors as its body, never a pickle"
            raise ApiError(message, error.status) from None
        async with self._inbox.new_file(model.lora_resolver.catalog.store) as (path, upload):
            await uploads.save_body(request, path, staging_budget_bytes(model.frontend.model_config))
            call = self._fleet.controller.load_uploaded_adapter.remote(model.name, options, upload)
            adapter_id = await controller_result(call, timeout_seconds=None)
        return model, options.lora_name, adapter_id

    async def unload(self, request: Request) -> tuple[ServedModel, str, None]:
        """Unloads an adapter, from whichever model has it unless the body names one."""
        body = await self._body_reader.read(request, lambda content: validate_body(UnloadLoraBody, content))
        model: ServedModel | None
        if body.model:
            model = self._fleet.get_model(body.model)
        else:
            model = self._fleet.find_model_with_adapter(body.lora_name, None)
        if not model or body.lora_name not in model.lora_resolver.entries:
            raise ApiError(f"there is no adapter {quote_for_error(body.lora_name)}", 404, param="lora_name")
        call = self._fleet.controller.unload_adapter.remote(model.name, body.lora_name)
        await controller_result(call, timeout_seconds=None)
        return model, body.lora_name, None

    def _model_for(self, options: LoraLoadOptions) -> ServedModel:
        """Returns the model that an adapter is for. Raises ApiError if the options name an unknown tenant.

        If the options name no model, it is the model that already has an adapter of that name, or else the only one.
        """
        for tenant in options.tenants or ():
            if not tenant or tenant not in self._fleet.accounts:
                raise ApiError(f"there is no tenant {quote_for_error(tenant)}", param="tenants")
        owner = None if options.model else self._fleet.find_model_with_adapter(options.lora_name, None)
        return owner or self._fleet.get_model(options.model)
