"""The training and validation samples of a run."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from statistics import median
from typing import Any

from foveal.config.fields import Fields
from foveal.config.recipe import Recipe
from foveal.data.check import check_quickly
from foveal.data.config import DataConfig, Preprocessing, TaskName
from foveal.data.images.cache import ImageCache
from foveal.data.images.decode import UnreadableImage
from foveal.data.images.lazy import LazyImage, open_lazily
from foveal.data.layouts import read_splits
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.samples import Samples
from foveal.data.splits import cut_validation, split_to_score
from foveal.data.stores.base import EncodedImages, Images
from foveal.distributed import DistContext
from foveal.errors import InputError, listing
from foveal.settings import resolved

log = logging.getLogger(__name__)

_IMAGES_MEASURED = 15


@dataclass(frozen=True)
class RunData:
    """The samples as found, before any are held out."""

    train: Samples
    val: Samples | None

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        splits = {"train": self.train, "val": self.val}
        return {name: samples.fingerprint() for name, samples in splits.items() if samples}

    def choose_val_share(self, given: float | None) -> float | None:
        if self.val is None:
            return given or (0.2 if len(self.train) < 10_000 else 0.1)
        if given is not None:
            raise InputError("val_share has no effect, because the data has a validation split.")
        return None

    def split(self, val_share: float | None) -> tuple[Samples, Samples]:
        if self.val is not None:
            return self.train, self.val
        assert val_share is not None
        try:
            return cut_validation(self.train, val_share)
        except InputError:
            spread_over(self.train.images)  # Unreadable images all look alike: name that cause.
            raise


Reader = Callable[[str, str | None], RunData]


def reader_for(fields: Fields) -> Reader:
    """Reads data as a recipe with these fields would, and each data set once."""
    own = {name: value for name, value in fields.items() if name in DataConfig.model_fields}
    return cache(partial(_read, fields.get("task", "classification"), DataConfig.parse(own)))


def _read(task: TaskName, config: DataConfig, data: str, val_data: str | None) -> RunData:
    splits = read_splits(data, task, config)
    if not splits.get("train"):
        others = listing(name for name, split in splits.items() if split)
        raise InputError(f"{data} has no training split, only {others}. Add a train folder.")
    train = splits["train"]
    if task == "classification" and len(train.classes) < 2:
        raise InputError(
            f"{data} has a single class, '{train.classes[0]}'. Give --data the folder that holds "
            "one subfolder for each of two or more classes."
        )
    val = splits.get("val") or None
    if val_data is not None:
        val = _read_validation(task, config, val_data, train)
    check_quickly(train.images, val.images if val else None).announce()
    return RunData(train, val)


def _read_validation(task: TaskName, config: DataConfig, val_data: str, train: Samples) -> Samples:
    config = config.model_copy(update={"multi_label": True}) if train.is_multi_label else config
    others = read_splits(val_data, task, config)
    if "test" in others and "val" not in others:
        raise InputError(
            f"{val_data} has a test split but no validation split, and a test split never selects "
            "the best weights. Leave out --val-data to have a share held out."
        )
    val = split_to_score(others)
    if val.images.digest() == train.images.digest():
        raise InputError(
            f"{val_data} holds the training images, which say nothing about new ones. "
            "Leave out --val-data to have a share held out."
        )
    return val


def spread_over(images: Images) -> list[LazyImage]:
    """A few images from all over. Raises if none at all can be read."""
    photos, failure = list[LazyImage](), None
    stride = max(1, len(images) // _IMAGES_MEASURED)
    for index in (i for start in range(stride) for i in range(start, len(images), stride)):
        try:
            photos.append(open_lazily(images, index))
        except UnreadableImage as error:
            failure = failure or error
        if len(photos) == _IMAGES_MEASURED:
            break
    if not photos:
        raise InputError(f"None of the {len(images)} images can be read. {failure}.")
    return photos


def typical_side(images: Images) -> int:
    return round(median(min(photo.size) for photo in spread_over(images)))


def image_sources(
    recipe: Recipe, train: Samples, val: Samples, group: DistContext
) -> tuple[ImageDataset, ImageDataset]:
    preprocessing = recipe.part(Preprocessing)
    cache = ImageCache(resolved(recipe.data), recipe.cache) if recipe.cache else None
    if cache and not isinstance(train.images, EncodedImages):
        raise InputError("cache has no effect, because this data needs no decoding.")
    sources = (
        ImageDataset(train.images, train.labels, preprocessing, recipe.augment, cache),
        ImageDataset(val.images, val.labels, preprocessing, cache=cache),
    )
    if not recipe.dry_run:
        # Each machine may have a disk of its own, and nobody may write before it is ready.
        if cache and group.rank % group.local_size == 0:
            cache.make_room()
        group.gather(None)
        for source in sources:
            source.keep_in_memory()
    return sources
