"""Quick measurements that spare a search whole trials."""

import logging
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from foveal.config.options import InferenceOptions
from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.loading.dataset import in_order
from foveal.data.loading.feature_dataset import Views
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.pixel_range import choose_decoding
from foveal.data.samples import Samples
from foveal.data.stores.base import Indices
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.config import Precision
from foveal.engine.precision import autocast
from foveal.engine.signals import is_interrupt_pending
from foveal.errors import Stopped
from foveal.inference.load import load_predictor
from foveal.inference.resources import eval_batch_size
from foveal.models.architectures import find_architecture
from foveal.models.fused_probe import FusedProbe
from foveal.models.ref import use_channels_last
from foveal.protocols import Hook, Progress
from foveal.settings import resolved
from foveal.spec import Metric
from foveal.training.auto import fast_precision
from foveal.training.probing import feature_bytes, feature_dataset, fill_store, fit_linear_head

_PILOT_IMAGES, _PILOT_CLASSES, _MIRRORED_IMAGES = 128, 12, 128
_DISK_BYTES_PER_SECOND = 1e9
_WARM_UP_STEPS, _FEWEST_STEPS = 2, 5
# What mirroring may cost: points of a score in percent, or a share of any other.
_MIRRORED_POINTS, _MIRRORED_SHARE = 5, 0.15


def abandon_if_interrupted() -> None:
    """A measurement has nothing to save, so a notebook's interrupt need not wait for it."""
    if is_interrupt_pending():
        raise Stopped(signal.SIGINT)


class Speed(NamedTuple):
    """What one image costs a fused probe."""

    train_pass: float
    val_pass: float
    epoch: float
    stored_bytes: int


class Pilots:
    """Measures a backbone at an image size on a few training images, in this process alone."""

    def __init__(self, train: Samples, recipe: Recipe, device: torch.device) -> None:
        self._samples, self._device = train.take(_few_classes(train)), device
        self._decoding = choose_decoding(train.images, recipe.decoding)
        self._precision = recipe.precision or fast_precision(device, is_heavy=True)
        self._backbone = lru_cache(1)(pretrained_backbone)

    def error(self, model: str, size: int) -> float:
        """The leave-one-out error of a linear head. A trial finds these features in the store."""
        probe, images = self._setup(model, size)
        normalize = Normalizer(images.preprocessing, channels_last=True)
        features = feature_dataset(probe, Views(images), normalize, self._device, self._precision)
        fill_store([features], 0, DistContext(self._device), is_interrupt_pending)
        abandon_if_interrupted()
        return round(fit_linear_head(probe, features), 4)

    def speed(self, model: str, size: int) -> Speed:
        probe, images = self._setup(model, size)
        normalize = Normalizer(images.preprocessing, channels_last=True)
        count = min(len(images), eval_batch_size((size, size), self._device))
        started = time.perf_counter()
        pixels = images.load(next(in_order(count, count))).batch["image"]
        reading = (time.perf_counter() - started) / count
        batch = normalize(pixels.to(self._device))

        def extract(precision: Precision) -> torch.Tensor:
            with torch.no_grad(), autocast(self._device, precision):
                return probe.features(batch).half().cpu()

        def step() -> None:
            with autocast(self._device, self._precision):
                total = probe.train()(features.to(self._device)).sum()
            total.backward()
            total.item()

        features, size_in_bytes = extract(self._precision), feature_bytes(probe)
        step()
        fast, epoch = _seconds(lambda: extract(self._precision)), _seconds(step)
        exact = fast if self._precision == "fp32" else _seconds(lambda: extract("fp32"))
        disk = size_in_bytes / _DISK_BYTES_PER_SECOND
        fast, exact = (each / count + reading + disk for each in (fast, exact))
        return Speed(fast, exact, epoch / count + disk, size_in_bytes)

    def _setup(self, model: str, size: int) -> tuple[FusedProbe, ImageDataset]:
        backbone, published = self._backbone(model)
        changes = {"image_size": size, "crop_ratio": 1.0, "fit": "squash"}
        preprocessing = published.model_copy(update=changes | self._decoding.model_dump())
        labels = self._samples.targets
        if labels.ndim == 1:
            labels = np.unique(labels, return_inverse=True)[1]
        elif labels.dtype.kind == "f":
            labels = (labels - labels.mean(0)) / (labels.std(0) + 1e-12)
        outputs = labels.max() + 1 if labels.ndim == 1 else labels.shape[1]
        probe = FusedProbe(backbone.to("cpu"), size, int(outputs))
        use_channels_last(probe)
        return probe.to(self._device), ImageDataset(self._samples.images, labels, preprocessing)


class StepTimer(Hook):
    """Stops a run once it has timed enough of its steps."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._made = seconds, time.perf_counter()
        self._times: list[float] = []

    def on_start(self, progress: Progress) -> None:
        self._times.append(time.perf_counter())

    def on_step(self, progress: Progress) -> None:
        self._times.append(time.perf_counter())
        if progress.step >= _FEWEST_STEPS and self._times[-1] - self._times[0] > self._seconds:
            progress.stop()

    @property
    def step_seconds(self) -> float:
        times = np.diff(self._times)[_WARM_UP_STEPS:]
        # The mean has the pauses that every so many steps bring, but also any one-off stall.
        return float(min(times.mean(), 1.25 * statistics.median(times)))

    @property
    def training_seconds(self) -> float:
        return self._times[-1] - self._times[0]

    @property
    def start_seconds(self) -> float:
        return self._times[_WARM_UP_STEPS] - self._made


def are_flips_safe(run: Path, val: Samples, metric: Metric, device: torch.device) -> bool:
    """Whether a model that has seen no mirrored image scores about as well on those."""
    predictor: Any = load_predictor(str(run), InferenceOptions(workers=0), DistContext(device))
    few = val.take(np.arange(0, len(val), -(-len(val) // _MIRRORED_IMAGES)))
    plain, normalize = predictor.evaluate(few).metrics[metric.key], predictor.normalize
    predictor.normalize = lambda images: normalize(images.flip(2))
    loss = (plain - predictor.evaluate(few).metrics[metric.key]) * (1 if metric.maximize else -1)
    return bool(loss <= (_MIRRORED_POINTS if metric.is_percent else _MIRRORED_SHARE * abs(plain)))


@contextmanager
def quietly() -> Iterator[None]:
    logger = logging.getLogger("foveal")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def pretrained_backbone(model: str) -> tuple[nn.Module, Preprocessing]:
    architecture = find_architecture(model)
    backbone = architecture.build(architecture.self_contained({"num_classes": 0}), pretrained=True)
    return backbone, resolved(architecture.preprocessing())


def _few_classes(train: Samples) -> Indices:
    """Evenly spaced samples, of so few classes that each has several."""
    strata = train.strata
    classes = np.unique(strata)
    chosen = classes[
        np.linspace(0, len(classes) - 1, min(len(classes), _PILOT_CLASSES)).astype(int)
    ]
    members = np.flatnonzero(np.isin(strata, chosen))
    members = members[np.argsort(strata[members], kind="stable")]
    return members.take(
        np.linspace(0, len(members) - 1, min(len(members), _PILOT_IMAGES), dtype=int)
    )


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
