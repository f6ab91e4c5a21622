"""An object's mask, from an image file or from COCO's polygons and RLE."""

import hashlib
import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from foveal.data.images.decode import UnreadableImage, opening

Bitmap: TypeAlias = NDArray[np.bool_]

_MOST_LABELS = 3


class Mask(ABC):
    @abstractmethod
    def open(self) -> Bitmap:
        """Returns (height, width) booleans, or raises UnreadableImage."""

    @abstractmethod
    def digest(self) -> bytes:
        """Changes with the mask, but not with its location."""


@dataclass(frozen=True)
class MaskFile(Mask):
    path: Path

    def open(self) -> Bitmap:
        with opening(self.path) as image:
            return _foreground(ImageOps.exif_transpose(image))

    def digest(self) -> bytes:
        return hashlib.sha256(self.path.read_bytes()).digest()

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class CocoMask(Mask):
    """The union of its parts."""

    height: int
    width: int
    parts: str
    """Polygons and run lengths as JSON, which takes a tenth of the memory of lists."""

    @classmethod
    def of(cls, height: int, width: int, parts: Sequence[Any]) -> Self:
        return cls(height, width, json.dumps(parts, separators=(",", ":")))

    def open(self) -> Bitmap:
        from pycocotools import mask as coco

        union = np.zeros((self.height, self.width), np.bool_)
        try:
            for part in json.loads(self.parts):
                if isinstance(part, list):
                    (part,) = coco.frPyObjects([part], self.height, self.width)
                elif isinstance(part["counts"], list):
                    part = coco.frPyObjects(part, self.height, self.width)
                with warnings.catch_warnings(action="ignore"):  # About its use of NumPy 1's API.
                    union |= coco.decode(part) > 0
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise UnreadableImage("its mask", f"its run lengths are damaged: {error}") from error
        return union

    def digest(self) -> bytes:
        return self.parts.encode()

    def __str__(self) -> str:
        return "its annotation"


def coco_fault(part: Any, height: int, width: int) -> str | None:
    """Returns what is wrong with a polygon or RLE, if anything. pycocotools could crash on it."""
    if isinstance(part, dict):
        counts = part.get("counts")
        if part.get("size") != [height, width]:
            return "run lengths for an image of another size"
        is_whole = isinstance(counts, list) and sum(counts) == height * width and min(counts) >= 0
        return None if is_whole or isinstance(counts, str) else "damaged run lengths"
    if len(part) < 6 or len(part) % 2:
        return "a polygon with fewer than three whole points"
    reach = 10 * max(height, width)
    return None if all(abs(value) <= reach for value in part) else "a polygon far outside its image"


def _foreground(image: Image.Image) -> Bitmap:
    if image.mode == "P":
        indices, colours = np.asarray(image), np.asarray(image.convert("RGB")).max(2)
        # Optimisers reorder a palette, so black is the background wherever it stands.
        is_black_and_other = colours.min() == 0 < colours.max() or indices.min() == indices.max()
        values = colours if is_black_and_other and colours.max() > 0 else indices
        if "transparency" not in image.info:
            return np.asarray(values > 0)
    if image.has_transparency_data:
        *channels, alpha = np.asarray(image.convert("RGBA")).transpose(2, 0, 1)
        values = np.max(channels, 0)
        if alpha.min() < alpha.max() or not alpha.any():
            values = np.where(alpha > 0, values, 0) if values[alpha > 0].any() else alpha
    else:
        values = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB"))
        values = values.max(2) if values.ndim == 3 else values
    levels = np.unique(values)
    if len(levels) > _MOST_LABELS and levels[-1] > 127:  # Soft edges, or JPEG's ripples.
        return np.asarray(values > levels[-1] / 2)
    return np.asarray(values > (levels[0] if len(levels) > 1 else 0))
