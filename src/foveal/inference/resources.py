"""How many images to pass at once, and how many processes should load them."""

import math
import os
import sys

import torch

from foveal.distributed import DistContext

_PIXELS_IN_A_PASS = 32 * 224**2


def samples_that_fit(shape: tuple[int, int], cost: int = 1) -> int:
    """A batch that is safe for any model that needs `cost` times a backbone's memory."""
    return max(1, min(256, _PIXELS_IN_A_PASS // (cost * math.prod(shape))))


def eval_batch_size(shape: tuple[int, int], device: torch.device) -> int:
    """Nothing else decides evaluation's batch size, so every command gives the same bits.

    A CPU is faster on a quarter of what fits: its allocator reuses small tensors' memory, but
    takes fresh pages from the system for each large one.
    """
    return samples_that_fit(shape, 4 if device.type == "cpu" else 1)


def choose_workers(dist: DistContext) -> int:
    """The default number of loader workers. On a CPU they compete with the model for cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own = (cores or 1) // dist.local_size
    # On Windows each worker loads CUDA's libraries anew, and many overflow the paging file.
    most = 4 if sys.platform == "win32" else 12
    return min(4, own // 4) if dist.device.type == "cpu" else max(0, min(most, own - 1))
