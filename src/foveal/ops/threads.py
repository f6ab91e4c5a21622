"""Runs a Numba kernel's tasks on as many threads as torch has.

Numba's own thread pools abort in a forked loader worker, or when two threads enter at once.
These kernels release the GIL instead. Each task writes its own memory, so the number of threads
changes no bit.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor


def run_tasks(kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
    """Calls `kernel(start, stop, *arguments)`. Tensors must be contiguous, and go in flat."""
    flat = [a.detach().view(-1).numpy() if isinstance(a, Tensor) else a for a in arguments]
    threads = max(1, min(tasks, torch.get_num_threads()))
    cuts = [tasks * index // threads for index in range(threads + 1)]
    others = [_pool(os.getpid()).submit(kernel, *cuts[i : i + 2], *flat) for i in range(1, threads)]
    kernel(0, cuts[1], *flat)
    for other in others:
        other.result()


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "foveal-kernel")
