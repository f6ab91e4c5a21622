"""Evaluates a model on every sample exactly once, whatever the number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.data.loading.loader import Loader, map_tensors
from foveal.distributed import DistContext
from foveal.engine.config import Precision
from foveal.engine.memory import is_out_of_memory
from foveal.engine.parallel import SingleDevice
from foveal.engine.precision import autocast
from foveal.errors import InputError
from foveal.protocols import Rows, Task
from foveal.rng import derive_each, fork_rng, seed_generators

# Rows wait in pinned memory until there are this many, and only then is the GPU waited for.
_MOST_BYTES_WAITING = 2**26


class Scores(NamedTuple):
    metrics: dict[str, float]
    unreadable: dict[str, str]
    """The reason for each unreadable sample, by name."""
    rows: dict[str, Any]
    """The task's unsummed `Rows` in sample order, and under "index" each row's sample."""
    skipped: list[int]
    """The indices of the unreadable samples."""
    totals: dict[str, Tensor]
    """The task's other rows, summed in float64."""


Evaluate: TypeAlias = Callable[[Task, BatchDataset], Scores]


class _Piece(NamedTuple):
    """The rows of a batch, or of a part of one. They may still be on their way to the host."""

    rows: dict[str, Rows]
    readable: np.ndarray

    @property
    def nbytes(self) -> int:
        lists = ([rows] if isinstance(rows, Tensor) else rows for rows in self.rows.values())
        # Rows of another kind are refused when they are reduced.
        return sum(getattr(row, "nbytes", 0) for row in chain.from_iterable(lists))


@dataclass(frozen=True)
class Evaluator:
    task: Task
    source: BatchDataset
    batch_size: int
    workers: int = 0
    seed: int = 0
    precision: Precision = "fp32"
    loader: Loader | None = None
    """One whose workers outlast the evaluation."""

    def starts(self, group: DistContext) -> range:
        """The first sample of each of this rank's batches."""
        return range(0, len(self.source), self.batch_size)[group.rank :: group.size]

    def __call__(self, strategy: SingleDevice) -> Scores:
        """Ranks take whole batches, which are summed in order, so the world size changes no bit."""
        group = strategy.group
        starts = range(0, len(self.source), self.batch_size)
        local = list(self.starts(group))
        # FSDP all-gathers in every forward pass, so each rank must run as many as the others.
        padding = [0] * (strategy.is_sharded and len(local) * group.size < len(starts))
        requests = [self._request(start, start + self.batch_size) for start in local + padding]

        with evaluating(strategy.model), fork_rng(group.device):
            parts, unreadable = self._score_all(strategy, requests)
        strategy.reshard()

        by_start = dict(zip(local, parts, strict=False))
        for rank_parts, rank_unreadable in group.gather((by_start, unreadable)):
            by_start = by_start | rank_parts
            unreadable = unreadable | rank_unreadable
        merged = self._merge([by_start[start] for start in starts])
        count = len(self.source) - len(unreadable)
        if count == 0:
            raise InputError(f"Nothing can be scored. {self.source.name(0)}: {unreadable[0]}.")
        metrics = {"count": count, "skipped": len(unreadable), **self.task.summarize(merged, count)}
        rows = {name: merged[name] for name in self.task.unsummed if name in merged}
        totals = {name: total for name, total in merged.items() if name not in rows}
        rows["index"] = torch.from_numpy(np.delete(np.arange(len(self.source)), list(unreadable)))
        reasons = {self.source.name(index): why for index, why in sorted(unreadable.items())}
        return Scores(metrics, reasons, rows, sorted(unreadable), totals)

    def _request(self, start: int, stop: int) -> Request:
        indices = np.arange(start, min(stop, len(self.source)))
        return Request(indices, derive_each(self.seed, "evaluation", indices))

    def _score_all(
        self, strategy: SingleDevice, requests: list[Request]
    ) -> tuple[list[dict[str, Rows]], dict[int, str]]:
        """Each batch's reduced rows, and the unreadable samples."""
        device, held = strategy.group.device, 0
        parts, waiting, unreadable = list[dict[str, Rows]](), list[list[_Piece]](), dict[int, str]()
        with nullcontext(self.loader) if self.loader else closing(Loader(device)) as loader:
            batches = loader.batches(self.source, requests, self.workers)
            for request, loaded in zip(requests, batches, strict=True):
                waiting.append(self._score_batch(strategy, request, loaded))
                unreadable.update(loaded.unreadable)
                held += sum(piece.nbytes for piece in waiting[-1])
                if device.type != "cuda" or held > _MOST_BYTES_WAITING or request is requests[-1]:
                    if device.type == "cuda":
                        torch.cuda.synchronize(device)
                    parts += map(self._reduce_batch, waiting)
                    waiting, held = [], 0
        return parts, unreadable

    def _score_batch(
        self, strategy: SingleDevice, request: Request, loaded: Loaded
    ) -> list[_Piece]:
        """Score one batch, in halves if it runs out of memory."""
        device, count = strategy.group.device, len(request.indices)
        seed_generators(int(request.keys[0]), device)
        try:
            with autocast(device, self.precision):
                scored = self.task.score(strategy.model, loaded.batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or strategy.is_sharded or count == 1:
                raise
        else:
            readable = ~np.isin(request.indices, list(loaded.unreadable))
            rows = map_tensors(lambda each: each.to("cpu", non_blocking=each.is_cuda), scored)
            return [_Piece(rows, readable)]
        start = int(request.indices[0])
        middle = start + count // 2
        halves = [self._request(start, middle), self._request(middle, start + count)]
        batches = zip(halves, Loader(device).batches(self.source, halves, 0), strict=True)
        return [piece for half in batches for piece in self._score_batch(strategy, *half)]

    def _reduce_batch(self, pieces: list[_Piece]) -> dict[str, Rows]:
        reduced = [
            {name: self._reduce(name, each, readable) for name, each in rows.items()}
            for rows, readable in pieces
        ]
        return self._merge(reduced) if len(reduced) > 1 else reduced[0]

    def _reduce(self, name: str, rows: Rows, readable: np.ndarray) -> Rows:
        """Keep the readable samples' rows, and sum them unless they are unsummed."""
        if isinstance(rows, Tensor) and rows.ndim == 0:
            rows = rows.expand(len(readable))
        if len(rows) != len(readable):
            raise InputError(
                f"The task's score gave {len(rows)} rows of '{name}' for {len(readable)} samples. "
                "Return one row per sample."
            )
        if isinstance(rows, Tensor):
            rows = rows[torch.from_numpy(readable)]
            return rows if name in self.task.unsummed else rows.double().sum(0)
        if name not in self.task.unsummed:
            raise InputError(f"The task's score gave a list for '{name}'. Add it to `unsummed`.")
        # Copied, because a view would keep its whole batch alive and be pickled with it.
        return [row.clone() for row in compress(rows, readable)]

    def _merge(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Rows] = {}
        for name in parts[0]:
            column = [part[name] for part in parts]
            if name not in self.task.unsummed:
                merged[name] = torch.stack(column).sum(0)
            elif any(isinstance(rows, list) for rows in column):
                merged[name] = list(chain.from_iterable(column))
            else:
                merged[name] = torch.cat(column)
        return merged


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode and no_grad, then restore each module's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    was_training = model.training
    # Some models cache values in eval mode, such as attention biases, until train() is called.
    model.train()
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
        for module, training in modes:
            module.training = training
