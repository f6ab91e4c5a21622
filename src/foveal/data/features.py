"""A frozen backbone's features in place of images, each computed once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from foveal.data.image_source import ImageSource
from foveal.data.source import Loaded, Request, Source, stand_ins
from foveal.errors import InputError


class FeatureSource(Source):
    """Computed on first use, when a resumed run has its weights back, and always in the same
    chunks, so that no bit depends on the order of the requests."""

    def __init__(
        self,
        images: ImageSource,
        extract: Callable[[Tensor], Tensor],
        chunk: int,
        is_training: bool,
    ) -> None:
        self._images = images
        self._extract = extract
        self._chunk = chunk
        self._is_training = is_training
        self._chunks: dict[int, Tensor] = {}
        self._unreadable: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._images)

    def name(self, index: int) -> str:
        return self._images.name(index)

    def load(self, request: Request) -> Loaded:
        asked = request.indices.tolist()
        used = [
            self._usable(index, key)
            for index, key in zip(asked, request.keys.tolist(), strict=True)
        ]
        features = torch.stack([self._features(index) for index in used])
        batch = {"image": features, "label": torch.from_numpy(self._images.labels[used])}
        return Loaded(batch, {i: self._unreadable[i] for i in asked if i in self._unreadable})

    def _usable(self, index: int, key: int) -> int:
        for candidate in stand_ins(index, key, len(self)):
            self._features(candidate)
            if candidate not in self._unreadable or not self._is_training:
                return candidate
        raise InputError(f"No image can be read. {self.name(index)}: {self._unreadable[index]}.")

    def _features(self, index: int) -> Tensor:
        number, row = divmod(index, self._chunk)
        if number not in self._chunks:
            indices = np.arange(index - row, min(index - row + self._chunk, len(self)))
            batch, unreadable = self._images.load(Request(indices, indices.astype(np.uint64)))
            self._unreadable |= unreadable
            self._chunks[number] = self._extract(batch["image"]).cpu()
        return self._chunks[number][row]
