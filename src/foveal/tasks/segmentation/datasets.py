"""Batches of tiles with their masks for training, and of whole images for scoring."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from foveal.data.config import AugmentConfig
from foveal.data.images.decode import Pixels, UnreadableImage, as_image
from foveal.data.images.lazy import open_lazily
from foveal.data.loading.dataset import BatchDataset, Loaded, Request, first_readable
from foveal.data.stores.base import Images
from foveal.data.transforms.color import build_distortions
from foveal.data.transforms.geometry import Size, resampling
from foveal.rng import seed_generators
from foveal.tasks.segmentation.config import SegmentationConfig
from foveal.tasks.segmentation.crops import draw_corner
from foveal.tasks.segmentation.data.legend import IGNORE
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.tiling import Tiling, cut

_MEMORY_BYTES = 2**28


class Pair(NamedTuple):
    image: Pixels
    mask: Pixels


class Tiles:
    """Every tile of every image, in order. A large image has many, and so is drawn more often."""

    def __init__(self, samples: SegmentationSamples, tiling: Tiling, keeps: bool = False) -> None:
        self.samples, self.tiling = samples, tiling
        sizes = [(width, height) for width, height in samples.sizes.tolist()]
        counts = {size: len(tiling.corners(tiling.scaled(size))) for size in set(sizes)}
        self.owners = np.repeat(np.arange(len(sizes)), [counts[size] for size in sizes])
        self._room = _MEMORY_BYTES * keeps
        self._kept: dict[int, Pair] = {}
        self._last: dict[int, Pair] = {}

    def __len__(self) -> int:
        return len(self.owners)

    def name(self, index: int) -> str:
        return self.samples.images.name(int(self.owners[index]))

    def plain(self, index: int) -> Pair:
        (image, mask), tile = self.source(index), self.tiling.tile
        number = index - np.searchsorted(self.owners, self.owners[index])
        corner = self.tiling.corners(_size(mask))[number]
        return Pair(cut(image, corner, tile), cut(mask, corner, tile, IGNORE))

    def source(self, index: int) -> Pair:
        """The scaled image and mask that a tile is part of."""
        owner = int(self.owners[index])
        if pair := self._kept.get(owner) or self._last.get(owner):
            return pair
        image = self.tiling.scale(open_lazily(self.samples.images, owner))
        mask = Image.fromarray(self.samples.mask(owner))
        pair = Pair(image, np.asarray(mask.resize(_size(image), Image.Resampling.NEAREST)))
        self._last = {owner: pair}
        if (used := image.nbytes + pair.mask.nbytes) <= self._room:
            self._kept[owner], self._room = pair, self._room - used
        return pair


class TileDataset(BatchDataset):
    """Loads {"image": (n, height, width, 3), "mask": (n, height, width)}, both uint8."""

    def __init__(self, tiles: Tiles, augment: AugmentConfig, config: SegmentationConfig) -> None:
        self.tiles, self._augment, self._config = tiles, augment, config
        self._distortions = build_distortions(augment, tiles.tiling.preprocessing)

    def __len__(self) -> int:
        return len(self.tiles)

    def name(self, index: int) -> str:
        return self.tiles.name(index)

    def load(self, request: Request) -> Loaded:
        unreadable: dict[int, str] = {}
        pairs = [
            self.augmented(first_readable(self, self.tiles.source, index, key, unreadable)[0], key)
            for index, key in zip(request.indices.tolist(), request.keys.tolist(), strict=True)
        ]
        images, masks = (torch.from_numpy(np.stack(each)) for each in zip(*pairs, strict=True))
        return Loaded({"image": images, "mask": masks}, unreadable)

    def augmented(self, index: int, key: int) -> Pair:
        rng, augment = np.random.default_rng(key), self._augment
        image, mask = self._crop(index, rng) if augment.crops_at_random else self.tiles.plain(index)
        if rng.random() < (augment.flip or 0):
            image, mask = image[:, ::-1], mask[:, ::-1]
        if self._distortions:
            seed_generators(key)
        for distort in self._distortions:
            image = distort(np.ascontiguousarray(image))
        return Pair(image, mask)

    def _crop(self, index: int, rng: np.random.Generator) -> Pair:
        """Zooms in until a crop shows `min_area` of a tile, or out by as much."""
        (image, mask), tiling = self.tiles.source(index), self.tiles.tiling
        zoom = math.sqrt(self._augment.min_area or 1) ** rng.uniform(-1, 1)
        size = round(tiling.tile[0] * zoom), round(tiling.tile[1] * zoom)
        corner = draw_corner(mask, size, self._config, rng)
        smooth = resampling(self._augment.interpolation or tiling.preprocessing.interpolation)
        window = Image.fromarray(cut(mask, corner, size, IGNORE))
        return Pair(
            np.asarray(as_image(cut(image, corner, size)).resize(tiling.tile, smooth)),
            np.asarray(window.resize(tiling.tile, Image.Resampling.NEAREST)),
        )


class WholeImages(BatchDataset):
    """Loads lists: each "image" scaled, its own "size", and with `samples` its "mask" at that."""

    def __init__(
        self, images: Images, tiling: Tiling, samples: SegmentationSamples | None = None
    ) -> None:
        self.images = images.with_decoding(tiling.preprocessing.decoding)
        self.suits_workers = images.suits_workers
        self._tiling, self._samples = tiling, samples

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def load(self, request: Request) -> Loaded:
        batch: dict[str, list[Any]] = {"image": [], "size": [], "mask": []}
        unreadable = {}
        for index in request.indices.tolist():
            try:
                image = open_lazily(self.images, index)
                mask = self._samples.mask(index) if self._samples is not None else None
                pixels, size = self._tiling.scale(image), image.size
            except UnreadableImage as error:
                unreadable[index], size = error.reason, (1, 1)
                pixels = np.zeros((*self._tiling.scaled(size)[::-1], 3), np.uint8)
                mask = np.full(size, IGNORE, np.uint8)
            batch["image"].append(torch.from_numpy(np.require(pixels, requirements=["C", "W"])))
            batch["size"].append(size)
            if self._samples is not None:
                batch["mask"].append(torch.from_numpy(np.array(mask)))
        return Loaded(batch, unreadable)


def _size(pixels: Pixels) -> Size:
    return pixels.shape[1], pixels.shape[0]
