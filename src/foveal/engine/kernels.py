"""Chooses a run's kernels: the fastest (cudnn.benchmark) or deterministic ones, fused or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from foveal.engine.precision import without_tf32


@dataclass
class Fusion:
    """Whether the run uses the fused kernels. One whose checkpoint doesn't say began without."""

    is_on: bool = False

    def state(self) -> dict[str, Any]:
        return {"on": self.is_on}

    def restore(self, state: dict[str, Any]) -> None:
        self.is_on = state["on"]


@contextmanager
def choosing_kernels(deterministic: bool) -> Iterator[None]:
    before = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        torch.use_deterministic_algorithms(True)
    try:
        with without_tf32():
            yield
    finally:
        torch.backends.cudnn.benchmark = before[0]
        if deterministic:
            torch.use_deterministic_algorithms(before[1])
