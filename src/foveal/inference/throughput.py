"""Times a model on random images, with no data and no loader."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from foveal.config.options import ThroughputOptions
from foveal.data.config import Preprocessing
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.dist_init import RankInfo, find_device
from foveal.engine.kernels import choosing_kernels
from foveal.engine.memory import is_out_of_memory, peak_memory_mb
from foveal.engine.parallel import SingleDevice
from foveal.engine.precision import autocast
from foveal.engine.step import MicroBatch, Stepper
from foveal.errors import InputError, first_line
from foveal.models.ref import (
    ModelRef,
    count_outputs,
    locate_model,
    segments,
    use_channels_last,
)
from foveal.optim.config import OptimConfig
from foveal.tasks.classification.task import Classifier

_WARMUP_PASSES = 2


def measure_throughput(source: str, options: ThroughputOptions) -> dict[str, float | None]:
    located = locate_model(source, None)
    choice = ModelRef.of(located.get("model"), located.get("weights", "none"))
    if segments(choice.architecture.name):
        raise InputError("throughput times classifiers, and this model draws masks.")
    size = options.image_size or (choice.preprocessing() or Preprocessing()).image_size
    stored = choice.card.backbone_args if choice.card else {}
    args = stored | choice.architecture.size_options(size) | options.model_args
    if choice.card is not None and choice.card.classes:
        args["num_classes"] = len(choice.card.classes)
    model = choice.architecture.build(args)
    classes = count_outputs(model, choice.architecture.name, size)
    if choice.suits_channels_last:
        use_channels_last(model)

    device = find_device(options.device, RankInfo())
    strategy = SingleDevice(model.to(device), DistContext(device))
    if options.compile:
        strategy.forward = torch.compile(model)  # type: ignore[assignment]
    task = Classifier(Normalizer(Preprocessing(image_size=size), choice.suits_channels_last))
    stepper = Stepper(strategy, task, OptimConfig(optimizer="adamw"), 1e-4, options.precision)
    shape = (options.batch_size, size, size, 3)
    batch = {
        "image": torch.randint(256, shape, dtype=torch.uint8, device=device),
        "label": torch.randint(classes, shape[:1], device=device),
    }

    def infer() -> Tensor:
        with torch.no_grad(), autocast(device, options.precision):
            return task.logits(strategy.forward, batch["image"]).sum()

    def train() -> Tensor:
        means = stepper.accumulate([MicroBatch(batch, key=0, step_key=0, fraction=1, is_last=True)])
        return stepper.update(0, 1e-4, means)["grad_norm"]

    figures: dict[str, float | None] = {"batch_size": options.batch_size, "image_size": size}
    try:
        with choosing_kernels(deterministic=False):
            for name, work in {"inference": infer, "training": train}.items():
                model.train(work is train)
                figures[f"{name}_images_per_second"] = options.batch_size / _seconds(
                    work, options.passes
                )
    except ValueError as error:  # BatchNorm's, on a single value.
        raise InputError(f"{first_line(error)}. Try a larger --batch-size.") from error
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise InputError("Out of memory. Try a smaller --batch-size.") from error
        raise
    return figures | {"peak_memory_mb": peak_memory_mb(device)}


def _seconds(work: Callable[[], Tensor], passes: int) -> float:
    times = []
    for _ in range(_WARMUP_PASSES + passes):
        started = time.perf_counter()
        work().item()  # Waits for the device.
        times.append(time.perf_counter() - started)
    return statistics.median(times[_WARMUP_PASSES:])
