"""One model's adapters, as a gateway knows them."""

from dataclasses import replace

from shoal.actors.gateway.routing.router import Router
from shoal.actors.protocol.lora_messages import LoraCatalog, LoraEntry
from shoal.api.errors import ApiError, quote_for_error
from shoal.api.outputs.output_processor import OutputProcessor


class LoraResolver:
    catalog: LoraCatalog

    def __init__(self, dispatcher: Router) -> None:
        self._dispatcher = dispatcher
        self.entries: dict[str, LoraEntry] = {}

    def apply_catalog(self, catalog: LoraCatalog) -> set[str]:
        """Gives the ids that calls still use."""
        self.catalog, self.entries = catalog, catalog.entries
        return {stream.adapter for stream in self._dispatcher.streams()}

    @property
    def public_catalog(self) -> LoraCatalog:
        """The catalog without the adapters that are bound to tenants, for places that anyone can read."""
        return replace(self.catalog, entries={name: entry for name, entry in self.entries.items() if not entry.tenants})

    def find(self, name: str, tenant: str | None) -> LoraEntry | None:
        """Returns the adapter if that tenant may use it. None is the operator, who may use all.

        SGLang's clients write MODEL:ADAPTER.
        """
        for own_name in (name, name.removeprefix(f"{self._dispatcher.settings.name}:")):
            entry = self.entries.get(own_name)
            if entry and (tenant is None or not entry.tenants or tenant in entry.tenants):
                return entry
        return None

    def resolve(self, job: OutputProcessor, tenant: str | None) -> None:
        """Puts ids in place of names. The calls must be opened before anything else runs, so that `learn` sees them."""
        for choice in job.choices.values():
            if name := choice.request.adapter:
                if not (entry := self.find(name, tenant)):
                    status, param = (404, "model") if name == job.body.model else (400, "lora_path")
                    raise ApiError(
                        f"there is no adapter {quote_for_error(name)}", status, param=param, code="model_not_found"
                    )
                choice.request = replace(choice.request, adapter=entry.id)
