"""A frozen backbone's features in place of images, each computed once."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property

import torch
from torch import Tensor

from foveal.data.loading.dataset import BatchDataset, Loaded, Request, in_order, replace_unreadable
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.loader import load_batches

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class FeatureDataset(BatchDataset):
    """Computes all features on first use, which is after a resumed run has loaded its weights."""

    suits_workers = False

    def __init__(
        self,
        images: ImageDataset,
        extract: Callable[[Tensor], Tensor],
        chunk: int,
        workers: int,
        is_training: bool,
    ) -> None:
        self._images = images
        self._extract = extract
        self._chunk = chunk
        self._workers = workers
        self._is_training = is_training
        self._unreadable: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._images)

    def name(self, index: int) -> str:
        return self._images.name(index)

    def load(self, request: Request) -> Loaded:
        features = self._features  # Also finds the unreadable images.
        used, unreadable = replace_unreadable(self, request, self._unreadable, self._is_training)
        labels = torch.from_numpy(self._images.labels[used])
        return Loaded({"image": features[used], "label": labels}, unreadable)

    @cached_property
    def _features(self) -> Tensor:
        parts, logged_at = [], time.monotonic()
        requests = in_order(len(self), self._chunk)
        with closing(
            load_batches(self._images, requests, self._workers, torch.device("cpu"))
        ) as batches:
            for batch, unreadable in batches:
                self._unreadable |= unreadable
                parts.append(self._extract(batch["image"]).cpu())
                if time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
                    log.info(f"features of {sum(map(len, parts))}/{len(self)} images")
                    logged_at = time.monotonic()
        return torch.cat(parts)
