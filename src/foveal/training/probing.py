"""Trains a probe on stored features, where every epoch would compute the same ones."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.loading.dataset import Request
from foveal.data.loading.feature_dataset import FeatureDataset, Views
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.loader import Loader
from foveal.data.loading.stored_features import StoredFeatures
from foveal.data.stores.base import Images
from foveal.data.token_store import TokenStore, capacity, evict
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.config import Precision
from foveal.engine.loop import TrainJob
from foveal.engine.precision import autocast
from foveal.inference.resources import eval_batch_size
from foveal.models.fused_probe import MIXES, AnyProbe, FusedProbe
from foveal.models.ridge import fit_ridge
from foveal.reporting.passes import showing_pass
from foveal.settings import resolved
from foveal.tensor_files import checksum_of

log = logging.getLogger(__name__)

# A closed-form fit takes the cube of this, and with more images the side network wins anyway.
_IMAGES_FITTED = 2000
_IMAGES_MEASURED, _TOKENS_MEASURED, _IMAGES_READ = 64, 64, 32
_ACTIVITY = "computing features"


def needs_images(recipe: Recipe) -> bool:
    """Whether features cannot be stored, because augmentation, mixing or a teacher is on."""
    is_fixed = recipe.views is not None or not is_augmented(recipe)
    return not is_fixed or recipe.mix.is_on or recipe.distill.teacher is not None


def is_augmented(recipe: Recipe) -> bool:
    augment = recipe.augment.model_dump(exclude_defaults=True, exclude={"repeats"})
    return any(value not in (0, "none") for value in augment.values())


def feature_bytes(probe: AnyProbe) -> int:
    return math.prod(probe.feature_shape) * np.dtype(_dtype(probe)).itemsize


def can_store_features(recipe: Recipe, probe: AnyProbe, entries: int) -> bool:
    if needs_images(recipe) or recipe.unfreeze:
        return False
    if (needed := entries * feature_bytes(probe)) > max(capacity(), 2**28):
        log.warning(
            f"The features would take {needed / 2**30:.1f} GiB, more than the cache has room for, "
            "so they are computed in every epoch. FOVEAL_CACHE can name another disk."
        )
        # Fixed views and a closed-form head need their keys even so.
        return recipe.views is not None or isinstance(probe, FusedProbe)
    return True


def feature_dataset(
    probe: AnyProbe,
    views: Views,
    normalize: Normalizer,
    device: torch.device,
    precision: Precision,
    is_training: bool = False,
) -> FeatureDataset:

    @torch.no_grad()
    def extract(images: Tensor) -> Tensor:
        with autocast(device, precision):
            features = probe.features(normalize(images.to(device)))
        return features.half() if isinstance(probe, FusedProbe) else features

    def source() -> str:
        return (
            f"{signature(probe.backbone, extract, (*shape, 3))} {device.type} {precision} {chunk}"
        )

    shape = views.plain.preprocessing.shape
    chunk = eval_batch_size(shape, device)
    store = TokenStore(source, tuple(probe.feature_shape), _dtype(probe))
    return FeatureDataset(views, store, extract, chunk, is_training)


def signature(
    backbone: nn.Module, extract: Callable[[Tensor], Tensor], shape: tuple[int, ...]
) -> str:
    """Names a backbone by its weights and by a sample's features, which its arguments change."""
    weights = {k: v.cpu().contiguous() for k, v in backbone.state_dict().items()}
    sample = extract(torch.arange(math.prod(shape)).remainder(251).byte().view(1, *shape))
    return str((checksum_of(weights), checksum_of({"sample": sample.cpu().contiguous()})))


