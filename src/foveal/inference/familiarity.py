"""Tells images unlike the training data by the distance to its nearest embedding.

The method is that of Sun et al. (2022), with the threshold set on validation images.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from foveal.errors import InputError
from foveal.files import replacing
from foveal.tensor_files import CHECKSUM, checksum_of, read_safetensors, write_safetensors

FILE = "familiarity.safetensors"
MOST_IMAGES = 2048
_MOST_BYTES, _FALSE_ALARMS, _ROWS_AT_ONCE = 4_000_000, 0.03, 1024
_TENSORS = {"rows", "scales", "center", "indices"}


@dataclass(frozen=True)
class Familiarity:
    embeddings: Tensor
    indices: Tensor
    """The place of each embedding's image in the run's training split."""
    threshold: float = math.inf

    def distances(self, embeddings: Tensor) -> Tensor:
        """From each of these to each of the training images'."""
        return torch.cdist(embeddings.float().cpu(), self.embeddings)

    def is_unfamiliar(self, embedding: Tensor) -> bool:
        return not self.distances(embedding[None]).min() <= self.threshold

    def threshold_for(self, held_out: Tensor) -> float:
        """The distance that all but a few of the images like these stay within."""
        nearest = torch.cat(
            [self.distances(part).amin(1) for part in held_out.split(_ROWS_AT_ONCE)]
        )
        rank = min(len(nearest), math.ceil((1 - _FALSE_ALARMS) * (len(nearest) + 1)))
        # With some room, so that rounding does not flag the very image that set it.
        return 1.001 * nearest.kthvalue(rank).values.item() + 1e-4

    def write(self, folder: Path) -> None:
        """As many embeddings as fit, evenly spaced, at a byte for each number."""
        count, width = self.embeddings.shape
        most = min(count, MOST_IMAGES, max(1, _MOST_BYTES // width))
        kept = torch.linspace(0, count - 1, most).round().long()
        center = self.embeddings[kept].float().mean(0)
        rows = self.embeddings[kept].float() - center
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        tensors = {"rows": (rows / scales).round().char(), "scales": scales, "center": center}
        tensors["indices"] = self.indices[kept]
        with replacing(folder / FILE) as scratch:
            write_safetensors(scratch, tensors, {CHECKSUM: checksum_of(tensors)})

    @classmethod
    def read(cls, folder: Path, threshold: float = math.inf) -> Self:
        stored = read_safetensors(folder / FILE)[0]
        if stored.keys() != _TENSORS:
            raise InputError(f"{folder / FILE} is damaged: it holds other tensors. Copy it again.")
        embeddings = stored["rows"] * stored["scales"] + stored["center"]
        return cls(embeddings, stored["indices"], threshold)
