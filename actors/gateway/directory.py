"""One model's adapters, as a gateway knows them."""

from dataclasses import replace

from shoal.actors.adapters.catalog import Catalog, Entry
from shoal.actors.gateway.dispatch import Dispatcher
from shoal.api.errors import ApiError, quoted
from shoal.api.job import Job


class Directory:
    catalog: Catalog

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.entries: dict[str, Entry] = {}

    def learn(self, catalog: Catalog) -> set[str]:
        """Gives the ids that calls still use."""
        self.catalog, self.entries = catalog, catalog.entries
        return {stream.adapter for stream in self._dispatcher.streams()}

    def find(self, name: str) -> Entry | None:
        """SGLang's clients write MODEL:ADAPTER."""
        return self.entries.get(name) or self.entries.get(name.removeprefix(f"{self._dispatcher.settings.name}:"))

    def resolve(self, job: Job, tenant: str | None) -> None:
        """Puts ids in place of names. The calls must be opened before anything else runs, so that `learn` sees them."""
        for choice in job.choices.values():
            if name := choice.request.adapter:
                if not (entry := self.find(name)):
                    status, param = (404, "model") if name == job.body.model else (400, "lora_path")
                    raise ApiError(f"there is no adapter {quoted(name)}", status, param=param, code="model_not_found")
                choice.request = replace(choice.request, adapter=entry.id)
