"""One line of the check's result."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class Line:
    kernel: str
    status: Literal["ran", "compiled", "skipped", "failed"] = "skipped"
    detail: str = ""

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.status, self.detail = "failed", f"{type(error).__name__}: {error}"


def line_for(case: str, dtype: torch.dtype, chip: str) -> Line:
    return Line(f"{case} [{str(dtype).removeprefix('torch.')}, {chip}]")
