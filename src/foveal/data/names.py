"""Names as people mean them, and millions of them in little memory."""

import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from foveal.data.shared_memory import using_shared_memory


def normal_name(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


class Names:
    """Two arrays, because a list of strings is copied into each loader worker as it is read."""

    def __init__(self, text: Any, spans: Any) -> None:
        self._text: NDArray[np.uint8] = np.asarray(text)
        self._spans: NDArray[np.int64] = np.asarray(spans)

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        text, ends = bytearray(), array("q", [0])
        for name in names:
            text += name.encode("utf-8", "surrogatepass")
            ends.append(len(text))
        edges = np.frombuffer(ends, np.int64)
        return cls(np.frombuffer(text, np.uint8), np.stack([edges[:-1], edges[1:]], 1))

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> str:
        start, end = self._spans[index].tolist()
        return str(self._text.data[start:end], "utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def take(self, indices: NDArray[np.int64]) -> Self:
        return type(self)(self._text, self._spans[indices])

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), self._shared

    @cached_property
    def _shared(self) -> tuple[Any, ...]:
        """Where workers are spawned and not forked, torch hands them tensors without a copy."""
        import torch

        with using_shared_memory():
            return tuple(torch.tensor(part).share_memory_() for part in (self._text, self._spans))
