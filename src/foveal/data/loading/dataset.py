"""The interface through which the engine loads batches, and its adapter for a torch Dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from foveal.data.images.decode import UnreadableImage
from foveal.errors import InputError
from foveal.rng import Keys, seed_generators

T = TypeVar("T")

_LEVELS_SEARCHED = 6
_ITEMS_SEARCHED = 8


class Request(NamedTuple):
    """One micro-batch to load, with all the randomness that it may use."""

    indices: NDArray[np.int64]
    keys: Keys
    step_key: int = 0
    """Shared by the micro-batches of a step, for draws that they must agree on."""


class Loaded(NamedTuple):
    batch: Any
    unreadable: dict[int, str]
    """The error for each unreadable sample's index. The batch holds a stand-in in its place."""


class BatchDataset(ABC):
    suits_workers = True
    """Whether loader processes could each load batches from a copy of it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, request: Request) -> Loaded:
        """Loads a batch, which must depend on nothing but the request."""

    def name(self, index: int) -> str:
        return f"sample {index}"

    def on_device(self, device: torch.device) -> "BatchDataset":
        """The dataset to train from on `device`. It may lie there, and gives the same batches."""
        return self


class Subset(BatchDataset):
    def __init__(self, source: BatchDataset, indices: NDArray[np.int64]) -> None:
        self.source, self.indices, self.suits_workers = source, indices, source.suits_workers

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.source.name(int(self.indices[index]))

    def load(self, request: Request) -> Loaded:
        theirs = self.indices[request.indices]
        batch, unreadable = self.source.load(request._replace(indices=theirs))
        ours = dict(zip(theirs.tolist(), request.indices.tolist(), strict=True))
        return Loaded(batch, {ours[index]: reason for index, reason in unreadable.items()})


def evenly_spread(count: int, most: int) -> NDArray[np.int64]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def in_order(count: int, batch_size: int) -> Iterator[Request]:
    for start in range(0, count, batch_size):
        indices = np.arange(start, min(start + batch_size, count))
        yield Request(indices, indices.astype(np.uint64))


def first_readable(
    dataset: BatchDataset,
    read: Callable[[int], T],
    index: int,
    key: int,
    unreadable: dict[int, str],
) -> tuple[int, T]:
    """Reads the sample, or else a stand-in that its key picks. A failure goes in `unreadable`."""
    count = len(dataset)
    for candidate in chain([index], ((key + attempt) % count for attempt in range(1, count + 1))):
        try:
            return candidate, read(candidate)
        except UnreadableImage as error:
            if candidate == index:
                is_own = str(error.args[0]) == dataset.name(index)
                unreadable[index] = error.reason if is_own else str(error)
    raise InputError(f"No image can be read. {dataset.name(index)}: {unreadable[index]}.")


def replace_unreadable(
    dataset: BatchDataset, request: Request, known: dict[int, str], is_training: bool
) -> tuple[NDArray[np.int64], dict[int, str]]:
    """For a dataset that was read ahead: the indices to use, and the request's `known` failures.

    Training gets the stand-ins that `first_readable` picks. Evaluation keeps its indices.
    """

    def require(index: int) -> None:
        if index in known:
            raise UnreadableImage(dataset.name(index), known[index])

    unreadable = {i: known[i] for i in request.indices.tolist() if i in known} if known else {}
    if not (unreadable and is_training):
        return request.indices, unreadable
    pairs = zip(request.indices.tolist(), request.keys.tolist(), strict=True)
    return np.array([first_readable(dataset, require, *pair, {})[0] for pair in pairs]), unreadable


class UserDataset(BatchDataset):
    """A user's own map-style Dataset, made reproducible by seeding before each item."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        if isinstance(dataset, IterableDataset) or not (
            isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        ):
            raise InputError(
                f"{type(dataset).__name__} cannot be indexed, so a run on it could not resume. "
                "Pass a Dataset with __len__ and __getitem__; the trainer does the batching."
            )
        if len(dataset) == 0:
            raise InputError(f"The {type(dataset).__name__} is empty.")
        self.dataset: Dataset[Any] = dataset
        # A forked worker cannot use the GPU, and has nothing to add to data that is there.
        self.suits_workers = all(tensor.is_cpu for tensor in _tensors_in(dataset))

    def __len__(self) -> int:
        return len(cast(Sized, self.dataset))

    def load(self, request: Request) -> Loaded:
        if type(self.dataset) is TensorDataset:
            rows = torch.from_numpy(request.indices)
            return Loaded([_select(tensor, rows) for tensor in self.dataset.tensors], {})
        items = []
        for index, key in zip(request.indices.tolist(), request.keys.tolist(), strict=True):
            seed_generators(key)
            items.append(self.dataset[index])
        return Loaded(default_collate(items), {})


def _select(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(0, rows.to(tensor.device, non_blocking=tensor.is_cuda))


def _tensors_in(value: object, levels: int = _LEVELS_SEARCHED) -> Iterator[torch.Tensor]:
    """Yields the tensors that a Dataset holds, also in a Subset. Long lists are only sampled.

    Loading an item would be surer, but would open files that a Dataset opens once per worker.
    """
    parts: Iterable[object] = ()
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        parts = islice(value.values() if isinstance(value, dict) else value, _ITEMS_SEARCHED)
    elif isinstance(value, Dataset) or levels == _LEVELS_SEARCHED:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if levels else ():
        yield from _tensors_in(part, levels - 1)
