"""Selects cases by name, in the command and again in each of its child processes."""

from collections.abc import Callable
from typing import TypeVar

from shoal.kernels.check.case import LLAMA_8B, KernelCase
from shoal.kernels.check.cases import all_cases
from shoal.kernels.check.report import KernelCaseResult

T = TypeVar("T")


def select_cases(only: str) -> list[KernelCase]:
    """Returns the cases with that text in their names."""
    return [case for case in all_cases(LLAMA_8B) if only in case.name]


def check_selected(
    check: Callable[[list[KernelCase], T], list[KernelCaseResult]], only: str, setting: T
) -> list[KernelCaseResult]:
    """Runs `check` in a child process, which lists the cases itself, since they cannot all be pickled."""
    return check(select_cases(only), setting)
