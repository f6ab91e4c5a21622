"""Fills the unset fields that every run has, from its task's defaults and its hardware."""

import logging
from typing import NamedTuple, TypeVar

import torch

from foveal.config.fields import fill
from foveal.config.recipe import RunSettings
from foveal.distributed import DistContext
from foveal.engine.config import Precision
from foveal.engine.memory import largest_divisor
from foveal.errors import InputError, listing
from foveal.inference.resources import choose_workers, passes_that_fit
from foveal.optim.optimizers import FUSED, SECOND_ORDER
from foveal.optim.schedule import Schedule, steps_in
from foveal.settings import resolved
from foveal.training.batch_growth import batch_growth

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=RunSettings)

# The peak learning rate that suits an optimizer, as a multiple of AdamW's, by a part of its name.
_LR_MULTIPLES = {
    "sgd": 50,
    "momentum": 50,
    "nesterov": 50,
    "lar": 500,
    "lion": 0.2,
    "hessian": 50,
}
# Their rate grows in proportion to the batch, and that of the adaptive ones with its square root.
_LINEAR_IN_THE_BATCH = ("sgd", "momentum", "nesterov", "lar")
_LARGEST_BATCH = 2**20


class TaskDefaults(NamedTuple):
    """The size of a run, and the values that suit its task on one ordinary device."""

    samples: int
    batch_size: int = 32
    epochs: int = 10
    adamw_lr: float = 1e-3
    is_heavy: bool = False
    """Whether large matrix products take most of a step."""
    needs_workers: bool = False
    cpu_micro_batch: int | None = None
    """A CPU that runs out of memory kills the process, so it cannot simply try."""
    epochs_between_evaluations: int = 1


def choose_run(settings: Kind, defaults: TaskDefaults, dist: DistContext, processes: int) -> Kind:
    growth = 1 if settings.batch_size else _growth(settings, defaults, dist, processes)
    batch_size = settings.batch_size or processes * max(
        1, growth * defaults.batch_size // processes
    )
    if batch_size > max(defaults.samples, _LARGEST_BATCH):
        raise InputError(
            f"A batch_size of {batch_size:,} is far more than the {defaults.samples:,} training "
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
            f"A micro_batch of {settings.micro_batch} does not divide the {local_batch_size} "
            "samples that each process has in a step. "
            f"Use {largest_divisor(local_batch_size, settings.micro_batch)}."
        )
    if settings.compile and settings.optimizer == SECOND_ORDER:
        raise InputError(f"{SECOND_ORDER} needs second derivatives, which compile does not give.")
    _check_parallel(settings, dist.device, processes)
    limit = defaults.cpu_micro_batch if dist.device.type != "cuda" else None
    optimizer = settings.optimizer or "adamw"
    multiple = next((m for part, m in _LR_MULTIPLES.items() if part in optimizer), 1)
    if not settings.lr_batch:  # Which would scale it a second time.
        is_linear = any(part in optimizer for part in _LINEAR_IN_THE_BATCH)
        multiple *= growth if is_linear else growth**0.5
    interval = defaults.epochs_between_evaluations
    if settings.steps and interval > 1:  # The same steps now make more epochs.
        interval *= growth
    settings = fill(
        settings,
        {
            "batch_size": batch_size,
            "micro_batch": largest_divisor(local_batch_size, limit or local_batch_size),
            "epochs": defaults.epochs,
            "eval_every": steps_in(interval, defaults.samples / batch_size),
            "optimizer": optimizer,
            "lr": float(f"{defaults.adamw_lr * multiple:.3g}"),
            "device": dist.device.type,
            "precision": dist.on_main(lambda: fast_precision(dist.device, defaults.is_heavy)),
            "workers": choose_workers(dist) if defaults.needs_workers else 0,
        },
    )
    return fill(settings, {"schedule.warmup_steps": _count_steps(settings, defaults.samples) // 10})


def schedule_of(settings: RunSettings, samples: int) -> Schedule:
    batch_size = resolved(settings.batch_size)
    peak = resolved(settings.lr) * (batch_size / settings.lr_batch if settings.lr_batch else 1)
    return Schedule(settings.schedule, peak, _count_steps(settings, samples), samples / batch_size)


def _growth(
    settings: RunSettings, defaults: TaskDefaults, dist: DistContext, processes: int
) -> int:
    passes = passes_that_fit(dist)
    # Without a measure of a sample's cost, nothing says that a GPU would take more.
    room = passes * (defaults.cpu_micro_batch or 0) // defaults.batch_size if passes > 1 else 1
    epochs = None if settings.steps else settings.epochs or defaults.epochs
    growth = batch_growth(defaults.samples / defaults.batch_size, epochs, processes, room)
    # A micro-batch that was given must still divide each process's share.
    is_even = growth * defaults.batch_size // processes % (settings.micro_batch or 1) == 0
    return growth if is_even else 1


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


def _check_parallel(settings: RunSettings, device: torch.device, processes: int) -> None:
    parallel = settings.parallel
    if processes == 1:
        # Not refused: one recipe should serve a laptop and a cluster.
        for name in parallel.model_dump(exclude_defaults=True):
            log.info(f"parallel.{name} takes effect only with several processes.")
    elif parallel.exchange != "fp32" and settings.optimizer == SECOND_ORDER:
        raise InputError(f"{SECOND_ORDER} all-reduces in fp32 only. Leave out --parallel.exchange.")
    elif parallel.sync_batchnorm and settings.optimizer == SECOND_ORDER:
        raise InputError(f"Synchronised BatchNorm has no second derivative for {SECOND_ORDER}.")
    elif parallel.strategy == "fsdp" and (settings.optimizer or "adamw") not in FUSED:
        raise InputError(
            f"fsdp gives each process a slice of each weight, which suits {listing(FUSED)} but "
            f"not {settings.optimizer}. Use ddp."
        )
    elif (
        parallel.strategy == "fsdp"
        and device.type == "cuda"
        and not torch.distributed.is_nccl_available()
    ):
        raise InputError("fsdp on GPUs needs NCCL, which this build of PyTorch lacks. Use ddp.")
    elif parallel.sync_batchnorm and device.type != "cuda":
        raise InputError("parallel.sync_batchnorm needs CUDA. Turn it off, or use one process.")
