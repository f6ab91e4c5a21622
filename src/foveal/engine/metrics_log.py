"""Reads the steps' figures from the device, now and then, and puts them on record."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal.engine.guard import Guard, is_overflow, was_applied
from foveal.engine.journal import JsonlWriter
from foveal.engine.memory import peak_memory_mb
from foveal.engine.micro_batches import MicroBatchIterator


class MetricsLogger:
    def __init__(
        self,
        journal: JsonlWriter,
        guard: Guard,
        feed: MicroBatchIterator,
        tell: Callable[[dict[str, Any]], None],
    ) -> None:
        self.journal = journal
        self.guard = guard
        self.feed = feed
        self.seconds = {"data": 0.0, "model": 0.0, "evaluation": 0.0}
        """Where the time went, over all starts of the run."""
        self._tell = tell
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._loss_scale: float | None = None
        self._window = _Window()
        self._is_first_step = True

    def add(self, step: int, figures: dict[str, Tensor], seconds: float) -> None:
        self._unread.append((step, figures))
        waited, self.feed.seconds_waited = self.feed.seconds_waited, 0.0
        self._window.steps += 1
        if self._is_first_step:
            self._window.start_up, self._is_first_step = seconds, False
        self._spend(data=waited, model=seconds - waited)

    def read(self) -> None:
        """The one place where training waits for the device."""
        unread, self._unread = self._unread, []
        asked = time.perf_counter()
        values = iter(torch.stack([v for _, figures in unread for v in figures.values()]).tolist())
        self._spend(data=0.0, model=time.perf_counter() - asked)
        for step, names in unread:
            figures = {name: next(values) for name in names}
            self._loss_scale = figures.get("loss_scale")
            if was_applied(figures):
                self.guard.note_applied()
                self.journal.add({k: v for k, v in figures.items() if k != "loss_scale"})
            elif not is_overflow(figures):
                cause = f"non-finite {'gradient' if abs(figures['loss']) < torch.inf else 'loss'}"
                samples = self.feed.names(step - 1)
                self.write({"step": step, "skipped_for": cause, "samples": samples})
                self.guard.note_skipped(step, cause, samples)

    def write_training(self, step: int, epoch: float, rate: float) -> None:
        window, self._window = self._window, _Window()
        group = self.feed.group
        own = (
            window.data / window.steps,
            window.model / window.steps,
            peak_memory_mb(group.device),
        )
        data, model, memory = zip(*group.gather(own), strict=True)
        step_seconds = (sum(data) + sum(model)) / group.size
        pace = step_seconds
        if window.start_up and window.steps > 1:
            pace = (window.data + window.model - window.start_up) / (window.steps - 1)
        line = {"step": step, "epoch": epoch, "loss": None, "lr": rate}
        line |= self.journal.since_line.take()
        if self._loss_scale is not None:
            line["loss_scale"] = self._loss_scale
        line |= {
            "data_seconds": sum(data) / group.size,
            "model_seconds": sum(model) / group.size,
            "images_per_second": self.feed.batch_size / step_seconds,
            "peak_memory_mb": max(filter(None, memory), default=None),
            "seconds_left": (self.feed.steps - step) * pace,
        }
        self.write(line)

    def write_epoch(self, step: int, epoch: int) -> None:
        means = {f"epoch_{name}": mean for name, mean in self.journal.since_epoch.take().items()}
        self.write({"step": step, "epoch": epoch, **means})

    def write(self, line: dict[str, Any]) -> None:
        self.journal.write(line)
        self._tell(line)

    def state(self) -> dict[str, Any]:
        return dict(self.seconds)

    def restore(self, state: dict[str, Any]) -> None:
        self.seconds = state

    def _spend(self, data: float, model: float) -> None:
        self._window.data += data
        self._window.model += model
        self.seconds["data"] += data
        self.seconds["model"] += model


class _Window:
    """The time spent since the last training line."""

    steps = 0
    data = 0.0
    model = 0.0
    start_up = 0.0
    """That of a process's first step, which compiles and computes what later ones reuse."""