def fill_store(
    datasets: list[StoredFeatures], workers: int, dist: DistContext, stops: Callable[[], bool]
) -> bool:
    """Pass the images through the backbone, and return whether the pass was completed."""
    needed = sum(len(each.views) * each.store.entry_bytes for each in datasets)
    is_local_main = dist.rank % dist.local_size == 0
    has_room = all(dist.gather(not is_local_main or needed <= capacity()))
    for each in datasets:
        each.store.is_writable = has_room
    loader = Loader(torch.device("cpu"))
    for each in datasets:
        loader.expect(each.views, each.batches_of(dist))
    passes = [each.fill(loader, workers, dist) for each in datasets]
    total = sum(len(each.views) for each in datasets)
    with closing(loader), closing(showing_pass(chain(*passes), total, _ACTIVITY)) as counts:  # type: ignore[type-var]
        is_complete = not any(stops() for _ in counts)
    if is_local_main:
        evict()  # Only now are this run's entries the most recently used.
    return is_complete


def fit_linear_head(probe: FusedProbe, train: FeatureDataset) -> float:
    """Fit the linear head and both heads' scaling, and return the leave-one-out error."""
    labels = train.views.plain.labels
    readable = np.setdiff1d(np.arange(len(train)), [*train.unreadable])
    if labels.ndim == 1:  # Evenly spaced among the images of each class.
        readable = readable[np.argsort(labels[readable], kind="stable")]
    rows = readable[
        np.linspace(0, len(readable) - 1, min(len(readable), _IMAGES_FITTED)).astype(int)
    ]
    parts = np.array_split(rows, -(-len(rows) // _IMAGES_READ))
    summaries = torch.cat([probe.split(train.features(part))[0].float() for part in parts])
    tokens = probe.split(train.features(rows[:: -(-len(rows) // _IMAGES_MEASURED)]))[1]
    probe.side.standardize.fit(
        tokens[:, :: 1 + tokens.shape[1] // _TOKENS_MEASURED].flatten(0, 1).float()
    )
    probe.standardize.fit(summaries)
    inputs = (summaries - probe.standardize.mean.cpu()) / probe.standardize.std.cpu()
    outputs = probe.linear.out_features
    ridge = fit_ridge(inputs, torch.from_numpy(labels[rows]), outputs, probe.summary_widths)
    probe.linear.weight.data.copy_(ridge.weight)
    probe.linear.bias.data.copy_(ridge.bias)
    return ridge.error


def on_features(job: TrainJob, recipe: Recipe, dist: DistContext) -> TrainJob:
    """The same job, with batches that hold the probe's features in place of images."""
    probe, evaluator = job.model, resolved(job.evaluator)
    assert isinstance(probe, AnyProbe)
    assert isinstance(job.source, ImageDataset)
    assert isinstance(evaluator.source, ImageDataset)
    task: Any = copy(job.task)
    normalize, task.normalize = task.normalize, torch.nn.Identity()
    make = partial(feature_dataset, probe, normalize=normalize, device=dist.device)
    views = Views(job.source, recipe.views or 1)
    train = make(views, precision=resolved(recipe.precision), is_training=True)
    val = make(Views(evaluator.source), precision="fp32")

    def prepare(step: int, stops: Callable[[], bool]) -> None:
        is_filled = fill_store([train, val], resolved(recipe.workers), dist, stops)
        if is_filled and isinstance(probe, FusedProbe) and not step:
            fit_linear_head(probe, train)
            for tensor in (*probe.linear.parameters(), *probe.standardize.buffers()):
                dist.broadcast_(tensor.data)

    variants = {m: partial(probe.use, m) for m in MIXES} if isinstance(probe, FusedProbe) else {}
    return replace(
        job,
        task=task,
        source=train,
        prepare=prepare,
        evaluator=replace(evaluator, task=task, source=val),
        variants=variants,
    )


def plain_batch(images: Images, preprocessing: Preprocessing, indices: Iterable[int]) -> Tensor:
    """These images, normalised, as evaluation sees them."""
    rows, dataset = (
        np.fromiter(indices, np.int64),
        ImageDataset(images, np.arange(len(images)), preprocessing),
    )
    pixels = dataset.load(Request(rows, rows.astype(np.uint64))).batch["image"]
    return Normalizer(preprocessing, channels_last=False)(pixels)


def _dtype(probe: AnyProbe) -> type:
    return np.float16 if isinstance(probe, FusedProbe) else np.float32
