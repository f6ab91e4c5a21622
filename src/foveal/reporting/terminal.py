"""A run as the terminal shows it: the plan, the progress and the ending."""

import logging
import math
import shlex
import textwrap
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from foveal.protocols import Hook, Progress
from foveal.reporting.bars import SECONDS_BETWEEN_REDRAWS, Bar, start_bar
from foveal.reporting.cell import current_cell
from foveal.reporting.console import console
from foveal.reporting.search_record import SearchRecord
from foveal.reporting.text import duration, format_values, number
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)

_SHOWN_OTHERWISE = (
    *("step", "epoch", "count", "skipped", "grad_norm", "loss_scale", "peak_memory_mb"),
    *("data_seconds", "model_seconds", "images_per_second", "seconds_left"),
)


def describe_model(name: str, model: nn.Module) -> str:
    return f"{name}, {sum(parameter.numel() for parameter in model.parameters()):,} parameters"


def show_plan(facts: Mapping[str, str], chosen: Mapping[str, Any]) -> None:
    choices = " ".join(f"{name}={number(value)}" for name, value in chosen.items())
    width = max(40, console.width - 8)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for topic, text in {**facts, "chosen": choices}.items():
        lines = [line for part in text.split("\n") for line in wrapper.wrap(part)]
        for index, line in enumerate(lines):
            log.info(f"{'' if index else topic:8}{line}")


def show_search(record: SearchRecord) -> None:
    header, *rows = record.rows()
    width = max(len(title) for title, *_ in rows)
    for index, (title, score, took) in enumerate(rows):
        log.info(
            f"{'' if index else 'tried':8}{title:{width}}  {header[1]} {score:6} {took}".rstrip()
        )
    for line in record.remarks():
        log.info(line)


def how_to_go_on(out: Path, is_trainers: bool = False) -> str:
    if current_cell():
        return "run the cell again" + f" with out={str(out)!r}" * is_trainers
    run = shlex.quote(str(out))
    return f"run the script again with out={run}" if is_trainers else f"foveal resume {run}"


def show_ending(
    out: Path, summary: Mapping[str, Any], spec: TaskSpec | None, task: str | None
) -> None:
    """`task` is the recipe's name for `spec`. A Trainer has neither."""
    run, steps = shlex.quote(str(out)), summary["steps"]
    if summary["status"] == "stopped":
        how = how_to_go_on(out, is_trainers=not task)
        log.warning(f"Stopped by {summary['reason']} and saved at step {steps}. To go on: {how}")
        if summary["best_step"] == 0:
            log.info("Training has not yet improved on the starting weights, so best/ holds those.")
        return
    took = duration(sum(summary["timings"].values()))
    why = f", by {summary['reason']}" if "reason" in summary else ""
    log.info(f"Finished {steps} steps in {took}{why}.", extra={"style": "bold green"})
    if summary["metrics"]:
        scores = format_values(_shown(summary["metrics"]))
        count, step = summary["metrics"]["count"], summary["best_step"]
        origin = f"{'the average ' if summary['best_weights'] == 'ema' else ''}at step {step}"
        log.info(f"best    {scores}  on {count} validation samples, {origin}")
        if step == 0:
            log.warning("Training did not improve on the starting weights, so best/ holds those.")
    log.info(f"model   {out / 'best'}")
    log.info(f"report  {out / 'report.html'}")
    if spec and task:
        flags = " --text SENTENCE" * ("text" in spec.uses) + f" --task {task}" * (":" in task)
        command = f"foveal predict {run} IMAGES{flags}"
        log.info(f"next    {_predicting_in_python(out, spec, task) if current_cell() else command}")


def _predicting_in_python(out: Path, spec: TaskSpec, task: str) -> str:
    own, text = f", task={task!r}" * (":" in task), ", text=SENTENCE" * ("text" in spec.uses)
    return f"foveal.load({str(out)!r}{own}).predict(IMAGES{text})"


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
        place = f"step {line['step']}/{progress.steps}  epoch {line['epoch']:.1f}"
        shown = format_values(_shown(line))
        if "lr" in line:
            pace = (
                f"{line['images_per_second']:,.1f} images/s  {duration(line['seconds_left'])} left"
            )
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
