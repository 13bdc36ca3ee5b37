"""What the fleet says of itself while it is under load: how many replicas are ready, and what their steps take."""

import contextlib
import json
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from shoal.configs.engine import StartupError
from shoal.engine.request import Work
from shoal.ops.calls import call
from shoal.ops.served import Served
from shoal.ops.simulate.cost import WINDOW_SECONDS, ReplicaModel, Window, fit_cost


class Watch:
    """Without the right to /admin/status, it still counts replicas."""

    def __init__(self, served: Served, admin_key: str | None) -> None:
        self._served, self._key = served, admin_key
        self._counts: list[tuple[float, float]] = []  # the time, and the ready replicas
        self._latest: dict[str, dict[str, Any]] = {}  # by replica
        self._windows: list[Window] = []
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
            while not done.wait(WINDOW_SECONDS):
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
        return ReplicaModel(fitted, *self._limits) if fitted and self._limits else None

    def _read_status(self) -> int:
        with call(f"{self._served.url}/admin/status", self._key) as reply:
            models: list[dict[str, Any]] = [m for m in json.load(reply)["models"] if m["name"] == self._served.base]
        if not models:
            return 0
        model, before = models[0], self._latest
        self._latest = {replica["id"]: replica for replica in model["replicas"] if replica["state"] == "ready"}
        self._windows += _windows([(before[name], one) for name, one in self._latest.items() if name in before])
        # The simulator knows of replicas that take one step at a time.
        if self._latest and model["data_parallel_size"] == model["pipeline_parallel_size"] == 1:
            limits = next(iter(self._latest.values()))["limits"]
            self._limits = limits["sequences"], limits["rows"], limits["kv_tokens"], model["on_host"]
            self._page_size = limits["page_size"]
        return len(self._latest)

    def _read_metrics(self) -> float:
        with call(f"{self._served.url}/metrics", self._key) as reply:
            samples = [s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples]
        wanted = {"model_name": self._served.base, "state": "ready"}
        return sum(sample.value for sample in samples if sample.name == "shoal_replicas" and sample.labels == wanted)


def _windows(pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> list[Window]:
    """From each replica's last two readings."""
    busy, own = defaultdict[str, float](float), []
    for old, new in pairs:
        node, share = new["ranks"][0]["node"], (bool(old["running"]) + bool(new["running"])) / 2
        busy[node] += share
        own.append((Work(**new["work"]).plus(Work(**old["work"]), -1), node, share))
    return [Window(work, 1 + busy[node] - share) for work, node, share in own]
