"""Shows how far the loading of a model has come."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

REPORT_SECONDS = 5.0  # the least time between two lines of the log, and before the first

_REPORT_STEP = 0.05  # and the least progress between two lines
_LOGGER = logging.getLogger("shoal.loading")


class ProgressBar:
    """A bar on the terminal, if there is one. Now and then it is also logged as a line. Any thread may advance it."""

    def __init__(self, title: str, total: int, unit: str) -> None:
        self._title = title
        self._total = max(total, 1)
        self._unit = unit
        self._bar = tqdm(desc=title, total=total, unit=unit, unit_scale=True, leave=False, delay=1, disable=None)
        self._lock = threading.Lock()
        self._done = 0
        self._start_time = time.monotonic()
        self._reported_time = self._start_time
        self._reported = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, amount: int) -> None:
        """Counts `amount` more as done. The total may be an estimate, so the count stops there."""
        with self._lock:
            amount = min(amount, self._total - self._done)
            self._done += amount
            self._bar.update(amount)
            now = time.monotonic()
            if now - self._reported_time < REPORT_SECONDS or self._done - self._reported < _REPORT_STEP * self._total:
                return
            self._reported_time = now
            self._reported = self._done
            elapsed = now - self._start_time
            options = {"prefix": self._title, "unit": self._unit, "unit_scale": True, "ascii": " #"}
            _LOGGER.info("%s", tqdm.format_meter(self._done, self._total, elapsed, **options))


class _LineHandler(logging.Handler):
    """Passes each record's text to a function."""

    def __init__(self, take_line: Callable[[str], object]) -> None:
        super().__init__()
        self._take_line = take_line

    def emit(self, record: logging.LogRecord) -> None:
        self._take_line(record.getMessage())


@contextlib.contextmanager
def forward_progress(take_line: Callable[[str], object]) -> Iterator[None]:
    """Passes the lines of this process's progress bars to `take_line`, for a process that has no terminal."""
    handler = _LineHandler(take_line)
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
