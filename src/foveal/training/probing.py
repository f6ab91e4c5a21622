"""Caches a frozen backbone's features, where every epoch would compute the same ones."""

import logging
import math
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.loading.dataset import Request, in_order
from foveal.data.loading.feature_dataset import FeatureDataset
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.stores.base import Images
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.config import Precision
from foveal.engine.loop import TrainJob
from foveal.engine.precision import autocast
from foveal.models.probe import Probe
from foveal.settings import resolved

log = logging.getLogger(__name__)

_FEATURE_BUDGET = 4 * 2**30


def needs_images(recipe: Recipe) -> bool:
    """Whether features cannot be cached, because augmentation, mixing or a teacher is on."""
    augment = recipe.augment.model_dump(exclude_defaults=True, exclude={"repeats"})
    is_augmented = any(value not in (0, "none") for value in augment.values())
    return is_augmented or recipe.mix.is_on or recipe.distill.teacher is not None


def can_cache_features(recipe: Recipe, probe: Probe, samples: int) -> bool:
    if needs_images(recipe):
        return False
    if 4 * samples * math.prod(probe.feature_shape) > _FEATURE_BUDGET:
        log.info("The features would take more than 4 GiB, so they are computed in every epoch.")
        return False
    return True


def on_features(job: TrainJob, recipe: Recipe, device: torch.device) -> TrainJob:
    """The same job, with batches that hold the probe's features in place of images."""
    probe, evaluator = job.model, resolved(job.evaluator)
    assert isinstance(probe, Probe)
    task: Any = copy(job.task)
    normalize, task.normalize = task.normalize, torch.nn.Identity()

    def extract(precision: Precision, images: Tensor) -> Tensor:
        with autocast(device, precision):
            return probe.features(normalize(images.to(device)))

    def cached(dataset: Any, precision: Precision, is_training: bool) -> FeatureDataset:
        plain = ImageDataset(
            dataset.images, dataset.labels, dataset.preprocessing, None, dataset.cache
        )
        chunk, workers = evaluator.batch_size, resolved(recipe.workers)
        return FeatureDataset(plain, partial(extract, precision), chunk, workers, is_training)

    train = cached(job.source, resolved(recipe.precision), is_training=True)
    val = cached(evaluator.source, "fp32", is_training=False)
    return replace(
        job,
        task=task,
        source=train,
        prepare=partial(train.load, next(in_order(1, 1))),
        evaluator=replace(evaluator, task=task, source=val),
    )


def plain_batch(images: Images, preprocessing: Preprocessing, indices: Iterable[int]) -> Tensor:
    """These images, normalised, as evaluation sees them."""
    rows, dataset = (
        np.fromiter(indices, np.int64),
        ImageDataset(images, np.arange(len(images)), preprocessing),
    )
    pixels = dataset.load(Request(rows, rows.astype(np.uint64))).batch["image"]
    return Normalizer(preprocessing, channels_last=False)(pixels)
