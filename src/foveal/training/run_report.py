"""Keeps a run's report fresh, and makes reports from run folders."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel, ValidationError

from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import (
    AUDIT,
    FINDINGS,
    RECIPE,
    REPORT,
    REVIEW,
    SEARCH,
    SUMMARY,
    SUSPECTS,
    RunFolder,
)
from foveal.distributed import DistContext
from foveal.errors import InputError, first_line
from foveal.files import read_json, write_json, write_text, writing
from foveal.protocols import Hook, Progress
from foveal.registry import DEFAULT_TASK, builtin_specs, get_spec
from foveal.reporting.history import History
from foveal.reporting.page import comparison_page, run_page
from foveal.reporting.ranking import Ranking
from foveal.reporting.record import Record, Summary
from foveal.reporting.report_data import ReportData, Table
from foveal.reporting.search_record import SearchRecord
from foveal.rng import fork_rng, seed_generators
from foveal.settings import damage
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)

Examine: TypeAlias = Callable[[Any, Mapping[str, Any]], ReportData]
"""Takes the best model and its validation rows."""
Stored = TypeVar("Stored", bound=BaseModel)

_METRICS = "metrics.jsonl"


class RunReport(Hook):
    """Writes report.html at each evaluation. A failure here is a warning, and never ends a run."""

    def __init__(
        self,
        out: Path,
        plan: Mapping[str, str],
        spec: TaskSpec | None,
        summarize: Callable[[], Mapping[str, Any]],
    ) -> None:
        self.record: Record | None = None
        """What the report was last written from."""
        self._out = out
        self._facts = {topic: plan[topic] for topic in ("model", "data")}
        self._summarize = summarize
        self._metrics = (spec or get_spec(DEFAULT_TASK)).metrics
        # First read after a resumed run has cut the file back; from then on it only grows.
        self._history = History(out / _METRICS, self._metrics)

    def examine(
        self, find: Examine, dist: DistContext, model: Any, rows: Mapping[str, Any]
    ) -> None:
        """Store what the report shows of a new best model. A sharded one needs every rank."""
        try:
            with fork_rng(dist.device):
                seed_generators(0, dist.device)
                stored = {"facts": self._facts, "metrics": [*self._metrics]}
                data = find(model, rows).model_copy(update=stored)
            if dist.is_main:
                write_json(self._out / FINDINGS, data.model_dump())
        except Exception as error:
            log.warning(f"The report lacks its pictures: {first_line(error)}")

    def on_log(self, progress: Progress, line: Mapping[str, Any]) -> None:
        if "val_count" in line and progress.step < progress.steps:
            self.write(self._summarize())

    def write(self, summary: Mapping[str, Any]) -> None:
        try:
            record = read_record(self._out, summary, self._history)
            write_text(self._out / REPORT, run_page(record))
            self.record = record
        except Exception as error:
            log.warning(f"{self._out / REPORT} could not be written: {first_line(error)}")


def write_report(runs: Sequence[Record], path: Path, ranking: Ranking | None = None) -> None:
    write_page(run_page(runs[0]) if len(runs) == 1 else comparison_page(runs, ranking), path)


def write_page(page: str, path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} should end in .html.")
    with writing(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


def read_record(
    run: Path, summary: Mapping[str, Any] | None = None, history: History | None = None
) -> Record:
    """Reads a run folder. A live run gives its own summary, and the history read so far."""
    folder = run.expanduser()
    if not (folder / RECIPE).is_file():
        raise InputError(f"{run} is not a run folder: it has no {RECIPE}.")
    data = _read(folder / FINDINGS, ReportData) or ReportData()
    for name in (REVIEW, AUDIT):
        data.add(_read(folder / name, ReportData) or ReportData())
    if search := SearchRecord.read(folder / SEARCH):
        data.tables.insert(0, Table("What was tried", search.rows()))
        # An extended run has a new summary, and weights that the test split has not seen.
        if "test_metrics" not in (RunFolder(folder).summary() if summary is None else summary):
            search.test = None
        data.remarks += search.remarks()
    settings = read_recipe(folder / RECIPE)
    # A report never imports a task. One that is not built in has stored its metrics.
    spec = builtin_specs().get(str(settings.get("task", DEFAULT_TASK)))
    history = history or History(folder / _METRICS, spec.metrics if spec else data.metrics)
    history.update()
    if summary is None:
        outcome = _read(folder / SUMMARY, Summary) or Summary.so_far(history)
    else:
        outcome = Summary.model_validate(summary)
    folder, lacks_audit = folder.resolve(), (folder / REVIEW).exists() and not data.is_audited
    suspects = folder / SUSPECTS if data.is_audited and _has_rows(folder / SUSPECTS) else None
    return Record(str(run), folder, settings, outcome, history, data, spec, suspects, lacks_audit)


def _has_rows(table: Path) -> bool:
    return table.is_file() and len(table.read_bytes().split(b"\n", 1)[-1].strip()) > 0


def _read(path: Path, kind: type[Stored]) -> Stored | None:
    try:
        return kind.model_validate(read_json(path)) if path.exists() else None
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged ({damage(error)}). Delete it to get a report without it."
        ) from error
