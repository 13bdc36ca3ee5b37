"""Polls a fleet under load for how many replicas are ready, and for how long their steps take."""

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
    """Collects replica counts and step timings during a benchmark.

    Without the right to read /admin/status, it still counts replicas from /metrics, but fits no cost model.
    """

    def __init__(self, served: ServedModelInfo, admin_key: str | None) -> None:
        self._served = served
        self._admin_key = admin_key
        self._ready_counts: list[tuple[float, float]] = []  # (Unix time, ready replicas)
        self._work_samples = WorkSampleLog()
        self._limits: tuple[int, int, int, bool] | None = None  # the fields of ReplicaCostModel after `fit`
        self._page_size = 0
        self.status_error: str | None = None
        try:
            self._read_status()
        except StartupError as error:
            self.status_error = str(error)

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        """Polls the fleet from a background thread while the block runs."""
        done = threading.Event()

        def poll() -> None:
            while not done.wait(WORK_SAMPLE_SECONDS):
                with contextlib.suppress(StartupError):  # the controller may be restarting
                    now = time.time()
                    num_ready = self._read_metrics() if self.status_error else self._read_status()
                    self._ready_counts.append((now, num_ready))

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def mean_ready_replicas(self, start_time: float, end_time: float) -> float:
        """Returns the mean count between two Unix times, or the latest count if no poll fell between them."""
        within = [count for poll_time, count in self._ready_counts if start_time <= poll_time <= end_time]
        return statistics.fmean(within or [count for _, count in self._ready_counts[-1:]] or [0])

    def fit_replica_model(self) -> ReplicaCostModel | None:
        """Fits the simulator's cost model. Returns None if there are too few samples, or the layout is unsupported."""
        fitted = fit_cost(self._work_samples, self._page_size)
        return ReplicaCostModel(fitted, *self._limits) if fitted and self._limits else None

    def _read_status(self) -> int:
        """Records the replicas' work and limits from /admin/status, and returns how many are ready."""
        with http_request(f"{self._served.url}/admin/status", self._admin_key) as reply:
            models: list[dict[str, Any]] = [
                model for model in json.load(reply)["models"] if model["name"] == self._served.base_model
            ]
        if not models:
            return 0
        model = models[0]
        ready = [replica for replica in model["replicas"] if replica["state"] == "ready"]
        self._work_samples.record(ready)
        # The simulator models only replicas that run one step at a time.
        if ready and model["data_parallel_size"] == model["pipeline_parallel_size"] == 1:
            limits = ready[0]["limits"]
            self._limits = limits["sequences"], limits["rows"], limits["kv_tokens"], model["on_host"]
            self._page_size = limits["page_size"]
        return len(ready)

    def _read_metrics(self) -> float:
        return read_metric(
            self._served.url, self._admin_key, "shoal_replicas", model_name=self._served.base_model, state="ready"
        )


class WorkSampleLog(list[WorkSample]):
    """The work that each replica did between polls, with how many replicas were busy on its node meanwhile.

    A replica reports a step only when it ends, so a long step gets the mean busy count of all the polls it spanned.
    """

    def __init__(self) -> None:
        self._latest: dict[str, dict[str, Any]] = {}  # the latest status, by replica id
        self._busy_counts = defaultdict[str, list[float]](list)  # by replica id, per poll since its last step

    def record(self, replicas: list[dict[str, Any]]) -> None:
        """Adds a sample for each replica that has stepped since the last poll. `replicas` come from /admin/status."""
        previous = self._latest
        self._latest = {replica["id"]: replica for replica in replicas}
        busy_by_node = defaultdict[str, float](float)
        intervals = []
        for replica_id in self._latest.keys() & previous.keys():
            before = previous[replica_id]
            after = self._latest[replica_id]
            node = after["ranks"][0]["node"]
            # A prompt counts as waiting until its first step has ended.
            busy_share = sum(bool(status["running"] + status["waiting"]) for status in (before, after)) / 2
            busy_by_node[node] += busy_share
            work = StepCounters(**after["work"]).plus(StepCounters(**before["work"]), -1)
            intervals.append((replica_id, work, node, busy_share))
        for replica_id, work, node, busy_share in intervals:
            if busy_share or work.steps:
                self._busy_counts[replica_id].append(1 + busy_by_node[node] - busy_share)
            if work.steps:
                self.append(WorkSample(work, statistics.fmean(self._busy_counts.pop(replica_id))))
