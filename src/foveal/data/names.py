"""Names as people mean them, and millions of them in little memory."""

import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from foveal.data.shared_memory import using_shared_memory

_BATCH = 4096


def normal_name(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """One spelling for names that some file systems take for the same."""
    return normal_name(name).casefold()


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


class Names:
    """Two arrays, because a list of strings is copied into each loader worker as it is read."""

    def __init__(self, text: Any, spans: Any) -> None:
        self._text: NDArray[np.uint8] = np.asarray(text)
        self._spans: NDArray[np.int64] = np.asarray(spans)

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        rest = iter(names)
        return cls.of_batches(iter(lambda: list(islice(rest, _BATCH)), []))

    @classmethod
    def of_batches(cls, batches: Iterable[list[str]]) -> Self:
        text, sizes = bytearray(), array("q", [0])
        for names in batches:
            text += (joined := "".join(names)).encode("utf-8", "surrogatepass")
            sizes.extend(map(len if joined.isascii() else _size, names))
        edges = np.cumsum(sizes)
        return cls(np.frombuffer(text, np.uint8), np.stack([edges[:-1], edges[1:]], 1))

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> str:
        start, end = self._spans[index].tolist()
        return str(self._text.data[start:end], "utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        for at in range(0, len(self), _BATCH):
            yield from self.between(slice(at, at + _BATCH))

    def between(self, rows: slice) -> list[str]:
        text = self._text.data
        return [str(text[a:b], "utf-8", "surrogatepass") for a, b in self._spans[rows].tolist()]

    @property
    def arrays(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """What it can be made from again."""
        return self._text, self._spans

    def joined(self) -> str:
        """All the names with nothing between them, to search many at once."""
        starts, ends = self._spans.T
        gaps = starts[1:] != ends[:-1]
        runs = zip(
            np.r_[starts[:1], starts[1:][gaps]], np.r_[ends[:-1][gaps], ends[-1:]], strict=True
        )
        return "".join(str(self._text.data[a:b], "utf-8", "surrogatepass") for a, b in runs)

    def without_prefix(self, prefix: str) -> Self:
        """Every name must begin with it."""
        return type(self)(self._text, self._spans + np.array([_size(prefix), 0]))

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


class NameIndex:
    """Finds names' positions by their 64-bit hashes, in a tenth of a dictionary's memory."""

    def __init__(self, names: Iterable[str]) -> None:
        hashes = np.fromiter(map(hash, names), np.int64)
        self._order = np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._order]

    def find(self, name: str) -> NDArray[np.int64]:
        first, last = self._hashes.searchsorted([hash(name), hash(name) + 1])
        return self._order[first:last]

    def find_each(self, names: Iterable[str]) -> NDArray[np.int64]:
        """The first position of each name, or -1."""
        hashes = np.fromiter(map(hash, names), np.int64)
        if not len(self._hashes):
            return np.full(len(hashes), -1)
        places = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        return np.where(self._hashes[places] == hashes, self._order[places], -1)


def _size(name: str) -> int:
    return len(name.encode("utf-8", "surrogatepass"))
