"""Copies the steps' metrics from the device now and then, and logs them to metrics.jsonl."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from foveal.engine.guard import Guard
from foveal.engine.memory import peak_memory_mb
from foveal.engine.micro_batches import MicroBatchIterator
from foveal.engine.precision import LossScale
from foveal.files import to_json

log = logging.getLogger(__name__)


@dataclass
class RunningMeans:
    totals: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.totals[name] = self.totals.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def pop(self) -> dict[str, float]:
        means = {name: total / self.counts[name] for name, total in self.totals.items()}
        self.totals, self.counts = {}, {}
        return means


class JsonlWriter:
    """Appends to metrics.jsonl on rank 0.

    A checkpoint stores the file's length and the running means. A resumed run truncates the file
    to that length, so no step is logged twice or missing.
    """

    def __init__(self, path: Path, is_main: bool) -> None:
        self.since_line = RunningMeans()
        self.since_epoch = RunningMeans()
        self._path = path
        self._is_main = is_main
        self._length = 0
        self._file: TextIO | None = None

    def open(self) -> None:
        if self._is_main:
            self._file = self._path.open("a", encoding="ascii", newline="\n", buffering=1)
            if self._file.tell() < self._length:
                log.warning(f"{self._path} has lost its last lines, so the curves have a gap.")
                self._length = self._path.read_bytes().rfind(b"\n") + 1
            self._file.truncate(self._length)

    def write(self, line: dict[str, Any]) -> None:
        if self._file is not None:
            self._length += self._file.write(to_json(line) + "\n")

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def state(self) -> dict[str, Any]:
        if self._file is not None:
            os.fsync(self._file.fileno())
        means = {"since_line": asdict(self.since_line), "since_epoch": asdict(self.since_epoch)}
        return {"length": self._length, **means}

    def restore(self, state: dict[str, Any]) -> None:
        self._length = state["length"]
        self.since_line = RunningMeans(**state["since_line"])
        self.since_epoch = RunningMeans(**state["since_epoch"])


@dataclass
class _Interval:
    """The seconds spent since the last training line."""

    steps: int = 0
    data: float = 0.0
    model: float = 0.0
    first_step: float = 0.0
    """Those of a process's first step, which compiles and fills caches. The ETA leaves them out."""


class MetricsLogger:
    """Averages the steps' metrics and timings into log lines, and reports skipped steps."""

    def __init__(
        self,
        writer: JsonlWriter,
        guard: Guard,
        batches: MicroBatchIterator,
        on_log: Callable[[dict[str, Any]], None],
    ) -> None:
        self.writer = writer
        self.guard = guard
        self.batches = batches
        self.seconds = {"data": 0.0, "model": 0.0, "evaluation": 0.0}
        """The run's total times, across resumes."""
        self._on_log = on_log
        self._on_device: list[tuple[int, dict[str, Tensor]]] = []
        self._loss_scale: float | None = None
        self._interval = _Interval()
        self._is_first_step = True

    def add(self, step: int, metrics: dict[str, Tensor], seconds: float) -> None:
        self._on_device.append((step, metrics))
        waited, self.batches.seconds_waited = self.batches.seconds_waited, 0.0
        self._interval.steps += 1
        if self._is_first_step:
            self._interval.first_step, self._is_first_step = seconds, False
        self._add_time(data=waited, model=seconds - waited)

    def latest_loss(self) -> float:
        """That of the step just added. It waits for the device, and changes nothing logged."""
        return self._on_device[-1][1]["loss"].item()

    def fetch(self) -> None:
        """Copy the pending metrics to the host. Training needs no other synchronisation."""
        pending, self._on_device = self._on_device, []
        started = time.perf_counter()
        values = iter(torch.stack([v for _, metrics in pending for v in metrics.values()]).tolist())
        self._add_time(data=0.0, model=time.perf_counter() - started)
        for step, names in pending:
            metrics = {name: next(values) for name in names}
            self._loss_scale = metrics.pop("loss_scale", None)
            is_loss_finite = math.isfinite(metrics["loss"])
            if is_loss_finite and math.isfinite(metrics["grad_norm"]):
                self.guard.skips_in_a_row = 0
                self.writer.since_line.add(metrics)
                self.writer.since_epoch.add(metrics)
            # An fp16 overflow is routine as long as the loss scale can still come down.
            elif not (is_loss_finite and (self._loss_scale or 0) > LossScale.FLOOR):
                cause = f"non-finite {'gradient' if is_loss_finite else 'loss'}"
                samples = self.batches.sample_names(step - 1)
                self.write({"step": step, "skipped_for": cause, "samples": samples})
                self.guard.record_skipped(step, cause, samples)

    def write_training(self, step: int, epoch: float, lr: float) -> None:
        spent, self._interval = self._interval, _Interval()
        group = self.batches.group
        local = spent.data / spent.steps, spent.model / spent.steps, peak_memory_mb(group.device)
        data, model, memory = zip(*group.gather(local), strict=True)
        step_seconds = eta_step_seconds = (sum(data) + sum(model)) / group.size
        if spent.first_step and spent.steps > 1:
            eta_step_seconds = (spent.data + spent.model - spent.first_step) / (spent.steps - 1)
        line = {"step": step, "epoch": epoch, "loss": None, "lr": lr} | self.writer.since_line.pop()
        if self._loss_scale is not None:
            line["loss_scale"] = self._loss_scale
        line |= {
            "data_seconds": sum(data) / group.size,
            "model_seconds": sum(model) / group.size,
            "images_per_second": self.batches.batch_size / step_seconds,
            "peak_memory_mb": max(filter(None, memory), default=None),
            "seconds_left": (self.batches.steps - step) * eta_step_seconds,
        }
        self.write(line)

    def write_epoch(self, step: int, epoch: int) -> None:
        means = {f"epoch_{name}": mean for name, mean in self.writer.since_epoch.pop().items()}
        self.write({"step": step, "epoch": epoch, **means})

    def write(self, line: dict[str, Any]) -> None:
        self.writer.write(line)
        self._on_log(line)

    def state(self) -> dict[str, Any]:
        return dict(self.seconds)

    def restore(self, state: dict[str, Any]) -> None:
        self.seconds = state

    def _add_time(self, data: float, model: float) -> None:
        self._interval.data += data
        self._interval.model += model
        self.seconds["data"] += data
        self.seconds["model"] += model
