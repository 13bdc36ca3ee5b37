"""The routes that load, replace and unload adapters: vLLM's under /v1, and SGLang's."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from shoal.actors.gateway.fleet import FleetView, ServedModel
from shoal.actors.gateway.routes import uploads
from shoal.actors.gateway.server.http import BodyReader, RouteHandler, json_response
from shoal.actors.storage.files import UploadInbox
from shoal.actors.weights.staging import staging_budget_bytes
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.protocol.lora import LoadLoraBody, LoraLoadOptions, UnloadLoraBody
from shoal.api.serialization.validation import validate_body

LoraOperation = Callable[
    [Request], Awaitable[tuple[ServedModel, str, str | None]]
]  # the adapter's name, and its id if it has one


def with_vllm_reply(change: LoraOperation) -> RouteHandler:
    async def handle(request: Request) -> Response:
        _, name, adapter = await change(request)
        return PlainTextResponse(
            f"Success: the adapter {quote_for_error(name)} is {'loaded' if adapter else 'unloaded'}."
        )

    return handle


def with_sglang_reply(change: LoraOperation) -> RouteHandler:
    async def handle(request: Request) -> Response:
        try:
            model, _, adapter = await change(request)
        except ApiError as error:
            refusal = {"success": False, "error_message": str(error)} | error.body()
            return json_response(refusal, 400 if error.status == 404 else error.status)
        loaded = {name: entry.source for name, entry in model.lora_resolver.entries.items()}
        return json_response({"success": True, "error_message": "", "loaded_adapters": loaded, "adapter_id": adapter})

    return handle


def _query_fields(request: Request) -> dict[str, object]:
    """Returns a query's fields. A list of tenants repeats its key, and an empty list is written `tenants=`."""
    fields: dict[str, object] = dict(request.query_params)
    if "tenants" in fields:
        fields["tenants"] = [tenant for tenant in request.query_params.getlist("tenants") if tenant]
    return fields


class LoraRoutes:
    def __init__(self, fleet: FleetView, bodies: BodyReader, inbox: UploadInbox, allowed: tuple[str, ...]) -> None:
        self._fleet, self._bodies, self._inbox, self._allowed = fleet, bodies, inbox, allowed

    async def load(self, request: Request) -> tuple[ServedModel, str, str]:
        body = await self._bodies.read(request, lambda content: validate_body(LoadLoraBody, content))
        model = self._owner(body)
        adapter = await self._fleet.call_model_control(model, "registry.load", body, body.lora_path, self._allowed)
        return model, body.lora_name, adapter

    async def load_from_tensors(self, request: Request) -> tuple[ServedModel, str, str]:
        try:
            naming = validate_body(LoraLoadOptions, _query_fields(request))
            model = self._owner(naming)
        except ApiError as error:
            await uploads.discard_body(request)
            hint = "; this route takes its fields in the query, and safetensors as its body, never a pickle"
            raise ApiError(f"{error}{hint * ('lora_name' not in request.query_params)}", error.status) from None
        async with self._inbox.new_file(model.lora_resolver.catalog.store) as (path, upload):
            await uploads.save_body(request, path, staging_budget_bytes(model.frontend.model_config))
            return (
                model,
                naming.lora_name,
                await self._fleet.call_model_control(model, "registry.load_uploaded", naming, upload),
            )

    async def unload(self, request: Request) -> tuple[ServedModel, str, None]:
        body = await self._bodies.read(request, lambda content: validate_body(UnloadLoraBody, content))
        model = (
            self._fleet.get_model(body.model)
            if body.model
            else self._fleet.find_model_with_adapter(body.lora_name, None)
        )
        if not model or body.lora_name not in model.lora_resolver.entries:
            raise ApiError(f"there is no adapter {quote_for_error(body.lora_name)}", 404, param="lora_name")
        await self._fleet.call_model_control(model, "registry.unload", body.lora_name)
        return model, body.lora_name, None

    def _owner(self, naming: LoraLoadOptions) -> ServedModel:
        """Returns the model that an adapter is for, once its tenants are known to exist."""
        for tenant in naming.tenants or ():
            if not tenant or tenant not in self._fleet.accounts:
                raise ApiError(f"there is no tenant {quote_for_error(tenant)}", param="tenants")
        return (
            not naming.model and self._fleet.find_model_with_adapter(naming.lora_name, None)
        ) or self._fleet.get_model(naming.model)
