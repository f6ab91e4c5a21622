"""Reads a sweep's runs, or any runs, for ranking, and writes their table and report."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from foveal.config.run_folder import (
    FINGERPRINT,
    RECIPE,
    REPORT,
    SEARCH,
    SWEEP,
    SWEEP_TABLE,
    is_free,
)
from foveal.errors import InputError, first_line, listing
from foveal.files import read_json, writing
from foveal.registry import DEFAULT_TASK
from foveal.reporting.ranking import REPEATS, Entry, Ranking
from foveal.reporting.record import Record
from foveal.reporting.report_data import ReportData
from foveal.reporting.search_record import SearchRecord
from foveal.reporting.sweep_page import sweep_page, sweep_table
from foveal.reporting.sweep_record import SweepRecord, SweepRun
from foveal.reporting.text import one_line, print_table
from foveal.training.run_report import read_record, write_page

# Chosen from the training samples, so they may differ between the folds of one setting.
_FOLLOW_THE_FOLD = {"epochs", "steps", "eval_every", "schedule.warmup_steps", "pixel_range"}


def read_entry(out: Path, run: SweepRun) -> Entry:
    """How a run of the sweep in `out` stands."""
    path = out / run.name
    try:
        if (path / RECIPE).is_file():
            entry = _entry(read_record(path), run.values)._replace(name=run.name)
        else:
            status = "unfinished" if (path / SEARCH).is_file() else "waiting"
            entry = Entry(run.name, run.values, status)
    except InputError as error:
        return Entry(run.name, run.values, "failed", error=run.error or first_line(error))
    if run.error and entry.status != "finished":
        return entry._replace(status="failed", error=run.error)
    return entry


def read_sweep(out: Path) -> list[Entry]:
    record = SweepRecord.read(out / SWEEP)
    return [read_entry(out, run) for run in record.runs] if record else []


def run_folders(paths: Sequence[Path]) -> list[Path]:
    """With a sweep's folder replaced by its runs, and without its files, as `runs/s/*` gives."""
    folders: list[Path] = []
    for path in paths:
        if record := SweepRecord.read(path.expanduser() / SWEEP):
            inner = (path / run.name for run in record.runs)
            folders += (each for each in inner if (each.expanduser() / RECIPE).is_file())
        elif (path / RECIPE).is_file() or not (path.exists() and (path.parent / SWEEP).is_file()):
            folders.append(path)
    if not folders:
        raise InputError(f"No run has begun in {listing(paths)}.")
    return list(dict.fromkeys(folders))


def rank_runs(runs: Sequence[Record]) -> Ranking | None:
    """None unless there are several, all of one task."""
    tasks = {str(run.settings.get("task", DEFAULT_TASK)) for run in runs}
    return Ranking(_entries(runs)) if len(runs) > 1 and len(tasks) == 1 else None


def _entries(runs: Sequence[Record]) -> list[Entry]:
    """Runs from anywhere. Those that differ only in seed, fold and hardware share a setting."""
    if values := _values_in_sweep(runs):
        return [_entry(run, own) for run, own in zip(runs, values, strict=True)]
    names = sorted({name for run in runs for name in run.settings})
    names = [
        name
        for name in names
        if (name in ("data", "val_data") or not is_free(name))
        and any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)
    ]
    fewer = [name for name in names if name not in _FOLLOW_THE_FOLD]
    cells = {repr([run.settings.get(name) for name in fewer]) for run in runs}
    if len(cells) == len(runs) and all("fold" in run.settings for run in runs):
        names = fewer
    names.sort(key=lambda name: name in REPEATS)
    return [_entry(run, {name: run.settings.get(name) for name in names}) for run in runs]


def write_results(out: Path, entries: Sequence[Entry]) -> Ranking:
    """Write a sweep's table and report."""
    with writing(out / SWEEP_TABLE) as scratch:
        scratch.write_text(sweep_table(entries), encoding="utf-8", newline="")
    write_page(sweep_page(str(out), ranking := Ranking(entries), out), out / REPORT)
    return ranking


def print_ranking(ranking: Ranking) -> None:
    print_table(ranking.rows())
    failures = (f"{entry.name} failed: {entry.error}" for entry in ranking.entries if entry.error)
    print(*map(one_line, [ranking.headline(), *ranking.remarks(), *failures]), sep="\n")


def _entry(record: Record, values: dict[str, Any]) -> Entry:
    search, summary = SearchRecord.read(record.folder / SEARCH), record.summary
    # A killed run looks like a live one, and a search holds a finished trial before its own end.
    is_open = summary.status == "running" or (search and not search.is_finished)
    stored: dict[str, Any] = {}
    with suppress(InputError):
        stored = read_json(record.folder / FINGERPRINT)
    return Entry(
        record.name,
        values,
        "unfinished" if is_open else summary.status,
        record._replace(data=ReportData()),  # Without the pictures, which are large.
        summary.reason if summary.status == "failed" else None,
        _validation(record, stored),
        search is not None and len(search.trials) > 1,
        _digest(stored.get("train")),
    )


def _validation(record: Record, stored: dict[str, Any]) -> str:
    """A hash of all that decides which samples a run is scored on."""
    parts = ["train", "fold"] if "fold" in stored else ["val"]
    if parts[0] not in stored:
        parts = ["train", "groups", "near_duplicates"]
    facts = [*map(stored.get, parts), record.settings.get("val_share")]
    return _digest([*facts, record.summary.metrics.get("count")])


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _values_in_sweep(runs: Sequence[Record]) -> list[dict[str, Any]] | None:
    """The swept values of runs that all belong to one sweep."""
    parent = runs[0].folder.parent
    sweep = SweepRecord.read(parent / SWEEP)
    known = {parent / run.name: run.values for run in sweep.runs} if sweep else {}
    return [known[run.folder] for run in runs] if all(r.folder in known for r in runs) else None
