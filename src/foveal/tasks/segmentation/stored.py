"""Trains a decoder on a frozen backbone's stored maps, so that each tile passes through it once."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from foveal.data.config import Preprocessing
from foveal.data.images.decode import UnreadableImage
from foveal.data.loading.dataset import BatchDataset, Loaded, Request, replace_unreadable
from foveal.data.loading.stored_features import StoredFeatures
from foveal.data.token_store import TokenStore
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.config import Precision
from foveal.engine.precision import autocast
from foveal.inference.resources import eval_batch_size
from foveal.rng import derive
from foveal.tasks.segmentation.config import SegmentationConfig
from foveal.tasks.segmentation.crops import draw_corner
from foveal.tasks.segmentation.datasets import TileDataset
from foveal.tasks.segmentation.models.segmenter import LightSegmenter
from foveal.training.probing import signature

CROP = 128
"""A step learns more from many small crops than from a few whole tiles."""

_TILES_MEASURED, _TOKENS_MEASURED = 64, 64


class _Views(BatchDataset):
    """Each tile plain and then augmented. With 4 channels, the last of "image" is the mask."""

    def __init__(self, dataset: TileDataset, count: int, channels: int) -> None:
        self._tiles, self._augmented = dataset.tiles, dataset.augmented
        self._count, self.channels = count, channels

    def __len__(self) -> int:
        return len(self._tiles) * self._count

    def name(self, index: int) -> str:
        return self._tiles.name(index // self._count)

    def load(self, request: Request) -> Loaded:
        shape = self._tiles.tiling.preprocessing.shape
        pixels, unreadable = np.zeros((len(request.indices), *shape, 4), np.uint8), {}
        for row, number in zip(pixels, request.indices.tolist(), strict=True):
            tile, view = divmod(number, self._count)
            try:
                key = derive(0, "view", tile, view)
                pair = self._augmented(tile, key) if view else self._tiles.plain(tile)
                row[..., :3], row[..., 3] = pair
            except UnreadableImage as error:
                unreadable[number] = error.reason
        return Loaded({"image": torch.from_numpy(pixels[..., : self.channels].copy())}, unreadable)


class Extractor:
    """Passes tiles through the backbone, and lays each one's maps end to end."""

    def __init__(
        self, model: LightSegmenter, preprocessing: Preprocessing, device: torch.device
    ) -> None:
        self.model, self.shape, self._device = model, preprocessing.shape, device
        self._normalize = Normalizer(preprocessing, channels_last=True)
        self._shapes = [
            (self.shape[0] // stride, self.shape[1] // stride, channels)
            for stride, channels in zip(model.strides, model.channels, strict=True)
        ]
        self._bounds = [0, *accumulate(map(math.prod, self._shapes))]
        self.length = self._bounds[-1]

    @torch.no_grad()
    def __call__(self, pixels: Tensor, precision: Precision) -> Tensor:
        with autocast(self._device, precision):
            maps = self.model.features(self._normalize(pixels.to(self._device)))
        return torch.cat([each.flatten(1) for each in maps], 1).float()

    def maps(self, flat: Tensor) -> list[Tensor]:
        parts = zip(pairwise(self._bounds), self._shapes, strict=True)
        return [flat[..., start:end].unflatten(-1, shape) for (start, end), shape in parts]

    def stored(
        self, views: _Views, extract: Callable[[Tensor], Tensor], length: int, dtype: type
    ) -> StoredFeatures:
        chunk = eval_batch_size(self.shape, self._device)

        def source() -> str:
            shape = (*self.shape, views.channels)
            return f"{signature(self.model.backbone, extract, shape)} {self._device.type} {chunk}"

        return StoredFeatures(views, TokenStore(source, (length,), dtype), extract, chunk)


class StoredTiles:
    """Gives the maps of the validation tiles. They stay in fp32, so that `eval` scores the same."""

    def __init__(self, dataset: TileDataset, extractor: Extractor) -> None:
        self._extractor = extractor
        self.stored = extractor.stored(
            _Views(dataset, 1, 3), lambda x: extractor(x, "fp32"), extractor.length, np.float32
        )

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        return self._extractor.maps(self.stored.features_of(pixels.cpu()).to(pixels.device))


class StoredCrops(BatchDataset):
    """Loads small crops of stored tiles: "image", "mask" and a list of "features".

    An entry holds a tile's pixels and mask after its maps, so that no image is decoded again. An
    epoch has as many pixels as the images.
    """

    suits_workers = False

    def __init__(
        self,
        dataset: TileDataset,
        views: int,
        extractor: Extractor,
        precision: Callable[[], Precision],
        config: SegmentationConfig,
    ) -> None:
        self._tiles, self._views, self._extractor = dataset.tiles, views, extractor
        self._config, (height, width) = config, extractor.shape
        self._crop = min(CROP, width), min(CROP, height)
        self._repeats = round(width * height / math.prod(self._crop))

        def extract(pixels: Tensor) -> Tensor:
            features = extractor(pixels[..., :3], precision()).half().cpu()
            return torch.cat([features.view(torch.uint8), pixels.flatten(1)], 1)

        length = 2 * extractor.length + 4 * width * height
        entries = _Views(dataset, views, 4)
        self.stored = extractor.stored(entries, extract, length, np.uint8)

    def __len__(self) -> int:
        return len(self._tiles) * self._repeats

    def name(self, index: int) -> str:
        return self._tiles.name(index // self._repeats)

    def load(self, request: Request) -> Loaded:
        known = {
            number // self._views * self._repeats + repeat: reason
            for number, reason in self.stored.unreadable.items()
            for repeat in range(self._repeats)
        }
        indices, unreadable = replace_unreadable(self, request, known, is_training=True)
        crops = map(self._draw_crop, indices.tolist(), request.keys.tolist())
        pixels, *maps = (torch.stack(each) for each in zip(*crops, strict=True))
        image, mask = pixels[..., :3].contiguous(), pixels[..., 3].contiguous()
        return Loaded({"image": image, "mask": mask, "features": maps}, unreadable)

    def sample_of_features(self) -> Sequence[Tensor]:
        """Tokens from all over the data, for each map."""
        readable = np.setdiff1d(np.arange(len(self.stored.views)), [*self.stored.unreadable])
        chosen = readable[:: 1 + len(readable) // _TILES_MEASURED].tolist()

        def some(features: Tensor) -> Tensor:
            tokens = features.flatten(0, 1)
            return tokens[:: 1 + len(tokens) // _TOKENS_MEASURED].clone()

        samples = [[*map(some, self._entry(number)[1])] for number in chosen]
        return [torch.cat(each) for each in zip(*samples, strict=True)]

    def _draw_crop(self, index: int, key: int) -> list[Tensor]:
        rng, strides = np.random.default_rng(key), self._extractor.model.strides
        view = int(rng.integers(self._views))
        pixels, maps = self._entry(index // self._repeats * self._views + view)
        left, top = draw_corner(pixels[..., 3].numpy(), self._crop, self._config, rng, max(strides))
        right, bottom = left + self._crop[0], top + self._crop[1]
        return [
            each[top // stride : bottom // stride, left // stride : right // stride]
            for each, stride in zip([pixels, *maps], [1, *strides], strict=True)
        ]

    def _entry(self, number: int) -> tuple[Tensor, list[Tensor]]:
        entry, end = self.stored.features(np.array([number]))[0], 2 * self._extractor.length
        maps = self._extractor.maps(entry[:end].view(torch.float16))
        return entry[end:].view(*self._extractor.shape, 4), maps
