"""Keeps a run's report fresh, and makes reports from run folders."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from foveal.errors import InputError, first_line
from foveal.files import read_json, read_text, write_json, write_text, writing
from foveal.group import Group
from foveal.keys import seed_generators, sparing_generators
from foveal.protocols import Hook, Progress
from foveal.recipes.files import read_recipe
from foveal.recipes.run_folder import FINDINGS, RECIPE, REPORT, SUMMARY, RunFolder
from foveal.reporting.findings import Findings
from foveal.reporting.page import Record, comparison_page, run_page

log = logging.getLogger(__name__)

Examine: TypeAlias = Callable[[Any, Mapping[str, Any]], Findings]
"""Takes the best model and its validation rows."""


class RunReport(Hook):
    """No failure here is worth a run."""

    def __init__(
        self, out: Path, facts: Mapping[str, str], summarize: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._out = out
        self._facts = {topic: facts[topic] for topic in ("model", "data")}
        self._summarize = summarize

    def examine(self, find: Examine, group: Group, model: Any, rows: Mapping[str, Any]) -> None:
        """On every process, because a sharded model cannot run on one alone."""
        try:
            with sparing_generators(group.device):
                seed_generators(0, group.device)
                findings = find(model, rows).model_copy(update={"facts": self._facts})
            if group.is_main:
                write_json(self._out / FINDINGS, findings.model_dump())
        except Exception as error:
            log.warning(f"The report lacks its pictures: {first_line(error)}")

    def on_log(self, progress: Progress, line: Mapping[str, Any]) -> None:
        if "val_count" in line and progress.step < progress.steps:
            self.write(self._summarize())

    def write(self, summary: Mapping[str, Any]) -> None:
        try:
            write_text(self._out / REPORT, run_page(read_record(self._out, summary)))
        except Exception as error:
            log.warning(f"{self._out / REPORT} could not be written: {first_line(error)}")


def write_report(runs: Sequence[Record], out: Path | None) -> Path:
    path = out or (
        Path(runs[0].name).expanduser() / REPORT if len(runs) == 1 else Path("comparison.html")
    )
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} should end in .html.")
    with writing(path) as scratch:
        page = run_page(runs[0]) if len(runs) == 1 else comparison_page(runs)
        scratch.write_text(page, encoding="utf-8")
    return path


def read_record(run: Path, summary: Mapping[str, Any] | None = None) -> Record:
    folder = run.expanduser()
    if not RunFolder(folder).holds_run:
        raise InputError(f"{run} is not a run folder: it has no {RECIPE}.")
    lines = []
    if (folder / "metrics.jsonl").exists():
        for text in read_text(folder / "metrics.jsonl").splitlines():
            with suppress(ValueError):  # A live run may be halfway through its last line.
                lines.append(json.loads(text))
    if summary is None:
        summary = read_json(folder / SUMMARY) if (folder / SUMMARY).exists() else _so_far(lines)
    try:
        stored = read_json(folder / FINDINGS) if (folder / FINDINGS).exists() else {}
        findings = Findings.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{folder / FINDINGS} is damaged. Delete it.") from error
    return Record(str(run), read_recipe(folder / RECIPE), summary, lines, findings)


def _so_far(lines: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For a run that is going on, or was killed."""
    scored = [
        {
            key.removeprefix(prefix): value
            for key, value in line.items()
            if key.startswith(prefix) and value is not None
        }
        for line in lines
        for prefix in ("val_", "val_ema_")
        if line.get(f"{prefix}loss") is not None
    ]
    best = max(
        scored,
        key=lambda s: (s.get("top1") or s.get("map") or s.get("oiou") or 0, -s["loss"]),
        default={},
    )
    steps = lines[-1]["step"] if lines else 0
    return {"status": "running", "steps": steps, "metrics": best, "timings": {}}
