"""What the fleet says of itself while it is under load: how many replicas are ready, and what their steps take."""

import contextlib
import json
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shoal.configs.errors import StartupError
from shoal.engine.request import StepCounters
from shoal.ops.http_client import http_request, read_metric
from shoal.ops.served_model import ServedModelInfo
from shoal.ops.simulate.cost_model import WORK_SAMPLE_SECONDS, ReplicaCostModel, WorkSample, fit_cost


class BenchFleetMonitor:
    """Without the right to /admin/status, it still counts replicas."""

    def __init__(self, served: ServedModelInfo, admin_key: str | None) -> None:
        self._served, self._key = served, admin_key
        self._counts: list[tuple[float, float]] = []  # the time, and the ready replicas
        self._windows = WorkSampleLog()
        self._limits: tuple[int, int, int, bool] | None = None
        self._page_size = 0
        self.status_error: str | None = None
        try:
            self._read_status()
        except StartupError as error:
            self.status_error = str(error)

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        done = threading.Event()

        def poll() -> None:
            while not done.wait(WORK_SAMPLE_SECONDS):
                with contextlib.suppress(StartupError):  # the controller may be restarting
                    self._counts.append(
                        (time.time(), self._read_metrics() if self.status_error else self._read_status())
                    )

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def mean_ready_replicas(self, began: float, ended: float) -> float:
        within = [count for at, count in self._counts if began <= at <= ended]
        return statistics.fmean(within or [count for _, count in self._counts[-1:]] or [0])

    def fit_replica_model(self) -> ReplicaCostModel | None:
        fitted = fit_cost(self._windows, self._page_size)
        return ReplicaCostModel(fitted, *self._limits) if fitted and self._limits else None

    def _read_status(self) -> int:
        with http_request(f"{self._served.url}/admin/status", self._key) as reply:
            models: list[dict[str, Any]] = [
                m for m in json.load(reply)["models"] if m["name"] == self._served.base_model
            ]
        if not models:
            return 0
        model = models[0]
        self._windows.record(ready := [replica for replica in model["replicas"] if replica["state"] == "ready"])
        # The simulator knows of replicas that take one step at a time.
        if ready and model["data_parallel_size"] == model["pipeline_parallel_size"] == 1:
            limits = ready[0]["limits"]
            self._limits = limits["sequences"], limits["rows"], limits["kv_tokens"], model["on_host"]
            self._page_size = limits["page_size"]
        return len(ready)

    def _read_metrics(self) -> float:
        return read_metric(
            self._served.url, self._key, "shoal_replicas", model_name=self._served.base_model, state="ready"
        )


class WorkSampleLog(list[WorkSample]):
    """A replica reports a step when it ends, so a long one is set against the neighbours of all the readings that it
    spanned."""

    def __init__(self) -> None:
        self._latest: dict[str, dict[str, Any]] = {}  # by replica
        self._crowds = defaultdict[str, list[float]](list)  # busy replicas on its node, since its last step

    def record(self, replicas: list[dict[str, Any]]) -> None:
        """As /admin/status lists them."""
        before, self._latest = self._latest, {replica["id"]: replica for replica in replicas}
        busy, own = defaultdict[str, float](float), []
        for name in self._latest.keys() & before.keys():
            pair = before[name], self._latest[name]
            # A prompt counts as waiting until its first step has ended.
            node, share = pair[1]["ranks"][0]["node"], sum(bool(one["running"] + one["waiting"]) for one in pair) / 2
            busy[node] += share
            own.append((name, StepCounters(**pair[1]["work"]).plus(StepCounters(**pair[0]["work"]), -1), node, share))
        for name, work, node, share in own:
            if share or work.steps:
                self._crowds[name].append(1 + busy[node] - share)
            if work.steps:
                self.append(WorkSample(work, statistics.fmean(self._crowds.pop(name))))
