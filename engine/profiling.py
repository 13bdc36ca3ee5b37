"""Labels the parts of a step in a torch profile."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def profile_range(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Returns a decorator that records each call as a range with that name, while the profiler is running."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            # Recording a range costs microseconds even while no profiler runs, so it is skipped then.
            if not torch._C._autograd._profiler_enabled():
                return function(*args, **kwargs)
            with torch.profiler.record_function(name):
                return function(*args, **kwargs)

        return wrapper

    return decorate
