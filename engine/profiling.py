"""Names for the parts of a step, in a profile."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def profile_range(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def mark(work: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(work)
        def run(*arguments: P.args, **options: P.kwargs) -> T:
            if not torch._C._autograd._profiler_enabled():  # a range would cost microseconds regardless
                return work(*arguments, **options)
            with torch.profiler.record_function(name):
                return work(*arguments, **options)

        return run

    return mark
