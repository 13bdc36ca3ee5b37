"""Logs one line of JSON for each call. A thread writes the lines, so that a slow disk delays no stream."""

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
MAX_QUEUED_LINES = 100_000  # any more are dropped

_CLOSING_SECONDS = 2


def open_log(path: str) -> int:
    """Opens the log for appending, and returns its descriptor. A new file is readable by its owner alone."""
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def check_log_writable(path: str) -> None:
    """Raises StartupError if the log cannot be opened."""
    try:
        os.close(open_log(path))
    except OSError as error:
        raise StartupError(f"cannot write the request log to {path}: {error.strerror}") from None


class RequestLog:
    """The `RequestObserver` that appends to the file named by `--request-log`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lines = queue.Queue[bytes | None](MAX_QUEUED_LINES)
        self._writer = threading.Thread(target=self._write_lines, name="request-log", daemon=True)
        self._writer.start()

    def on_request_end(self, context: RequestContext) -> None:
        """Queues the call's line, or drops it if the queue is full."""
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(msgspec.json.encode(_build_entry(context)) + b"\n")

    def close(self) -> None:
        """Stops the writer thread, and waits briefly for it to write the queued lines."""
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(_CLOSING_SECONDS)

    def _write_lines(self) -> None:
        """Writes queued lines until it takes None.

        Each line is a single append, so gateways can share a file. The file is reopened for each, so it can be rotated.
        """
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


def _build_entry(context: RequestContext) -> dict[str, object]:
    """Returns a call's log entry, without the fields that have no value."""
    processor = context.output_processor
    attempts = [attempt for stream in context.streams for attempt in stream.attempts]
    choices = context.choices() if context.streams else []
    ttft = context.time_to_first_token()
    entry = {
        "version": FORMAT_VERSION,
        "time": datetime.fromtimestamp(context.arrival_unix_ns / 1e9, UTC).isoformat(timespec="milliseconds"),
        "request_id": context.id,
        "trace_id": context.trace_id,
        "route": context.route,
        "status": context.status,
        "error_code": context.error.code if context.error else None,
        "tenant": context.tenant,
        "seconds": round(context.end_time - context.arrival_time, 4),
    }
    if processor:
        entry |= {
            "response_id": processor.id,
            "model": processor.model_name,
            "adapter_ids": sorted({choice.request.adapter for choice in choices} - {""}),
            "weight_versions": sorted(
                {span["version"] for choice in choices for span in choice.weight_versions} - {""}
            ),
            **context.usage(),
            "finish_reasons": context.finish_reasons(),
            "first_token_seconds": None if ttft is None else round(ttft, 4),
            "replicas": [
                {"id": attempt.replica_id, "tokens": attempt.num_output_tokens, "outcome": attempt.outcome}
                for attempt in attempts
            ],
        }
    return {key: value for key, value in entry.items() if value is not None}
