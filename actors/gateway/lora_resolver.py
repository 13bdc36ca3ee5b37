"""Resolves the LoRA adapter names in requests to the ids that replicas use."""

from dataclasses import replace

from shoal.actors.gateway.routing.router import Router
from shoal.actors.protocol.lora_messages import LoraCatalog, LoraEntry
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.outputs.output_processor import OutputProcessor


class LoraResolver:
    """A gateway's copy of one model's adapter catalog, which the controller keeps up to date."""

    catalog: LoraCatalog

    def __init__(self, router: Router) -> None:
        self._router = router
        self.entries: dict[str, LoraEntry] = {}

    def apply_catalog(self, catalog: LoraCatalog) -> set[str]:
        """Replaces the catalog. Returns the adapter ids that unfinished streams still use, for the controller.

        The controller keeps the files of these adapters, even if they have been unloaded or replaced.
        """
        self.catalog = catalog
        self.entries = catalog.entries
        return {stream.adapter for stream in self._router.streams()}

    @property
    def public_catalog(self) -> LoraCatalog:
        """The catalog without the adapters that are bound to tenants, for places that anyone can read."""
        return replace(self.catalog, entries={name: entry for name, entry in self.entries.items() if not entry.tenants})

    def find(self, name: str, tenant: str | None) -> LoraEntry | None:
        """Returns the named adapter if the tenant may use it. A tenant of None is the operator, who may use all.

        The name may also have the form MODEL:ADAPTER, which SGLang's clients send.
        """
        for adapter_name in (name, name.removeprefix(f"{self._router.settings.name}:")):
            entry = self.entries.get(adapter_name)
            if entry and (tenant is None or not entry.tenants or tenant in entry.tenants):
                return entry
        return None

    def resolve(self, processor: OutputProcessor, tenant: str | None) -> None:
        """Replaces each request's adapter name with the adapter's id. Raises ApiError for an unknown name.

        The caller must submit the requests before its next `await`, so that `apply_catalog` sees their ids in use.
        """
        for choice in processor.choices.values():
            name = choice.request.adapter
            if not name:
                continue
            entry = self.find(name, tenant)
            if not entry:
                message = f"there is no adapter {quote_for_error(name)}"
                if name == processor.body.model:
                    raise ApiError(message, 404, param="model", code="model_not_found")
                raise ApiError(message, 400, param="lora_path", code="model_not_found")
            choice.request = replace(choice.request, adapter=entry.id)
