"""A line of JSON for each call. A thread writes them, so that a slow disk holds up no stream."""

import contextlib
import logging
import os
import queue
import threading
from datetime import UTC, datetime

import msgspec

from shoal.actors.gateway.telemetry.context import RequestContext
from shoal.configs.errors import StartupError

FORMAT_VERSION = 1
MAX_QUEUED_LINES = 100_000  # lines; any more are dropped

_CLOSING_SECONDS = 2


def open_log(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def check_log_writable(path: str) -> None:
    try:
        os.close(open_log(path))
    except OSError as error:
        raise StartupError(f"cannot write the request log to {path}: {error.strerror}") from None


class RequestLog:
    def __init__(self, path: str) -> None:
        self._path, self._lines = path, queue.Queue[bytes | None](MAX_QUEUED_LINES)
        self._writer = threading.Thread(target=self._write, name="request-log", daemon=True)
        self._writer.start()

    def on_request_end(self, visit: RequestContext) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(msgspec.json.encode(_entry(visit)) + b"\n")

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(_CLOSING_SECONDS)

    def _write(self) -> None:
        """Each line is one append, so gateways can share a file; and opens it anew, so it can be rotated."""
        failing = False
        while line := self._lines.get():
            try:
                with open(open_log(self._path), "ab") as file:
                    file.write(line)
                failing = False
            except OSError as error:
                if not failing:
                    logging.getLogger("shoal").warning("the request log is losing lines: %s", error)
                failing = True


def _entry(visit: RequestContext) -> dict[str, object]:
    job, legs = visit.job, [leg for stream in visit.streams for leg in stream.attempts]
    choices = list(job.choices.values()) if job and visit.streams else []
    first_token = visit.time_to_first_token()
    entry = {
        "version": FORMAT_VERSION,
        "time": datetime.fromtimestamp(visit.arrival_unix_ns / 1e9, UTC).isoformat(timespec="milliseconds"),
        "request_id": visit.id,
        "trace_id": visit.trace_id,
        "route": visit.route,
        "status": visit.status,
        "error_code": visit.error and visit.error.code,
        "tenant": visit.tenant,
        "seconds": round(visit.end_time - visit.arrival_time, 4),
    }
    if job:
        entry |= {
            "response_id": job.id,
            "model": job.model_name,
            "adapter_ids": sorted({choice.request.adapter for choice in choices} - {""}),
            "weight_versions": sorted(
                {span["version"] for choice in choices for span in choice.weight_versions} - {""}
            ),
            **visit.usage(),
            "finish_reasons": visit.finish_reasons(),
            "first_token_seconds": first_token and round(first_token, 4),
            "replicas": [
                {"id": leg.replica_id, "tokens": leg.num_output_tokens, "outcome": leg.outcome} for leg in legs
            ],
        }
    return {key: value for key, value in entry.items() if value is not None}
