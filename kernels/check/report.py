"""One line of the check's result."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class KernelCaseResult:
    kernel: str
    status: Literal["ran", "compiled", "skipped", "failed"] = "skipped"
    detail: str = ""

    @contextlib.contextmanager
    def record_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.status, self.detail = "failed", f"{type(error).__name__}: {error}"


def new_case_result(case: str, dtype: torch.dtype, chip: str) -> KernelCaseResult:
    return KernelCaseResult(f"{case} [{str(dtype).removeprefix('torch.')}, {chip}]")
