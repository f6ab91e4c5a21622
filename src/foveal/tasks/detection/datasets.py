"""Batches of augmented images for training, and of whole images for scoring."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.data.config import AugmentConfig
from foveal.data.images.decode import Pixels, UnreadableImage
from foveal.data.images.lazy import DecodedImage, LazyImage, open_lazily
from foveal.data.loading.dataset import BatchDataset, Loaded, Request, first_readable
from foveal.data.stores.base import Images
from foveal.data.transforms.color import build_distortions
from foveal.data.transforms.paired import View
from foveal.rng import seed_generators
from foveal.tasks.detection.data.samples import COLUMNS, DetectionSamples, Objects
from foveal.tasks.detection.views import Framing, Window, padded, pixels_of, targets_in


class AugmentedImages(BatchDataset):
    """Loads "image", its padded "boxes", and the "usual_count" of objects in a sample."""

    def __init__(self, samples: DetectionSamples, framing: Framing, augment: AugmentConfig) -> None:
        self.samples, self.framing, self._augment = samples, framing, augment
        self._distortions = build_distortions(augment, framing.preprocessing)
        self.usual_count = usual_count(samples)

    def __len__(self) -> int:
        return len(self.samples)

    def name(self, index: int) -> str:
        return self.samples.images.name(index)

    def load(self, request: Request) -> Loaded:
        unreadable: dict[int, str] = {}
        images, targets = [], []
        for asked, key in zip(request.indices.tolist(), request.keys.tolist(), strict=True):
            index, image = first_readable(
                self, partial(self.pixels, key=key), asked, key, unreadable
            )
            images.append(image)
            targets.append(self.targets(index, key))
        batch = {"image": torch.from_numpy(np.stack(images)), "boxes": padded(targets)}
        return Loaded(batch | {"usual_count": self.usual_count}, unreadable)

    def pixels(self, index: int, key: int | None) -> Pixels:
        """Without a key, the plain view."""
        view = self._view(index, key)
        pixels = view.image(_opened(self.samples.images, index, view.size))
        if key is not None and self._distortions:
            seed_generators(key)
            for distort in self._distortions:
                pixels = distort(pixels)
        return pixels

    def targets(self, index: int, key: int | None) -> Tensor:
        return targets_in(self._view(index, key), self.samples.targets[index])

    def _view(self, index: int, key: int | None) -> View:
        width, height = self.samples.sizes[index].tolist()
        if key is None:
            return self.framing.whole((width, height))
        return self.framing.augmented((width, height), self._augment, key)


class Layout(NamedTuple):
    """What stays on the host of an image that is scored."""

    windows: list[Window]
    objects: Objects


class WholeImages(BatchDataset):
    """Loads the windows of all images as one "image" and "boxes", and each image's "layout"."""

    def __init__(
        self, images: Images, framing: Framing, samples: DetectionSamples | None = None
    ) -> None:
        self.images = images.with_decoding(framing.preprocessing.decoding)
        self.suits_workers = images.suits_workers
        self._framing, self._samples = framing, samples
        self._usual_count = usual_count(samples) if samples else 1.0

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def load(self, request: Request) -> Loaded:
        pixels, layouts, unreadable = list[Pixels](), list[Layout](), {}
        for index in request.indices.tolist():
            objects, size = np.zeros((0, COLUMNS)), None
            if self._samples is not None:
                objects, size = (
                    self._samples.targets[index],
                    (*self._samples.sizes[index].tolist(),),
                )
            try:
                image = _opened(self.images, index, size)
                pixels += [*pixels_of(image, windows := self._framing.windows(image.size))]
            except UnreadableImage as error:
                unreadable[index], image = error.reason, DecodedImage(np.zeros((1, 1, 3), np.uint8))
                pixels += pixels_of(image, windows := self._framing.windows(image.size))
            layouts.append(Layout(windows, objects))
        batch: dict[str, Any] = {"image": torch.from_numpy(np.stack(pixels)), "layout": layouts}
        if self._samples is not None:
            targets = [targets_in(w.view, each.objects) for each in layouts for w in each.windows]
            batch |= {"boxes": padded(targets), "usual_count": self._usual_count}
        return Loaded(batch, unreadable)


def usual_count(samples: DetectionSamples) -> float:
    """What a loss is divided by. A batch's own count would depend on how the batch is cut."""
    return max(1, len(samples.objects) / len(samples))


def _opened(images: Images, index: int, size: tuple[int, ...] | None) -> LazyImage:
    image = open_lazily(images, index)
    if size not in (None, image.size):
        raise UnreadableImage(images.name(index), "its size has changed since it was read")
    return image
