"""The report and the table of many runs."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

from foveal.reporting.charts import Points, draw_chart
from foveal.reporting.page import metric_chart, ranking_values, render
from foveal.reporting.ranking import Entry, Ranking, Setting, value_text
from foveal.reporting.text import duration, number, one_line, spreadsheet_cell

_COLOURS = 6


def sweep_page(title: str, ranking: Ranking, folder: Path) -> str:
    """The page for a file in `folder`, from which it links to each run's own report."""
    best, metric = ranking.ranked[:_COLOURS], ranking.metric

    def curves(key: str) -> dict[str, Points]:
        return {setting.title: _mean_curve(setting, key) for setting in best}

    charts = [metric_chart(metric, curves(f"val_{metric.key}"))] * (metric.key != "loss")
    charts += [
        draw_chart(name, curves(key))
        for key, name in {"val_loss": "Validation loss", "loss": "Training loss"}.items()
    ]
    entries = [e for setting in (*ranking.ranked, *ranking.unranked) for e in setting.entries]
    keys = [key for key in _metric_keys(entries) if key not in ("count", "skipped")]
    rows = [
        (
            entry,
            _link(entry, folder),
            [number(entry.metrics.get(key, "-")) for key in keys]
            + ["-" if (seconds := _seconds(entry)) is None else duration(seconds)],
        )
        for entry in entries
    ]
    return render(
        "sweep.html", charts, title=title, runs=rows, keys=keys, **ranking_values(ranking)
    )


def sweep_table(entries: Sequence[Entry]) -> str:
    """CSV with a row for each run, and its numbers in full."""
    axes = list(dict.fromkeys(axis for entry in entries for axis in entry.values))
    keys = _metric_keys(entries)
    # `loss` and `steps` are fields too, and may have been swept.
    outcomes = [f"val_{key}" if key in axes else key for key in keys]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    header = ["run", *axes, "status", *outcomes, "steps_done", "best_step", "seconds", "error"]
    writer.writerow(map(_cell, header))
    for entry in entries:
        summary, seconds = entry.record and entry.record.summary, _seconds(entry)
        cells = [
            entry.name,
            *map(entry.values.get, axes),
            entry.status,
            *map(entry.metrics.get, keys),
            *((summary.steps, summary.best_step) if summary else (None, None)),
            seconds and round(seconds, 1),
            entry.error,
        ]
        writer.writerow(map(_cell, cells))
    return text.getvalue()


def _cell(value: object) -> str:
    return "" if value is None else spreadsheet_cell(one_line(value_text(value)))


def _metric_keys(entries: Sequence[Entry]) -> list[str]:
    """The task's own metrics first."""
    found = dict.fromkeys(key for entry in entries for key in entry.metrics)
    own = (m.key for entry in entries if entry.record for m in entry.record.history.metrics)
    return list(dict.fromkeys(key for key in own if key in found) | found)


def _seconds(entry: Entry) -> float | None:
    timings = entry.record.summary.timings if entry.record else {}
    return sum(timings.values()) if timings else None


def _link(entry: Entry, folder: Path) -> str | None:
    if entry.record is None or not (report := entry.record.folder / "report.html").is_file():
        return None
    try:
        path = os.path.relpath(report, folder.resolve())
    except ValueError:  # On another drive.
        return report.as_uri()
    return quote(os.fsencode(Path(path).as_posix()))


def _mean_curve(setting: Setting, key: str) -> Points:
    """As far as the shortest run goes. Folds differ a little in size, and so in their epochs."""
    curves = [entry.record.history.curve(key) for entry in setting.scored if entry.record]
    return [
        (fmean(x for x, _ in points), fmean(y for _, y in points))
        for points in zip(*curves, strict=False)
    ]
