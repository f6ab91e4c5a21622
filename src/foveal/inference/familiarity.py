"""Tells images unlike the training data by the distance to its nearest embedding.

The method is that of Sun et al. (2022), after whitening: an image may differ freely in the ways
that the training images do.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from foveal.errors import InputError
from foveal.files import replacing
from foveal.tensor_files import CHECKSUM, checksum_of, read_safetensors, write_safetensors

FILE = "familiarity.tensors"
"""In the safetensors format. Named .safetensors, it would stop timm 1.0.26 loading the folder."""
MOST_IMAGES = 2048
_MOST_BYTES, _FALSE_ALARMS, _ROWS_AT_ONCE = 4_000_000, 0.03, 1024
_FLOOR = 3
"""Whitening shrinks only directions with more than about so many times the mean variance."""


@dataclass(frozen=True)
class Familiarity:
    embeddings: Tensor
    indices: Tensor
    """The place of each embedding's image in the run's training split."""
    threshold: float = math.inf

    @classmethod
    def read(cls, folder: Path, threshold: float) -> Self:
        """`threshold` is that of config.json, which ties the file to its model."""
        stored, metadata = read_safetensors(folder / FILE)
        if metadata.get("threshold") != repr(threshold):
            raise InputError(f"{folder / FILE} is not that of this model. Copy the whole folder.")
        return cls(_restored(stored), stored["indices"], threshold)

    def most_alike(self, embedding: Tensor, count: int) -> list[int]:
        """The `indices` of the training images that point most nearly the same way."""
        center = self.embeddings.mean(0)
        similarity = torch.cosine_similarity(
            self.embeddings - center, embedding.float().cpu() - center
        )
        return self.indices[similarity.argsort(descending=True)[:count]].tolist()

    def novelty(self, embeddings: Tensor) -> Tensor:
        center, directions, shrinking, whitened = self._whitening
        rows = embeddings.float().cpu() - center
        return torch.cdist(rows - (rows @ directions.T * shrinking) @ directions, whitened).amin(1)

    def is_unfamiliar(self, embedding: Tensor) -> bool:
        return not self.novelty(embedding[None]).item() <= self.threshold

    @cached_property
    def _whitening(self) -> tuple[Tensor, ...]:
        center = self.embeddings.mean(0)
        rows = self.embeddings - center
        # The Gram matrix gives the principal directions several times as fast as an SVD.
        squares, vectors = torch.linalg.eigh(rows @ rows.T)
        directions = torch.nn.functional.normalize(vectors.T @ rows)
        floor = _FLOOR * rows.square().mean().clamp(min=1e-12)
        shrinking = 1 - (floor / (floor + squares.clamp(min=0) / len(rows))).sqrt()
        return center, directions, shrinking, rows - (rows @ directions.T * shrinking) @ directions


def write_familiarity(folder: Path, embeddings: Tensor, indices: Tensor, held_out: Tensor) -> float:
    """Store as many as fit, evenly spaced, at a byte for each number.

    Returns:
        The threshold: the novelty that all but a few of the `held_out` embeddings stay within.
    """
    count, width = embeddings.shape
    most = min(count, MOST_IMAGES, max(1, _MOST_BYTES // width))
    kept = torch.linspace(0, count - 1, most).round().long()
    center = embeddings[kept].float().mean(0)
    rows = embeddings[kept].float() - center
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    tensors = {"rows": (rows / scales).round().char(), "scales": scales, "center": center}
    tensors["indices"] = indices[kept]

    stored = Familiarity(_restored(tensors), tensors["indices"])
    novelty = torch.cat([*map(stored.novelty, held_out.split(_ROWS_AT_ONCE))])
    rank = min(len(novelty), math.ceil((1 - _FALSE_ALARMS) * (len(novelty) + 1)))
    # With some room, so that rounding does not flag the very image that set it.
    threshold = 1.001 * novelty.kthvalue(rank).values.item() + 1e-4
    metadata = {CHECKSUM: checksum_of(tensors), "threshold": repr(threshold)}
    with replacing(folder / FILE) as scratch:
        write_safetensors(scratch, tensors, metadata)
    return threshold


def _restored(tensors: dict[str, Tensor]) -> Tensor:
    return tensors["rows"] * tensors["scales"] + tensors["center"]
