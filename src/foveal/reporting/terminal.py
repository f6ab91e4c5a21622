"""A run's progress, as a bar or as lines."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from foveal.protocols import Hook, Progress
from foveal.reporting.bars import SECONDS_BETWEEN_REDRAWS, Bar, start_bar
from foveal.reporting.text import duration, format_values, number, speed

log = logging.getLogger(__name__)

_SHOWN_OTHERWISE = (
    *("step", "epoch", "count", "skipped", "grad_norm", "loss_scale", "peak_memory_mb"),
    *("data_seconds", "model_seconds", "images_per_second", "seconds_left"),
)


class ProgressDisplay(Hook):
    """Shows a bar in a terminal or a notebook, and plain lines anywhere else.

    Args:
        latest_loss: Gives the last step's loss, which a bar shows until the first line is logged.
    """

    def __init__(self, latest_loss: Callable[[], float]) -> None:
        self._latest_loss = latest_loss
        self._bar: Bar | None = None
        self._text = "training"
        self._has_logged = False

    def on_start(self, progress: Progress) -> None:
        self._bar = start_bar(progress.step, progress.steps, self._text)
        self._start = progress.step
        self._timed_from = progress.step, time.monotonic()
        self._estimated_at = -math.inf

    def on_step(self, progress: Progress) -> None:
        if self._bar is None:
            return
        if not self._has_logged:
            self._estimate(progress)
        self._bar.update(progress.step, self._text)

    def _estimate(self, progress: Progress) -> None:
        step, since = self._timed_from
        # Reading the loss waits for the device, so it is done only as often as it can be seen.
        if time.monotonic() - self._estimated_at >= SECONDS_BETWEEN_REDRAWS:
            loss = self._latest_loss()
            self._estimated_at = time.monotonic()
            pace = (self._estimated_at - since) / (progress.step - step)
            left = duration(pace * (progress.steps - progress.step))
            self._text = f"loss {number(loss)}  {left} left"
        if step == self._start:  # The first step fills caches, and is slower than the rest.
            self._timed_from = progress.step, time.monotonic()

    def on_log(self, progress: Progress, line: Mapping[str, Any]) -> None:
        if "lr" not in line and "val_count" not in line:
            return
        place = f"step {line['step']:,}/{progress.steps:,}  epoch {line['epoch']:.1f}"
        shown = format_values(_shown(line))
        if "lr" in line:
            pace = f"{speed(line['images_per_second'])}  {duration(line['seconds_left'])} left"
            if self._bar is None:
                log.info(f"{place}  {shown}  {pace}")
            else:
                self._text, self._has_logged = f"{shown}  {pace}", True
                self._bar.update(progress.step, self._text)
        elif self._bar is None:
            log.info(f"{place}  {shown}", extra={"style": "bold"})
        else:
            self._bar.show_scores(f"{place}  {shown}")

    def on_end(self, progress: Progress) -> None:
        if self._bar is not None:
            self._bar.stop()


def _shown(line: Mapping[str, Any]) -> dict[str, Any]:
    return {
        k: v
        for k, v in line.items()
        if k.removeprefix("val_").removeprefix("ema_") not in _SHOWN_OTHERWISE
    }
