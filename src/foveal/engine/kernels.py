"""Chooses between the fastest kernels and repeatable ones."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def choosing_kernels(deterministic: bool) -> Iterator[None]:
    before = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before[0]
        if deterministic:
            torch.use_deterministic_algorithms(before[1])
