"""What is shown when a run ends: its result, its files, and what to do next."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foveal.errors import counted
from foveal.reporting.cell import current_cell
from foveal.reporting.plan import show_topic
from foveal.reporting.record import Record
from foveal.reporting.search_record import SearchRecord
from foveal.reporting.summary_text import NO_BETTER, NO_BETTER_YET, remarks, sentences
from foveal.reporting.text import duration, format_values
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)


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
    out: Path,
    summary: Mapping[str, Any],
    spec: TaskSpec | None,
    task: str | None,
    record: Record | None = None,
) -> None:
    """`task` is the recipe's name for `spec`. A Trainer has neither.

    With the `record` of the run's report, its advice is shown too.
    """
    steps, best_step, metrics = summary["steps"], summary["best_step"], summary["metrics"]
    if summary["status"] == "stopped":
        how = how_to_go_on(out, is_trainers=not task)
        log.warning(f"Stopped by {summary['reason']} and saved at step {steps:,}. To go on: {how}")
        if best_step == 0:
            log.info(NO_BETTER_YET)
        return
    took = duration(sum(summary["timings"].values()))
    why = f", by {summary['reason']}" if "reason" in summary else ""
    result = next(sentences(spec.metrics if spec else (), metrics), "")
    finished = f"Finished {counted(steps, 'step')} in {took}{why}. {result}"
    log.info(finished.rstrip(), extra={"style": "bold green"})
    # The commands are a shell's, so a notebook leaves them to the report.
    said = remarks(record) if record and not current_cell() else ()
    advice = [remark for remark in said if remark.commands and not remark.is_general]
    if metrics:
        scores = format_values({k: v for k, v in metrics.items() if k not in ("count", "skipped")})
        samples = "" if result else f"on {counted(metrics['count'], 'validation sample')}, "
        weights = "the EMA " if summary["best_weights"] == "ema" else ""
        log.info(f"best    {scores}  {samples}{weights}at step {best_step:,}")
        if best_step == 0 and not any(remark.text.startswith(NO_BETTER) for remark in advice):
            log.warning(NO_BETTER)
    log.info(f"model   {out / 'best'}")
    log.info(f"report  {out / 'report.html'}")
    for remark in advice:
        show_topic("advice", remark.text)
        for command in remark.commands:
            log.info(f"{'':8}{command}")  # Unwrapped, so that it can be pasted.
    if spec and task:
        lines = _next_in_python(out, spec, task) if current_cell() else _next(out, spec, task)
        for index, line in enumerate(lines):
            log.info(f"{'' if index else 'next':8}{line}")


def _next(out: Path, spec: TaskSpec, task: str) -> list[str]:
    run, own = shlex.quote(str(out)), f" --task {task}" * (":" in task)
    predict = f"foveal predict {run} IMAGES{' --text SENTENCE' * ('text' in spec.uses)}{own}"
    if "mask_ratio" in spec.uses:  # An autoencoder is of use only as a start for another run.
        return [f"foveal train --data LABELLED_IMAGES --weights {run}", predict]
    return [predict, *(f"foveal {command} {run}{own}" for command in ("eval", "export", "serve"))]


def _next_in_python(out: Path, spec: TaskSpec, task: str) -> list[str]:
    own, text = f", task={task!r}" * (":" in task), ", text=SENTENCE" * ("text" in spec.uses)
    return [f"foveal.load({str(out)!r}{own}).predict(IMAGES{text})"]
