"""Scores a model on every sample exactly once, whatever the number of processes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.data.loading.loader import load_batches
from foveal.engine.config import Precision
from foveal.engine.memory import is_out_of_memory
from foveal.engine.parallel import SingleDevice
from foveal.engine.precision import autocast
from foveal.errors import InputError
from foveal.protocols import Task
from foveal.rng import derive_each, fork_rng, seed_generators


class Scores(NamedTuple):
    metrics: dict[str, float]
    unreadable: dict[str, str]
    rows: dict[str, Tensor]
    """The task's unsummed rows, and under "index" the sample that each belongs to."""
    skipped: list[int]
    """The indices of the unreadable samples."""


@dataclass(frozen=True)
class Evaluator:
    task: Task
    source: BatchDataset
    batch_size: int
    workers: int = 0
    seed: int = 0
    precision: Precision = "fp32"

    def __call__(self, strategy: SingleDevice) -> Scores:
        """Batches are dealt out whole and summed in order, so the process count changes no bit."""
        group = strategy.group
        starts = range(0, len(self.source), self.batch_size)
        own = list(starts[group.rank :: group.size])
        # Shards are gathered in every forward pass, so no process may sit one out.
        padding = [0] * (strategy.is_sharded and len(own) * group.size < len(starts))
        requests = [self._request(start, start + self.batch_size) for start in own + padding]

        sums, unreadable = [], {}
        batches = load_batches(self.source, requests, self.workers, group.device)
        with evaluating(strategy.model), closing(batches), fork_rng(group.device):
            for request, loaded in zip(requests, batches, strict=True):
                sums.append(self._sum_rows(strategy, request, loaded))
                unreadable.update(loaded.unreadable)
        strategy.release()

        by_start = {}
        for their_sums, theirs in group.gather((dict(zip(own, sums, strict=False)), unreadable)):
            by_start.update(their_sums)
            unreadable.update(theirs)
        totals = self._join([by_start[start] for start in starts])
        count = len(self.source) - len(unreadable)
        if count == 0:
            raise InputError(f"Nothing can be scored. {self.source.name(0)}: {unreadable[0]}.")
        metrics = {"count": count, "skipped": len(unreadable), **self.task.summarize(totals, count)}
        rows = {name: totals[name] for name in self.task.unsummed if name in totals}
        rows["index"] = torch.from_numpy(np.delete(np.arange(len(self.source)), list(unreadable)))
        reasons = {self.source.name(index): why for index, why in sorted(unreadable.items())}
        return Scores(metrics, reasons, rows, sorted(unreadable))

    def _join(self, parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        columns = {name: [part[name] for part in parts] for name in parts[0]}
        return {
            name: torch.cat(column) if name in self.task.unsummed else torch.stack(column).sum(0)
            for name, column in columns.items()
        }

    def _request(self, start: int, stop: int) -> Request:
        indices = np.arange(start, min(stop, len(self.source)))
        return Request(indices, derive_each(self.seed, "evaluation", indices))

    def _sum_rows(
        self, strategy: SingleDevice, request: Request, loaded: Loaded
    ) -> dict[str, Tensor]:
        device, count = strategy.group.device, len(request.indices)
        seed_generators(int(request.keys[0]), device)
        try:
            with autocast(device, self.precision):
                rows = self.task.score(strategy.model, loaded.batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or strategy.is_sharded or count == 1:
                raise
        else:
            readable = torch.from_numpy(~np.isin(request.indices, list(loaded.unreadable)))
            own = {name: _rows(name, value, count)[readable] for name, value in rows.items()}
            return {
                name: value if name in self.task.unsummed else value.double().sum(0)
                for name, value in own.items()
            }
        start = int(request.indices[0])
        halves = [
            self._request(start + a, start + b) for a, b in ((0, count // 2), (count // 2, count))
        ]
        batches = load_batches(self.source, halves, 0, device)
        return self._join(
            [self._sum_rows(strategy, *half) for half in zip(halves, batches, strict=True)]
        )


def _rows(name: str, value: Tensor, count: int) -> Tensor:
    if value.ndim > 0 and len(value) != count:
        raise InputError(
            f"The task's score gave {len(value)} rows of '{name}' for {count} samples. "
            "Return one row per sample."
        )
    value = value.cpu()
    return value.expand(count) if value.ndim == 0 else value


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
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
