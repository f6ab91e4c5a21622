"""Images with a class for each pixel."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.images.decode import UnreadableImage, turned
from foveal.data.samples import Samples
from foveal.data.stores.base import Indices
from foveal.errors import listing
from foveal.tasks.segmentation.data.legend import Legend
from foveal.tasks.segmentation.data.masks import Mask

_MASKS_HASHED = 2000


@dataclass(frozen=True)
class SegmentationSamples(Samples):
    """The targets are each mask's pixel counts by class."""

    legend: Legend
    masks: tuple[Mask, ...]
    sizes: Indices
    """Each upright image's width and height."""
    orientations: Indices
    """The EXIF orientation that makes each mask upright."""

    @property
    def pixels(self) -> Indices:
        return self.targets

    @property
    def strata(self) -> Indices:
        """Each image goes with its rarest class, so that validation has some of every class."""
        holds = self.pixels > 0
        rarest: Indices = holds[:, np.argsort(holds.sum(0), kind="stable")].argmax(1)
        # A stratum of one image holds none out.
        return rarest if len(np.unique(rarest)) < len(self) else super().strata

    def mask(self, index: int) -> NDArray[np.uint8]:
        """Decodes the class numbers, upright like the image, or raises UnreadableImage."""
        width, height = self.sizes[index].tolist()
        stored = self.masks[index].open((width, height))
        _, keys, lengths = stored.runs()
        classes = self.legend.classes_of(stored.codes(keys, self.legend.by_index))
        mask = np.repeat(classes, lengths).reshape(stored.keys.shape)
        if (orientation := int(self.orientations[index])) != 1:
            mask = np.array(turned(Image.fromarray(mask), orientation))
        if list(mask.shape) != [height, width]:
            raise UnreadableImage(str(self.masks[index]), "its size has changed since it was read")
        return mask

    def take(self, indices: Indices) -> Self:
        return replace(
            super().take(indices),
            masks=tuple(self.masks[index] for index in indices),
            sizes=self.sizes[indices],
            orientations=self.orientations[indices],
        )

    def inspect(self, index: int) -> Image.Image:
        self.mask(index)
        return self.images.open(index)

    def label_of(self, index: int) -> str | None:
        pairs = zip(self.legend.names, self.pixels[index].tolist(), strict=True)
        return ", ".join(f"{count} pixels of {name}" for name, count in pairs if count)

    def counts(self) -> dict[str, int]:
        """How many images hold each class."""
        return dict(zip(self.legend.names, (self.pixels > 0).sum(0).tolist(), strict=True))

    def legend_lines(self) -> list[str]:
        """A table of the classes, each with its values or colours and its share of the pixels."""
        legend, counts, total = self.legend, self.pixels.sum(0).tolist(), self.sizes.prod(1).sum()
        rows = [*zip(legend.names, map(listing, legend.values), counts, strict=True)]
        if ignored := total - sum(counts):
            rows.append(("(ignored)", listing(legend.ignored), ignored))
        cells = [("name", "in the masks", "pixels")]
        cells += [(name, value, _percent(count / max(total, 1))) for name, value, count in rows]
        names, values = (max(len(row[column]) for row in cells) for column in (0, 1))
        return [f"{name:<{names}}  {value:<{values}}  {share:>7}" for name, value, share in cells]

    def _target_bytes(self) -> bytes:
        digest = hashlib.sha256(super()._target_bytes() + ascii(self.legend.names).encode())
        for mask in self.masks[:: 1 + len(self) // _MASKS_HASHED]:
            digest.update(mask.digest())
        return digest.digest()


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}"
