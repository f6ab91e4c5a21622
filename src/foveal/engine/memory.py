"""Detects running out of memory, and chooses a smaller micro-batch."""

import platform
import re
import sys
from pathlib import Path

import torch

from foveal.errors import FovealError, RunError

_MARKER = ".out-of-memory-at-"
# Only CUDA's caching allocator has an exception type for this. These are the messages of the CPU
# allocator, the CUDA driver and libraries, and Metal.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc"
    r"|CU[A-Z]+_\w*ALLOC(ATION)?_FAILED|Invalid buffer size"
)


class RestartSmaller(RunError):
    """A rank ran out of memory during a collective. A restart uses a smaller micro-batch."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    is_foreign = isinstance(error, RuntimeError) and not isinstance(error, FovealError)
    return is_foreign and _OUT_OF_MEMORY.search(str(error)) is not None


def cap_gpu_memory(device: torch.device) -> None:
    """Make the allocator raise when the GPU is full.

    On Windows and WSL the driver would spill into host memory instead, many times slower.
    """
    if sys.platform == "win32" or "microsoft" in platform.release().lower():
        free, total = torch.cuda.mem_get_info(device)
        fraction = 0.95 * (free + torch.cuda.memory_reserved(device)) / total
        if fraction < torch.cuda.get_per_process_memory_fraction(device):
            torch.cuda.set_per_process_memory_fraction(fraction, device)


def largest_divisor(number: int, at_most: int) -> int:
    return next(size for size in range(max(1, min(number, at_most)), 0, -1) if number % size == 0)


def halved(micro_batch: int, local_batch_size: int) -> int:
    if micro_batch == 1:
        raise RunError(
            "Out of memory with one sample at a time. Use a smaller model or image size, "
            "--activation-checkpointing, or --parallel.strategy fsdp on several devices."
        )
    return largest_divisor(local_batch_size, micro_batch // 2)


def write_oom_marker(out: Path, micro_batch: int) -> None:
    """Record the size that ran out of memory: in a file's name, so that ranks cannot collide."""
    (out / f"{_MARKER}{micro_batch}").touch()


def pop_oom_markers(out: Path) -> int | None:
    """Return the smallest micro-batch that ran out of memory before the restart, if any."""
    markers = list(out.glob(f"{_MARKER}*"))
    for marker in markers:
        marker.unlink()
    return min((int(marker.name.removeprefix(_MARKER)) for marker in markers), default=None)


def peak_memory_mb(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
