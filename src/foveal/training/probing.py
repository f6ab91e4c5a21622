"""Spares a probe its backbone's forward passes when every epoch would repeat them."""

import logging
import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.config.recipe import Recipe
from foveal.data.loading.dataset import in_order
from foveal.data.loading.feature_dataset import FeatureDataset
from foveal.data.loading.image_dataset import ImageDataset
from foveal.engine.config import Precision
from foveal.engine.loop import TrainJob
from foveal.engine.precision import autocast
from foveal.models.probe import Probe
from foveal.settings import resolved
from foveal.tasks.classification.training import ClassifierTraining

log = logging.getLogger(__name__)

_FEATURE_BUDGET = 4 * 2**30


def varies_images(recipe: Recipe) -> bool:
    """Or needs them in every step for a teacher."""
    augment = recipe.augment.model_dump(exclude_defaults=True, exclude={"repeats"})
    is_augmented = any(value not in (0, "none") for value in augment.values())
    return is_augmented or recipe.mix.is_on or recipe.distill.teacher is not None


def can_keep_features(recipe: Recipe, probe: Probe, samples: int) -> bool:
    if varies_images(recipe):
        return False
    if 4 * samples * math.prod(probe.feature_shape) > _FEATURE_BUDGET:
        log.info("The features would take more than 4 GiB, so they are computed in every epoch.")
        return False
    return True


def on_features(job: TrainJob, recipe: Recipe, device: torch.device) -> TrainJob:
    probe, task, evaluator = job.model, job.task, resolved(job.evaluator)
    assert isinstance(probe, Probe) and isinstance(task, ClassifierTraining)  # noqa: PT018
    normalize, task.normalize = task.normalize, torch.nn.Identity()

    def extract(precision: Precision, images: Tensor) -> Tensor:
        with autocast(device, precision):
            return probe.features(normalize(images.to(device)))

    def kept(source: object, precision: Precision, is_training: bool) -> FeatureDataset:
        assert isinstance(source, ImageDataset)
        plain = ImageDataset(source.images, source.labels, source.preprocessing, None, source.cache)
        chunk, workers = evaluator.batch_size, resolved(recipe.workers)
        return FeatureDataset(plain, partial(extract, precision), chunk, workers, is_training)

    source = kept(job.source, resolved(recipe.precision), is_training=True)
    return replace(
        job,
        source=source,
        prepare=partial(source.load, next(in_order(1, 1))),
        evaluator=replace(evaluator, source=kept(evaluator.source, "fp32", is_training=False)),
    )
