"""The routes that load, replace and unload adapters: vLLM's under /v1, and SGLang's."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from shoal.actors.gateway import uploads
from shoal.actors.gateway.fleet import Fleet, Model
from shoal.actors.gateway.http import BodyReader, Handler, json_response
from shoal.actors.weights.depot import Inbox
from shoal.actors.weights.staging import staging_budget
from shoal.api.adapters import LoadBody, Naming, UnloadBody
from shoal.api.errors import ApiError, quoted
from shoal.api.parsing import validate

Change = Callable[[Request], Awaitable[tuple[Model, str, str | None]]]  # the adapter's name, and its id if it has one


def as_vllm(change: Change) -> Handler:
    async def handle(request: Request) -> Response:
        _, name, adapter = await change(request)
        return PlainTextResponse(f"Success: the adapter {quoted(name)} is {'loaded' if adapter else 'unloaded'}.")

    return handle


def as_sglang(change: Change) -> Handler:
    async def handle(request: Request) -> Response:
        try:
            model, _, adapter = await change(request)
        except ApiError as error:
            refusal = {"success": False, "error_message": str(error)} | error.body()
            return json_response(refusal, 400 if error.status == 404 else error.status)
        loaded = {name: entry.source for name, entry in model.adapters.entries.items()}
        return json_response({"success": True, "error_message": "", "loaded_adapters": loaded, "adapter_id": adapter})

    return handle


def _query_fields(request: Request) -> dict[str, object]:
    """Returns a query's fields. A list of tenants repeats its key, and an empty list is written `tenants=`."""
    fields: dict[str, object] = dict(request.query_params)
    if "tenants" in fields:
        fields["tenants"] = [tenant for tenant in request.query_params.getlist("tenants") if tenant]
    return fields


class AdapterRoutes:
    def __init__(self, fleet: Fleet, bodies: BodyReader, inbox: Inbox, allowed: tuple[str, ...]) -> None:
        self._fleet, self._bodies, self._inbox, self._allowed = fleet, bodies, inbox, allowed

    async def load(self, request: Request) -> tuple[Model, str, str]:
        body = await self._bodies.read(request, lambda content: validate(LoadBody, content))
        model = self._owner(body)
        adapter = await self._fleet.ask_desk(model, "registry.load", body, body.lora_path, self._allowed)
        return model, body.lora_name, adapter

    async def push(self, request: Request) -> tuple[Model, str, str]:
        try:
            naming = validate(Naming, _query_fields(request))
            model = self._owner(naming)
        except ApiError as error:
            await uploads.skip_body(request)
            hint = "; this route takes its fields in the query, and safetensors as its body, never a pickle"
            raise ApiError(f"{error}{hint * ('lora_name' not in request.query_params)}", error.status) from None
        async with self._inbox.new_file(model.adapters.catalog.store) as (path, upload):
            await uploads.save_body(request, path, staging_budget(model.frontend.card))
            return model, naming.lora_name, await self._fleet.ask_desk(model, "registry.take", naming, upload)

    async def unload(self, request: Request) -> tuple[Model, str, None]:
        body = await self._bodies.read(request, lambda content: validate(UnloadBody, content))
        model = self._fleet.model(body.model) if body.model else self._fleet.owner_of(body.lora_name, None)
        if not model or body.lora_name not in model.adapters.entries:
            raise ApiError(f"there is no adapter {quoted(body.lora_name)}", 404, param="lora_name")
        await self._fleet.ask_desk(model, "registry.unload", body.lora_name)
        return model, body.lora_name, None

    def _owner(self, naming: Naming) -> Model:
        """Returns the model that an adapter is for, once its tenants are known to exist."""
        for tenant in naming.tenants or ():
            if not tenant or tenant not in self._fleet.accounts:
                raise ApiError(f"there is no tenant {quoted(tenant)}", param="tenants")
        return (not naming.model and self._fleet.owner_of(naming.lora_name, None)) or self._fleet.model(naming.model)
