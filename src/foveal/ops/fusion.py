"""Decides between a fused CPU kernel and the separate operations that it stands for.

The two round differently, so a run keeps the form that it began with. Passes without gradients
are never fused, so that a model's predictions and stored features are the same in either form.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from foveal.ops.backends import choose_backend

_is_allowed = True


@contextmanager
def fused_kernels(is_allowed: bool) -> Iterator[None]:
    global _is_allowed
    before, _is_allowed = _is_allowed, is_allowed
    try:
        yield
    finally:
        _is_allowed = before


def can_fuse(operator: str, like: Tensor, lanes: int) -> bool:
    """The kernels take whole vectors of `lanes` along the last dimension."""
    return (
        _is_allowed
        and torch.is_grad_enabled()
        and like.device.type == "cpu"
        and choose_backend(operator, None, like) == "numba"
        and like.shape[-1] % lanes == 0
    )
