"""Objects in images, each with its mask and the sentences that refer to it."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from foveal.data.images.decode import upright
from foveal.data.images.masks import Bitmap, Mask
from foveal.data.samples import LabelledSamples
from foveal.data.stores.base import Images, Indices
from foveal.errors import InputError

UNCATEGORISED = "objects"
_MASKS_HASHED = 2000


class Referent(NamedTuple):
    mask: Mask
    sentences: tuple[str, ...]
    category: str = UNCATEGORISED


@dataclass(frozen=True)
class ReferringSamples(LabelledSamples):
    """One sample for each object, with its category as its label."""

    objects: tuple[Referent, ...]

    @classmethod
    def of(cls, images: Images, objects: Sequence[Referent]) -> Self:
        named = LabelledSamples.named(images, [each.category for each in objects])
        return cls(images, named.labels, named.classes, tuple(objects))

    @property
    def strata(self) -> Indices:
        return np.zeros(len(self), np.int64)

    def take(self, indices: Indices) -> Self:
        return replace(super().take(indices), objects=tuple(self.objects[i] for i in indices))

    def of_categories(self, categories: Collection[str]) -> Self:
        return self.take(np.flatnonzero([each.category in categories for each in self.objects]))

    def open(self, index: int) -> tuple[Image.Image, Bitmap]:
        image, mask = self.images.open(index), self.objects[index].mask.open()
        if mask.shape == image.size != image.size[::-1]:
            # The mask matches the image before EXIF rotation, so rotate it too.
            mask = np.asarray(upright(Image.fromarray(mask), image))
        if mask.shape != image.size[::-1]:
            reason = size_mismatch(self.images.name(index), image.size, mask.shape[::-1])
            raise InputError(f"{self.objects[index].mask}: {reason}.")
        return image, mask

    def inspect(self, index: int) -> Image.Image:
        return self.open(index)[0]

    def label_of(self, index: int) -> None:
        """Objects share their images."""

    def fingerprint(self) -> dict[str, Any]:
        whole = super().fingerprint()
        digest = hashlib.sha256(f"{whole['digest']}{[o.sentences for o in self.objects]}".encode())
        for each in self.objects[:: -(-len(self) // _MASKS_HASHED)]:
            digest.update(each.mask.digest())
        return whole | {"digest": digest.hexdigest()}


def size_mismatch(image: str, size: Sequence[int], mask_size: Sequence[int]) -> str:
    return f"the mask is {mask_size[0]} x {mask_size[1]}, but {image} is {size[0]} x {size[1]}"
