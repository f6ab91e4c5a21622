"""Images without labels, of which every training batch gets as many as it has labelled ones."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import LazyImage, open_lazily
from foveal.data.loading.dataset import BatchDataset, Loaded, Request, first_readable
from foveal.data.stores.base import EncodedImages, Images
from foveal.data.transforms.color import build_distortions
from foveal.data.transforms.paired import draw_view
from foveal.errors import InputError
from foveal.inference.inputs import find_inputs
from foveal.rng import derive, seed_generators

log = logging.getLogger(__name__)

Crop: TypeAlias = Callable[[LazyImage, Preprocessing, AugmentConfig, int], Pixels]
"""Returns the training view of an image that a key draws. It must pickle."""


def random_crop(
    image: LazyImage, preprocessing: Preprocessing, augment: AugmentConfig, key: int
) -> Pixels:
    return draw_view(image.size, preprocessing, augment, key).image(image)


def find_unlabelled(path: str, held_out: Mapping[str, Images]) -> Images:
    """The images below a folder or in a table, without copies of those in these splits."""
    images = find_inputs(path, (), False, {}).images
    for split, others in held_out.items():
        copies = _copies(images, others)
        if len(copies) == len(images):
            kinds = " or ".join(held_out)
            raise InputError(f"{path} holds only {kinds} images, which no model may learn from.")
        if len(copies):
            log.warning(
                f"{split.title()} images are left out of the unlabelled ones: {len(copies):,}."
            )
            images = images.take(np.setdiff1d(np.arange(len(images)), copies))
    return images


def _copies(images: Images, others: Images) -> list[int]:
    if not (isinstance(images, EncodedImages) and isinstance(others, EncodedImages)):
        return []
    ours, theirs = (  # Only files of equal size can be identical.
        np.flatnonzero(np.isin(one.sizes, other.sizes))
        for one, other in ((images, others), (others, images))
    )
    known = set(others.hashes(theirs))
    return [i for i, own in zip(ours.tolist(), images.hashes(ours), strict=True) if own in known]


class UnlabelledImages(BatchDataset):
    """Loads a tensor of (n, height, width, 3) uint8, augmented as the labelled images are."""

    def __init__(
        self, images: Images, preprocessing: Preprocessing, augment: AugmentConfig, crop: Crop
    ) -> None:
        self._images = images.with_decoding(preprocessing.decoding)
        self._preprocessing, self._augment, self._crop = preprocessing, augment, crop
        self._distortions = build_distortions(augment, preprocessing)

    def __len__(self) -> int:
        return len(self._images)

    def name(self, index: int) -> str:
        return self._images.name(index)

    def load(self, request: Request) -> Loaded:
        size = self._augment.size_at(request.step_key, self._preprocessing.image_size)
        view = partial(self._view, self._preprocessing.model_copy(update={"image_size": size}))
        unreadable: dict[int, str] = {}
        views = [
            first_readable(self, partial(view, key), index, key, unreadable)[1]
            for index, key in zip(request.indices.tolist(), request.keys.tolist(), strict=True)
        ]
        return Loaded(torch.from_numpy(np.stack(views)), unreadable)

    def _view(self, preprocessing: Preprocessing, key: int, index: int) -> Pixels:
        pixels = self._crop(open_lazily(self._images, index), preprocessing, self._augment, key)
        if self._distortions:
            seed_generators(key)
        for distort in self._distortions:
            pixels = distort(pixels)
        return pixels


class WithUnlabelled(BatchDataset):
    """Adds "unlabelled" to each batch. Their indices, in messages, follow the labelled ones."""

    def __init__(self, labelled: BatchDataset, unlabelled: UnlabelledImages) -> None:
        self._labelled, self._unlabelled = labelled, unlabelled

    def __len__(self) -> int:
        return len(self._labelled) + len(self._unlabelled)

    def name(self, index: int) -> str:
        first = len(self._labelled)
        return self._labelled.name(index) if index < first else self._unlabelled.name(index - first)

    def load(self, request: Request) -> Loaded:
        batch, unreadable = self._labelled.load(request)
        # A sample's key picks its companion, so the choice is the same on any number of ranks.
        keys = np.array([derive(key, "unlabelled") for key in request.keys.tolist()], np.uint64)
        indices = (keys % np.uint64(len(self._unlabelled))).astype(np.int64)
        images, others = self._unlabelled.load(Request(indices, keys, request.step_key))
        others = {len(self._labelled) + index: reason for index, reason in others.items()}
        return Loaded(batch | {"unlabelled": images}, unreadable | others)
