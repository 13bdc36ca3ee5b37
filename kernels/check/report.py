"""Defines the result of checking one kernel case."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class KernelCaseResult:
    """The outcome of one case in one dtype on one chip. Its fields are the keys of the check's JSON."""

    kernel: str
    status: Literal["ran", "compiled", "skipped", "failed"] = "skipped"
    detail: str = ""

    @contextlib.contextmanager
    def record_failure(self) -> Iterator[None]:
        """Catches any exception in the block, and records it as this case's failure."""
        try:
            yield
        except Exception as error:
            self.status = "failed"
            self.detail = f"{type(error).__name__}: {error}"


def new_case_result(case: str, dtype: torch.dtype, chip: str) -> KernelCaseResult:
    """Returns a result that is named for the case, dtype and chip, and that counts as skipped until it is filled in."""
    return KernelCaseResult(f"{case} [{str(dtype).removeprefix('torch.')}, {chip}]")
