"""Batches of uint8 images for the engine, augmented or as evaluation sees them."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.cache import ImageCache
from foveal.data.images.decode import Pixels, UnreadableImage
from foveal.data.images.lazy import LazyImage, open_lazily
from foveal.data.loading.dataset import BatchDataset, Loaded, Request, first_readable
from foveal.data.progress import with_progress
from foveal.data.stores.arrays import ImageArray
from foveal.data.stores.base import EncodedImages, Images, Indices
from foveal.data.transforms.color import build_distortions
from foveal.data.transforms.erasing import draw_erasures
from foveal.data.transforms.geometry import (
    draw_flips,
    evaluation_view,
    mirror,
    resized_crop,
    resized_crop_box,
    shift_each,
    simple_crop,
)
from foveal.rng import Keys, seed_generators
from foveal.settings import resolved

MEMORY_BUDGET = 2**30
LARGEST_SMALL_IMAGE = 64


class ImageDataset(BatchDataset):
    """Yields {"image": (n, height, width, 1 or 3) uint8, "label": (n,)}, and boxes to "erase".

    Without `augment` it serves evaluation, and a blank stands in for an unreadable image.
    """

    def __init__(
        self,
        images: Images,
        labels: Indices,
        preprocessing: Preprocessing,
        augment: AugmentConfig | None = None,
        cache: ImageCache | None = None,
    ) -> None:
        self.images = images
        self.labels = labels
        self.preprocessing = preprocessing
        self.is_training = augment is not None
        self.augment = augment or AugmentConfig(crop="none", flip=0)
        self._distortions = build_distortions(self.augment, preprocessing)
        self.cache = cache
        self._views: Pixels | None = None
        self._unreadable: dict[int, str] = {}

    @property
    def fits_in_memory(self) -> bool:
        """Whether the images are small and few, and their view is the same every time."""
        size = self.preprocessing.image_size
        is_small = size <= LARGEST_SMALL_IMAGE and len(self) * 3 * size**2 <= MEMORY_BUDGET
        return is_small and not self.augment.crops_at_random and not self.augment.scales

    @property
    def is_costly(self) -> bool:
        """Whether a batch takes work for each of its images, which loader workers could do."""
        return not self.fits_in_memory or bool(self._distortions)

    def keep_in_memory(self) -> None:
        """Read the images once, into one array, if they fit. No pixel of any batch differs."""
        if self.fits_in_memory:
            self._views = self._read_all()

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def load(self, request: Request) -> Loaded:
        augment, preprocessing = self.augment, self.preprocessing
        if augment.scales:
            size = augment.size_at(request.step_key, preprocessing.image_size)
            preprocessing = preprocessing.model_copy(update={"image_size": size})
        indices = request.indices.copy()
        unreadable: dict[int, str] = {}
        if self._views is not None and not self._unreadable:
            pixels = self._views[indices]
        else:
            views = []
            for row, key in enumerate(request.keys.tolist()):
                indices[row], view = self._first_readable(
                    int(indices[row]), key, preprocessing, unreadable
                )
                views.append(view)
            pixels = np.stack(views)
        batch = {"image": self._augment_batch(pixels, request.keys), "label": self.labels[indices]}
        if augment.erase:
            size = preprocessing.image_size
            batch["erase"] = draw_erasures(request.keys, size, augment.erase, augment.erase_count)
        return Loaded({name: torch.from_numpy(array) for name, array in batch.items()}, unreadable)

    def _augment_batch(self, pixels: Pixels, keys: Keys) -> NDArray[Any]:
        if self.augment.shift:
            pixels = shift_each(pixels, self.augment.shift, keys)
        if self.augment.flip:
            mirror(pixels, draw_flips(self.augment.flip, keys))
        if self._distortions:
            pixels = pixels.repeat(3, 3) if pixels.shape[3] == 1 else pixels
            for image, key in zip(pixels, keys.tolist(), strict=True):
                seed_generators(key)
                for distort in self._distortions:
                    image[:] = distort(image)
        return pixels

    def _first_readable(
        self, index: int, key: int, preprocessing: Preprocessing, unreadable: dict[int, str]
    ) -> tuple[int, Pixels]:
        """The sample's view, or else that of a stand-in chosen by its key."""
        view = partial(self._view, key=key, preprocessing=preprocessing)
        if self.is_training:
            return first_readable(self, view, index, key, unreadable)
        try:
            return index, view(index)
        except UnreadableImage as error:
            unreadable[index] = error.reason
            return index, np.zeros((*[preprocessing.image_size] * 2, 3), np.uint8)

    def _view(self, index: int, key: int, preprocessing: Preprocessing) -> Pixels:
        if index in self._unreadable:
            raise UnreadableImage(self.name(index), self._unreadable[index])
        if self._views is not None:
            return self._views[index]  # type: ignore[no-any-return]
        photo, size = self._open(index), preprocessing.image_size
        interpolation = self.augment.interpolation or preprocessing.interpolation
        if self.augment.crop == "simple":
            return simple_crop(photo, size, interpolation, key)
        if self.augment.crop == "resized":
            box = resized_crop_box(*photo.size, resolved(self.augment.min_area), key)
            return resized_crop(photo, box, size, interpolation)
        return evaluation_view(photo, preprocessing)

    def _open(self, index: int) -> LazyImage:
        if self.cache is not None and isinstance(self.images, EncodedImages):
            return self.cache.open(self.images, index)
        return open_lazily(self.images, index)

    def _read_all(self) -> Pixels:
        size = self.preprocessing.image_size
        if (
            isinstance(self.images, ImageArray)
            and self.images.pixels.shape[1:3] == (size, size)
            and self.preprocessing.crop_ratio == 1
        ):
            return self.images.pixels
        views = np.zeros((len(self), size, size, 3), np.uint8)
        for index in with_progress(range(len(self)), "loading images", len(self)):
            try:
                views[index] = self._view(index, 0, self.preprocessing)
            except UnreadableImage as error:
                self._unreadable[index] = error.reason
        return views
