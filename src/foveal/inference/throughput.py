"""Times a model on random images, with no data and no loader."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from foveal.config.options import ThroughputOptions
from foveal.data.config import Preprocessing, as_shape
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.dist_init import RankInfo, find_device
from foveal.engine.kernels import choosing_kernels
from foveal.engine.memory import is_out_of_memory, peak_memory_mb
from foveal.engine.parallel import SingleDevice
from foveal.engine.precision import autocast
from foveal.engine.step import MicroBatch, Stepper
from foveal.errors import InputError, first_line
from foveal.heads import main_output
from foveal.inference.load import task_of_model
from foveal.models.ref import ModelRef, locate_model, use_channels_last
from foveal.optim.config import OptimConfig
from foveal.protocols import Task
from foveal.registry import import_named

_WARMUP_PASSES = 2


class _MeanSquare(Task):
    """A loss for any model. A real one would add next to nothing to the time."""

    def __init__(self, normalize: Normalizer) -> None:
        self.normalize = normalize

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        output: Tensor = main_output(model(self.normalize(batch[0]), *batch[1:]))
        return output.float().square().mean()


def measure_throughput(source: str, options: ThroughputOptions) -> dict[str, Any]:
    located = locate_model(source, None)
    ref = ModelRef.of(located.get("model"), located.get("weights", "none"))
    size = options.image_size or (ref.preprocessing() or Preprocessing()).image_size
    args = ref.architecture.size_options(size) | options.model_args
    kind = import_named(task_of_model(ref, options.task).predictor)
    model, extra_inputs = kind.benchmark(ref, args, size, options.batch_size)
    if ref.suits_channels_last:
        use_channels_last(model)

    device = find_device(options.device, RankInfo())
    strategy = SingleDevice(model.to(device), DistContext(device))
    if options.compile:
        strategy.forward = torch.compile(model)  # type: ignore[assignment]
    task = _MeanSquare(Normalizer(Preprocessing(), ref.suits_channels_last))
    stepper = Stepper(strategy, task, OptimConfig(optimizer="adamw"), 1e-4, options.precision)
    images = torch.randint(256, (options.batch_size, *as_shape(size), 3), dtype=torch.uint8)
    batch = [tensor.to(device) for tensor in (images, *extra_inputs)]

    def infer() -> Tensor:
        with torch.no_grad(), autocast(device, options.precision):
            return task.loss(strategy.forward, batch)

    def train() -> Tensor:
        means = stepper.accumulate([MicroBatch(batch, key=0, step_key=0, fraction=1, is_last=True)])
        return stepper.update(0, 1e-4, means)["grad_norm"]

    result: dict[str, Any] = {"batch_size": options.batch_size, "image_size": size}
    try:
        with choosing_kernels(deterministic=False):
            for name, work in {"inference": infer, "training": train}.items():
                model.train(work is train)
                seconds = _median_seconds(work, options.passes)
                result[f"{name}_images_per_second"] = options.batch_size / seconds
    except ValueError as error:  # BatchNorm's, on a single value.
        raise InputError(f"{first_line(error)}. Try a larger --batch-size.") from error
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise InputError("Out of memory. Try a smaller --batch-size.") from error
        raise
    return result | {"peak_memory_mb": peak_memory_mb(device)}


def _median_seconds(work: Callable[[], Tensor], passes: int) -> float:
    times = []
    for _ in range(_WARMUP_PASSES + passes):
        started = time.perf_counter()
        work().item()  # Waits for the device.
        times.append(time.perf_counter() - started)
    return statistics.median(times[_WARMUP_PASSES:])
