"""Chooses between the fastest kernels (cudnn.benchmark) and deterministic ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from foveal.engine.precision import without_tf32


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
