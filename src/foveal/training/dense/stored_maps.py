"""A frozen backbone's maps of a fixed set of views, so that each passes through it once."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from foveal.data.config import Preprocessing
from foveal.data.loading.dataset import BatchDataset, Request, Subset, replace_unreadable
from foveal.data.loading.stored_features import StoredFeatures
from foveal.data.token_store import TokenStore
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.config import Precision
from foveal.engine.loop import TrainJob
from foveal.engine.precision import autocast
from foveal.inference.resources import eval_batch_size
from foveal.models.dense import ConvBlock, DenseModel, Projection
from foveal.training.probing import fill_store, signature

_VIEWS_MEASURED, _TOKENS_MEASURED = 64, 64


class Extractor:
    """Passes views through the backbone, and lays each one's maps end to end."""

    def __init__(
        self, model: DenseModel, preprocessing: Preprocessing, device: torch.device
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
            maps = self.model.tokens(self._normalize(pixels.to(self._device)))
        return torch.cat([each.flatten(1) for each in maps], 1).float()

    def maps(self, flat: Tensor) -> list[Tensor]:
        parts = zip(pairwise(self._bounds), self._shapes, strict=True)
        return [flat[..., start:end].unflatten(-1, shape) for (start, end), shape in parts]

    def stored(
        self,
        views: BatchDataset,
        channels: int,
        extract: Callable[[Tensor], Tensor],
        length: int,
        dtype: type,
    ) -> StoredFeatures:
        chunk = eval_batch_size(self.shape, self._device)

        def source() -> str:
            shape = (*self.shape, channels)
            return f"{signature(self.model.backbone, extract, shape)} {self._device.type} {chunk}"

        return StoredFeatures(views, TokenStore(source, (length,), dtype), extract, chunk)


class ValidationMaps:
    """Gives the maps of the validation views. They stay in fp32, so that `eval` scores the same."""

    def __init__(self, views: BatchDataset, extractor: Extractor) -> None:
        self._extractor = extractor
        self.stored = extractor.stored(
            views, 3, lambda x: extractor(x, "fp32"), extractor.length, np.float32
        )

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        features = self.stored.features_of(pixels[..., :3].cpu())
        return self._extractor.maps(features.to(pixels.device))


class StoredCrops(BatchDataset):
    """Small crops of stored views. An epoch has as many pixels as one view of each image.

    An entry holds a view's pixels after its maps, so that no image is decoded again.

    Args:
        views: `count` of each image, one after another, as "image" with this many `channels`.
        side: Of a crop.
    """

    suits_workers = False

    def __init__(
        self,
        views: BatchDataset,
        count: int,
        channels: int,
        side: int,
        extractor: Extractor,
        precision: Callable[[], Precision],
    ) -> None:
        self._count, self._channels, self._extractor = count, channels, extractor
        height, width = extractor.shape
        self.size = min(side, width), min(side, height)
        self.grid = max(extractor.model.strides)
        """A crop's corner is a multiple of it."""
        self._repeats = round(width * height / math.prod(self.size))

        def extract(pixels: Tensor) -> Tensor:
            features = extractor(pixels[..., :3], precision()).half().cpu()
            return torch.cat([features.view(torch.uint8), pixels.flatten(1)], 1)

        length = 2 * extractor.length + channels * width * height
        self.stored = extractor.stored(views, channels, extract, length, np.uint8)

    def __len__(self) -> int:
        return len(self.stored.views) // self._count * self._repeats

    def name(self, index: int) -> str:
        return self.stored.views.name(index // self._repeats * self._count)

    def draw_views(
        self, request: Request
    ) -> tuple[list[tuple[int, np.random.Generator]], dict[int, str]]:
        """Each sample's view with the generator that drew it, and what is unreadable."""
        known = {
            number // self._count * self._repeats + repeat: reason
            for number, reason in self.stored.unreadable.items()
            for repeat in range(self._repeats)
        }
        indices, unreadable = replace_unreadable(self, request, known, is_training=True)
        rngs = map(np.random.default_rng, request.keys.tolist())
        firsts = (indices // self._repeats * self._count).tolist()
        pairs = zip(firsts, rngs, strict=True)
        return [(first + int(rng.integers(self._count)), rng) for first, rng in pairs], unreadable

    def entry(self, number: int) -> list[Tensor]:
        """A view's pixels, and then its maps."""
        entry, end = self.stored.features(np.array([number]))[0], 2 * self._extractor.length
        maps = self._extractor.maps(entry[:end].view(torch.float16))
        return [entry[end:].view(*self._extractor.shape, self._channels), *maps]

    def plain_views(self) -> BatchDataset:
        return Subset(self.stored.views, np.arange(0, len(self.stored.views), self._count))

    def maps_of(self, pixels: Tensor) -> list[Tensor]:
        """The maps of a few whole views, found by their pixels."""
        entries = self.stored.features_of(pixels.cpu())[:, : 2 * self._extractor.length]
        return self._extractor.maps(entries.contiguous().view(torch.float16).to(pixels.device))

    def cut(self, entry: list[Tensor], corner: tuple[int, int]) -> list[Tensor]:
        (left, top), (width, height) = corner, self.size
        return [
            each[
                top // stride : (top + height) // stride, left // stride : (left + width) // stride
            ]
            for each, stride in zip(entry, [1, *self._extractor.model.strides], strict=True)
        ]

    def preparing(
        self, job: TrainJob, val: ValidationMaps, workers: int, dist: DistContext
    ) -> TrainJob:
        """The job, with a start that fills the store."""

        def prepare(step: int, stops: Callable[[], bool]) -> None:
            if fill_store([self.stored, val.stored], workers, dist, stops):
                self._standardize()

        return replace(job, prepare=prepare, frozen_prefix="backbone.")

    def _standardize(self) -> None:
        """Fits a new head to the channels' means and spreads, which vary widely in a ViT."""
        layers = [*self._extractor.model.modules()]
        if [m for m in layers if isinstance(m, ConvBlock)][-1].bn.num_batches_tracked:
            return
        scalers = [layer.standardize for layer in layers if isinstance(layer, Projection)]
        readable = np.setdiff1d(np.arange(len(self.stored.views)), [*self.stored.unreadable])
        chosen = readable[:: 1 + len(readable) // _VIEWS_MEASURED].tolist()

        def some(features: Tensor) -> Tensor:
            tokens = features.flatten(0, 1)
            return tokens[:: 1 + len(tokens) // _TOKENS_MEASURED].clone()

        samples = [[*map(some, self.entry(number)[1:])] for number in chosen]
        for scaler, tokens in zip(scalers, zip(*samples, strict=True), strict=True):
            scaler.fit(torch.cat(tokens).float())
