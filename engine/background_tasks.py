"""Keeps alive the tasks that run in the background of an event loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class BackgroundTasks(set[asyncio.Task[None]]):
    """The set of tasks that have not ended. The event loop itself keeps only weak references to them."""

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs the coroutine as a task, which stays in the set until it ends."""
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)
        return task
