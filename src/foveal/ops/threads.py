"""Runs a Numba kernel's tasks on as many threads as torch has.

Numba's own thread pools abort in a forked loader worker, or when two threads enter at once.
These kernels release the GIL instead. Each task writes its own memory, so the number of threads
changes no bit.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_tasks(kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
    """Calls `kernel(start, stop, *arguments)`. Tensors must be contiguous, and go in flat."""
    flat = [a.detach().numpy().reshape(-1) if isinstance(a, Tensor) else a for a in arguments]
    threads = min(tasks, torch.get_num_threads())
    if threads <= 1:
        return kernel(0, tasks, *flat)
    chunks, errors = iter(range(threads)), []

    def work(_: object) -> None:
        try:
            for chunk in chunks:
                kernel(tasks * chunk // threads, tasks * (chunk + 1) // threads, *flat)
        except BaseException as error:  # It cannot pass through C.
            errors.append(error)

    if openmp := _torchs_openmp():
        openmp(_Callback(work), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(work, range(threads))
    if errors:
        raise errors[0]
    return None


@cache
def _torchs_openmp() -> Any:
    """Find torch's OpenMP pool. Its threads spin after each operation, slowing any other pool."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
