"""Images that a program holds in memory, with any files among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from foveal.data.images.decode import read_file
from foveal.data.images.in_memory import Held, content_of
from foveal.data.stamps import stamp_of
from foveal.data.stores.base import EncodedImages, Indices

_FEW = 256
_MOST_BYTES_FOR_A_WORKER = 2**27


@dataclass(frozen=True)
class ImagesInMemory(EncodedImages):
    names: Sequence[str]
    held: Sequence[Held | None]
    """None for a file, whose name is its path."""

    @property
    def suits_workers(self) -> bool:
        """A few are done before workers have started, and each worker gets a copy of them all."""
        return len(self) > _FEW and sum(map(_size, self.held)) <= _MOST_BYTES_FOR_A_WORKER

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    relative_name = file = name

    def content(self, index: int) -> bytes:
        name, held = self.names[index], self.held[index]
        return read_file(name) if held is None else content_of(held, name)

    def take(self, indices: Indices) -> Self:
        return type(self)([self.names[i] for i in indices], [self.held[i] for i in indices])

    @cached_property
    def sizes(self) -> Indices:
        pairs = zip(self.names, self.held, strict=True)
        return np.array(
            [stamp_of(name)[0] if held is None else _size(held) for name, held in pairs], np.int64
        )


def _size(held: Held | None) -> int:
    return held.nbytes if isinstance(held, np.ndarray) else len(held) if type(held) is bytes else 0
