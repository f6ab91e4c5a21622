"""Batches of uint8 images for the engine, augmented or as evaluation sees them."""

import math
from collections.abc import Callable
from copy import copy
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.cache import ImageCache
from foveal.data.images.decode import Pixels, UnreadableImage
from foveal.data.images.lazy import LazyImage, open_lazily
from foveal.data.loading.dataset import (
    BatchDataset,
    Loaded,
    Request,
    first_readable,
    replace_unreadable,
)
from foveal.data.loading.device_images import DeviceImages
from foveal.data.progress import with_progress
from foveal.data.stores.arrays import ImageArray
from foveal.data.stores.base import EncodedImages, Images
from foveal.data.transforms.color import build_distortions
from foveal.data.transforms.erasing import draw_erasures
from foveal.data.transforms.geometry import draw_flips, draw_shifts, mirror, shift_each
from foveal.data.transforms.paired import View, draw_view
from foveal.errors import InputError
from foveal.rng import Keys, seed_generators

Targets: TypeAlias = Callable[[int, View], NDArray[Any]]
"""Returns a sample's target as the view shows it. It may raise UnreadableImage, and must pickle."""

MEMORY_BUDGET = 2**30
LARGEST_SMALL_IMAGE = 64


class ImageDataset(BatchDataset):
    """Loads {"image": (n, height, width, 1 or 3) uint8, "label": (n, ...)}, and boxes to "erase".

    Another sample replaces an unreadable one. In evaluation with an array of labels, a black
    image does.

    Args:
        labels: A row for each image, or a function for targets that follow the crop and flip.
        augment: None for evaluation.
        ragged: Leave that function's targets as a list of tensors, since their shapes differ.
    """

    def __init__(
        self,
        images: Images,
        labels: NDArray[Any] | Targets,
        preprocessing: Preprocessing,
        augment: AugmentConfig | None = None,
        cache: ImageCache | None = None,
        ragged: bool = False,
    ) -> None:
        self.images = images.with_decoding(preprocessing.decoding)
        self.suits_workers = images.suits_workers
        self.labels: Any = labels
        self.preprocessing = preprocessing
        self.is_training = augment is not None
        self.augment = augment or AugmentConfig(crop="none", flip=0)
        if callable(labels) and self.augment.policy not in ("none", "three"):
            raise InputError(
                f"The policy '{self.augment.policy}' rotates and shears images, and the targets "
                "would not follow. Use --augment.policy three or --augment.color-jitter."
            )
        self._distortions = build_distortions(self.augment, preprocessing)
        self.cache = cache
        self.ragged = ragged
        self._in_memory: Pixels | None = None
        self._on_device: DeviceImages | None = None
        self._unreadable: dict[int, str] = {}

    @property
    def fits_in_memory(self) -> bool:
        """Whether the images are small and few, and only their shift and flip are random."""
        area = math.prod(self.preprocessing.shape)
        is_small = area <= LARGEST_SMALL_IMAGE**2 and len(self) * 3 * area <= MEMORY_BUDGET
        needs_views = self.augment.crops_at_random or self.augment.scales or callable(self.labels)
        return is_small and not needs_views

    @property
    def is_costly(self) -> bool:
        """Whether a batch takes work for each of its images, which loader workers could do."""
        return not self.fits_in_memory or bool(self._distortions)

    def keep_in_memory(self) -> None:
        """Reads the images once, into one array, if they fit. No pixel of any batch differs."""
        if self.fits_in_memory:
            self._in_memory = self._read_all()

    def on_device(self, device: torch.device) -> Self:
        """Images in memory move to a GPU, unless they need Pillow's colour operations."""
        pixels, border = self._in_memory, self.augment.shift or 0
        if pixels is None or self._distortions or not DeviceImages.fit(pixels, border, device):
            return self
        moved = copy(self)
        moved._on_device, moved.suits_workers = DeviceImages(pixels, border, device), False
        return moved

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def load(self, request: Request) -> Loaded:
        augment, keys = self.augment, request.keys
        size = augment.size_at(request.step_key, self.preprocessing.image_size)
        if self._in_memory is None:
            unreadable: dict[int, str] = {}
            preprocessing = self.preprocessing.model_copy(update={"image_size": size})
            pairs = zip(request.indices.tolist(), keys.tolist(), strict=True)
            samples = [self._sample(*pair, preprocessing, unreadable) for pair in pairs]
            pixels, targets = np.stack([s[0] for s in samples]), [s[1] for s in samples]
            labels = [*map(_tensor, targets)] if self.ragged else _tensor(targets)
            images = torch.from_numpy(self._distort(pixels, keys))
        else:
            indices, unreadable = replace_unreadable(
                self, request, self._unreadable, self.is_training
            )
            if self._on_device is None:
                pixels = self._shift_and_flip(self._in_memory[indices], keys)
                images = torch.from_numpy(self._distort(pixels, keys))
            else:
                shifts = draw_shifts(augment.shift or 0, keys)
                images = self._on_device.take(indices, shifts, draw_flips(augment.flip or 0, keys))
            labels = torch.from_numpy(self.labels[indices])
        batch = {"image": images, "label": labels}
        if augment.erase:
            batch["erase"] = _tensor(draw_erasures(keys, size, augment.erase, augment.erase_count))
        return Loaded(batch, unreadable)

    def _sample(
        self, index: int, key: int, preprocessing: Preprocessing, unreadable: dict[int, str]
    ) -> tuple[Pixels, Any]:
        def read(index: int) -> tuple[Pixels, Any]:
            image = self._open(index)
            view = draw_view(image.size, preprocessing, self.augment, key)
            target = self.labels(index, view) if callable(self.labels) else self.labels[index]
            return view.image(image), target

        if self.is_training or callable(self.labels):
            return first_readable(self, read, index, key, unreadable)[1]
        try:
            return read(index)
        except UnreadableImage as error:
            unreadable[index] = error.reason
            return np.zeros((*preprocessing.shape, 3), np.uint8), self.labels[index]

    def _shift_and_flip(self, pixels: Pixels, keys: Keys) -> Pixels:
        """Does for a whole batch what `View.image` does last for one image."""
        if self.augment.shift:
            pixels = shift_each(pixels, draw_shifts(self.augment.shift, keys))
        if self.augment.flip:
            mirror(pixels, draw_flips(self.augment.flip, keys))
        return pixels

    def _distort(self, pixels: Pixels, keys: Keys) -> Pixels:
        if self._distortions:
            pixels = pixels.repeat(3, 3) if pixels.shape[3] == 1 else pixels
            for image, key in zip(pixels, keys.tolist(), strict=True):
                seed_generators(key)
                for distort in self._distortions:
                    image[:] = distort(image)
        return pixels

    def _open(self, index: int) -> LazyImage:
        if self.cache is not None and isinstance(self.images, EncodedImages):
            return self.cache.open(self.images, index)
        return open_lazily(self.images, index)

    def _read_all(self) -> Pixels:
        shape = self.preprocessing.shape
        if (
            isinstance(self.images, ImageArray)
            and self.images.pixels.shape[1:3] == shape
            and self.preprocessing.crop_ratio == 1
        ):
            return self.images.pixels
        pixels = np.zeros((len(self), *shape, 3), np.uint8)
        for index in with_progress(range(len(self)), "loading images", len(self)):
            try:
                image = self._open(index)
                pixels[index] = draw_view(image.size, self.preprocessing).image(image)
            except UnreadableImage as error:
                self._unreadable[index] = error.reason
        return pixels


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values))
