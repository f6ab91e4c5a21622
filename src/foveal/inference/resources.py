"""How many images to pass at once, and how many processes should load them."""

import math
import sys

import torch

from foveal.distributed import DistContext
from foveal.engine.cores import usable_cores

_PIXELS_IN_A_PASS = 32 * 224**2
# A GPU has room for another such pass in each of these. Cards have a little less than they say.
_GPU_BYTES_FOR_A_PASS = 4.5 * 2**30
_MOST_PASSES = 8
# A worker loads a whole batch, so with fewer some would idle while the others decode.
_FEWEST_BATCHES = 16


def samples_that_fit(shape: tuple[int, int], cost: int = 1) -> int:
    """A batch that is safe for any model that needs `cost` times a backbone's memory."""
    return max(1, min(256, _PIXELS_IN_A_PASS // (cost * math.prod(shape))))


def passes_that_fit(dist: DistContext) -> int:
    """How many times `samples_that_fit` every rank's GPU takes: 2 from 10 GB, up to 8 from 40."""
    if dist.device.type != "cuda":
        return 1
    memory = min(dist.gather(torch.cuda.get_device_properties(dist.device).total_memory))
    return min(_MOST_PASSES, power_of_two(memory / _GPU_BYTES_FOR_A_PASS))


def power_of_two(most: float) -> int:
    """The largest up to `most`, or 1. It can be halved again and again when memory runs out."""
    return 1 << int(math.log2(max(1, most)))


def eval_batch_size(shape: tuple[int, int], device: torch.device) -> int:
    """The batch of a pass without gradients. No setting decides it, so commands agree in bits.

    A CPU is faster on a quarter of what fits: its allocator reuses small tensors' memory, but
    takes fresh pages from the system for each large one.
    """
    return samples_that_fit(shape, 4 if device.type == "cpu" else 1)


def scoring_batch_size(usual: int, samples: int, dist: DistContext) -> int:
    """A large GPU scores many samples in larger batches."""
    return usual * min(passes_that_fit(dist), power_of_two(samples / (usual * _FEWEST_BATCHES)))


def choose_workers(dist: DistContext) -> int:
    """The default number of loader workers. On a CPU they compete with the model for cores."""
    own = usable_cores(dist.local_size)
    # On Windows each worker loads CUDA's libraries anew, and many overflow the paging file.
    most = 4 if sys.platform == "win32" else 12
    return min(4, own // 4) if dist.device.type == "cpu" else max(0, min(most, own - 1))
