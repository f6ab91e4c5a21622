"""Values for the open fields that every run has, chosen from its size and its hardware."""

import logging
import os
import sys
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from foveal.config.fields import fill
from foveal.config.recipe import RunSettings
from foveal.distributed import DistContext
from foveal.engine.config import Precision
from foveal.engine.memory import largest_divisor
from foveal.errors import InputError, listing
from foveal.optim.optimizers import FUSED, SECOND_ORDER
from foveal.optim.schedule import Schedule, steps_in
from foveal.settings import resolved

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=RunSettings)

# The peak rate that suits an optimizer, as a multiple of AdamW's, by a part of its name.
_RATE_MULTIPLES = {
    "sgd": 50,
    "momentum": 50,
    "nesterov": 50,
    "lar": 500,
    "lion": 0.2,
    "hessian": 50,
}
_PIXELS_IN_A_PASS = 32 * 224**2
_LARGEST_BATCH = 2**20


class TaskDefaults(NamedTuple):
    """What the choices need to know of a run, and the values that suit its task."""

    samples: int
    batch_size: int = 32
    epochs: int = 10
    adamw_rate: float = 1e-3
    is_heavy: bool = False
    """Whether large matrix products take most of a step."""
    needs_workers: bool = False
    cpu_micro_batch: int | None = None
    """A CPU that runs out of memory kills the process, so it cannot simply try."""
    epochs_between_evaluations: int = 1


def choose_run(settings: Kind, workload: TaskDefaults, group: DistContext, processes: int) -> Kind:
    batch_size = settings.batch_size or processes * max(1, workload.batch_size // processes)
    if batch_size > max(workload.samples, _LARGEST_BATCH):
        raise InputError(
            f"A batch_size of {batch_size:,} is far more than the {workload.samples:,} training "
            "samples. Use a smaller one."
        )
    if batch_size % processes:
        raise InputError(
            f"A batch_size of {batch_size} cannot be shared evenly between {processes} processes. "
            f"Use {processes * -(-batch_size // processes)}, or another number of devices."
        )
    local_batch_size = batch_size // processes
    if settings.micro_batch and local_batch_size % settings.micro_batch:
        raise InputError(
            f"A micro_batch of {settings.micro_batch} does not divide the {local_batch_size} samples "
            "that each process has in a step. "
            f"Use {largest_divisor(local_batch_size, settings.micro_batch)}."
        )
    if settings.compile and settings.optimizer == SECOND_ORDER:
        raise InputError(f"{SECOND_ORDER} needs second derivatives, which compile does not give.")
    _check_parallel(settings, group.device, processes)
    limit = workload.cpu_micro_batch if group.device.type != "cuda" else None
    optimizer = settings.optimizer or "adamw"
    multiple = next((m for part, m in _RATE_MULTIPLES.items() if part in optimizer), 1)
    settings = fill(
        settings,
        {
            "batch_size": batch_size,
            "micro_batch": largest_divisor(local_batch_size, limit or local_batch_size),
            "epochs": workload.epochs,
            "eval_every": steps_in(
                workload.epochs_between_evaluations, workload.samples / batch_size
            ),
            "optimizer": optimizer,
            "lr": float(f"{workload.adamw_rate * multiple:.3g}"),
            "device": group.device.type,
            "precision": group.on_main(lambda: fast_precision(group.device, workload.is_heavy)),
            "workers": choose_workers(group) if workload.needs_workers else 0,
        },
    )
    return fill(settings, {"schedule.warmup_steps": _count_steps(settings, workload.samples) // 10})


def samples_that_fit(image_size: int) -> int:
    return max(1, min(256, _PIXELS_IN_A_PASS // image_size**2))


def masks_that_fit(image_size: int) -> int:
    """A mask head works at the image's full size, and takes some four times the memory."""
    return samples_that_fit(2 * image_size)


def eval_batch_size(image_size: int, device: torch.device) -> int:
    """Evaluation's batch. Nothing else decides it, so every command gives the same bits.

    A CPU is faster on a quarter of what fits: its allocator reuses small tensors' memory, but
    takes fresh pages from the system for each large one.
    """
    return samples_that_fit(image_size * (2 if device.type == "cpu" else 1))


def schedule_of(settings: RunSettings, samples: int) -> Schedule:
    batch_size = resolved(settings.batch_size)
    peak = resolved(settings.lr) * (batch_size / settings.lr_batch if settings.lr_batch else 1)
    return Schedule(settings.schedule, peak, _count_steps(settings, samples), samples / batch_size)


def _count_steps(settings: RunSettings, samples: int) -> int:
    steps_per_epoch = samples / resolved(settings.batch_size)
    return settings.steps or max(1, steps_in(resolved(settings.epochs), steps_per_epoch))


def fast_precision(device: torch.device, is_heavy: bool) -> Precision:
    if device.type == "cuda":
        return "bf16" if has_bf16(device) else "fp16"
    return "bf16" if is_heavy and has_bf16(device) else "fp32"


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is native. A CPU that emulates it is some twenty times slower than in fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_workers(group: DistContext) -> int:
    """On a CPU, loading competes with the model for the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own = (cores or 1) // group.local_size
    # On Windows each worker loads CUDA's libraries anew, and many overflow the paging file.
    most = 4 if sys.platform == "win32" else 12
    return min(4, own // 4) if group.device.type == "cpu" else max(0, min(most, own - 1))


def _check_parallel(settings: RunSettings, device: torch.device, processes: int) -> None:
    parallel = settings.parallel
    if processes == 1:
        # Not refused: one recipe should serve a laptop and a cluster.
        for name in parallel.model_dump(exclude_defaults=True):
            log.info(f"parallel.{name} takes effect only with several processes.")
    elif parallel.exchange != "fp32" and settings.optimizer == SECOND_ORDER:
        raise InputError(f"{SECOND_ORDER} exchanges its estimates in fp32; drop parallel.exchange.")
    elif parallel.sync_batchnorm and settings.optimizer == SECOND_ORDER:
        raise InputError(f"Synchronised BatchNorm has no second derivative for {SECOND_ORDER}.")
    elif parallel.strategy == "fsdp" and (settings.optimizer or "adamw") not in FUSED:
        raise InputError(
            f"fsdp gives each process a slice of each weight, which suits {listing(FUSED)} but "
            f"not {settings.optimizer}. Use ddp."
        )
    elif parallel.strategy == "fsdp" and device.type == "cuda" and not dist.is_nccl_available():
        raise InputError("fsdp on GPUs needs NCCL, which this build of PyTorch lacks. Use ddp.")
    elif parallel.sync_batchnorm and device.type != "cuda":
        raise InputError("parallel.sync_batchnorm needs CUDA. Turn it off, or use one process.")
