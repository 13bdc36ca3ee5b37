"""What the fleet says of itself while it is under load: how many replicas are ready, and what their steps take."""

import contextlib
import json
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from shoal.configs.engine import StartupError
from shoal.engine.request import Work
from shoal.ops.calls import call
from shoal.ops.served import Served
from shoal.ops.simulate.cost import ReplicaModel, fit_cost

_POLL_SECONDS = 0.5


class Watch:
    """Without the right to /admin/status, it still counts replicas."""

    def __init__(self, served: Served, admin_key: str | None) -> None:
        self._served, self._key = served, admin_key
        self._counts: list[tuple[float, float]] = []  # the time, and the ready replicas
        self._latest: dict[str, Work] = {}
        self._windows: list[Work] = []
        self._limits: tuple[int, int, int, bool] | None = None
        self._page_size = 0
        self.refusal: str | None = None
        try:
            self._read_status()
        except StartupError as error:
            self.refusal = str(error)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def poll() -> None:
            while not done.wait(_POLL_SECONDS):
                with contextlib.suppress(StartupError):  # the controller may be restarting
                    self._counts.append((time.time(), self._read_metrics() if self.refusal else self._read_status()))

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def replicas(self, began: float, ended: float) -> float:
        within = [count for at, count in self._counts if began <= at <= ended]
        return statistics.fmean(within or [count for _, count in self._counts[-1:]] or [0])

    def replica_model(self) -> ReplicaModel | None:
        fitted = fit_cost(self._windows, self._page_size)
        return ReplicaModel(fitted[0], fitted[1], *self._limits) if fitted and self._limits else None

    def _read_status(self) -> int:
        with call(f"{self._served.url}/admin/status", self._key) as reply:
            models: list[dict[str, Any]] = [m for m in json.load(reply)["models"] if m["name"] == self._served.base]
        ready = [(model, one) for model in models for one in model["replicas"] if one["state"] == "ready"]
        for model, replica in ready:
            work, limits = Work(**replica["work"]), replica["limits"]
            self._windows.append(work.plus(self._latest.get(replica["id"], work), -1))
            self._latest[replica["id"]] = work
            if (
                model["data_parallel_size"] == model["pipeline_parallel_size"] == 1
            ):  # the simulator knows one step at a time
                self._limits = limits["sequences"], limits["rows"], limits["kv_tokens"], model["on_host"]
                self._page_size = limits["page_size"]
        return len(ready)

    def _read_metrics(self) -> float:
        with call(f"{self._served.url}/metrics", self._key) as reply:
            samples = [s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples]
        wanted = {"model_name": self._served.base, "state": "ready"}
        return sum(sample.value for sample in samples if sample.name == "shoal_replicas" and sample.labels == wanted)
