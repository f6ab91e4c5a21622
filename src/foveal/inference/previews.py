"""Finds a prediction's image again, to show it, without holding the image or the model."""

import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from PIL import Image

from foveal.data.config import Decoding
from foveal.data.images.codes import Colour
from foveal.data.images.decode import UnreadableImage
from foveal.data.images.lazy import open_lazily
from foveal.data.stores.base import Images
from foveal.data.stores.files import ImageFiles
from foveal.reporting.pictures import thumbnail_file

SIDE = 384
_MOST_FOR_A_CALL, _MOST_IN_ALL = 1000, 2000
_NOTEBOOKS = ("IPython", "marimo")


class Preview(NamedTuple):
    image: Image.Image
    scale: float
    """Its size as a share of the original's."""


@dataclass
class _Thumbnail:
    content: bytes
    scale: float


# The oldest first. Each belongs to its prediction, and goes with it.
_thumbnails = WeakValueDictionary[int, _Thumbnail]()
_numbers = count()


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # It was deleted, so the paths are absolute.
        return Path()


@dataclass(frozen=True)
class Source:
    """The predictions of one call share one, unless they have a thumbnail."""

    decoding: Decoding
    colours: Sequence[tuple[str, Colour]]
    """Each class's name and colour, for a task that draws them."""
    folder: Path = field(default_factory=_working_folder)
    """Where relative paths start."""
    thumbnail: _Thumbnail | None = None

    def preview(self, path: str) -> Preview | None:
        """None if the file has gone, or if an image in memory was not kept."""
        if self.thumbnail and self.thumbnail.content:
            return Preview(Image.open(io.BytesIO(self.thumbnail.content)), self.thumbnail.scale)
        return _preview(ImageFiles.of(self.folder, [path]).with_decoding(self.decoding), 0)

    def keeping(self, images: Images, index: int) -> "Source":
        """With a thumbnail of this image, if it has no file and a notebook could show it."""
        is_wanted = index < _MOST_FOR_A_CALL and any(name in sys.modules for name in _NOTEBOOKS)
        if not is_wanted or os.path.isfile(images.name(index)):  # noqa: PTH113
            return self
        if (preview := _preview(images, index)) is None:
            return self
        thumbnail = _Thumbnail(thumbnail_file(preview.image, SIDE)[1], preview.scale)
        _thumbnails[next(_numbers)] = thumbnail
        if len(_thumbnails) > _MOST_IN_ALL:
            _thumbnails.pop(next(iter(_thumbnails)), _Thumbnail(b"", 0)).content = b""
        return replace(self, thumbnail=thumbnail)


def _preview(images: Images, index: int) -> Preview | None:
    try:
        lazy = open_lazily(images, index)
        image = Image.fromarray(lazy.pixels(lazy.reduction_for(max(lazy.size) / SIDE)))
    except UnreadableImage:
        return None
    image.thumbnail((SIDE, SIDE), Image.Resampling.BILINEAR)
    return Preview(image, max(image.size) / max(lazy.size))
