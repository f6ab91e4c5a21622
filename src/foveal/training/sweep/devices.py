"""Shares a machine's GPUs and CPUs out between runs that train side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.engine.cores import CORES_VARIABLE, usable_cores
from foveal.errors import InputError, counted


class Share(NamedTuple):
    """What one run at a time may use."""

    title: str = ""
    environment: dict[str, str] = {}  # noqa: RUF012
    cpus: Sequence[int] = ()
    """Empty for any."""


def share_out(count: int, device: str | None) -> list[Share]:
    if count == 1:
        return [Share()]
    import torch

    if device and device.startswith("cuda:"):
        raise InputError(
            f"--device {device} names one GPU, but --devices asks for {count}. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    # Unlike is_available(), this leaves no context on a GPU.
    gpus = torch.cuda.device_count() if device in (None, "cuda") else 0
    if (gpus or device == "cuda") and gpus < count:
        raise InputError(
            f"--devices is {count}, but PyTorch sees {counted(gpus, 'GPU')}. "
            "Use fewer, or --device cpu."
        )
    variable = "HIP_VISIBLE_DEVICES" if os.getenv("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    visible = os.getenv(variable) or ",".join(map(str, range(gpus)))
    names = [name.strip() for name in visible.split(",")]
    cores = usable_cores(count)
    threads = str(max(1, min(cores, torch.get_num_threads() // count)))
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)
    limits[CORES_VARIABLE] = str(cores)
    return [
        Share(f"GPU {names[place]}", limits | {variable: names[place]}, cpus)
        if gpus
        else Share("", limits, cpus)
        for place, cpus in enumerate(_divide_cpus(count))
    ]


def _divide_cpus(count: int) -> list[list[int]]:
    """Affinity binds a run's loader workers too."""
    if not hasattr(os, "sched_getaffinity"):
        return [[]] * count
    cpus = sorted(os.sched_getaffinity(0), key=_position)
    starts = [place * len(cpus) // count for place in range(count + 1)]
    return [cpus[starts[n] : max(starts[n + 1], starts[n] + 1)] for n in range(count)]


def _position(cpu: int) -> tuple[int, ...]:
    """Linux numbers a core's two threads far apart, and they should serve the same run."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return *(int((topology / n).read_text()) for n in ("physical_package_id", "core_id")), cpu
    except (OSError, ValueError):
        return 0, cpu
