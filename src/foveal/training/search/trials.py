"""Runs a search's trials, remembers its decisions, and makes the best trial the run itself.

A search is plain code that calls `decide` and `trial`. After a kill it starts again from the top,
and both return what they stored, so it takes the same path.
"""

import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from foveal.config.fields import Fields
from foveal.config.run_folder import (
    AUDIT,
    FINGERPRINT,
    RECIPE,
    REPORT,
    SEARCH,
    SUMMARY,
    SUSPECTS,
    TRIALS,
    RunFolder,
)
from foveal.distributed import DistContext
from foveal.errors import Stopped
from foveal.files import replacing, write_json
from foveal.protocols import Hook
from foveal.reporting.history import figures_at
from foveal.reporting.search_record import SearchRecord, Trial
from foveal.reporting.text import number
from foveal.spec import TaskSpec
from foveal.training.run import Run, stored_run
from foveal.training.run_report import read_record, write_report
from foveal.training.search.measuring import abandon_if_interrupted

log = logging.getLogger(__name__)

T = TypeVar("T")
RunTrial: TypeAlias = Callable[[Fields, Sequence[Hook]], Run]

# The winner must still be published, and the command has spent a while on its imports.
_RESERVED_SECONDS = 10
_HEADS = {"linear": "the linear head", "side": "the side network", "both": "their sum"}


class StoppedByHook(Exception):
    def __init__(self, run: Run) -> None:
        self.run = run


class Trials:
    def __init__(
        self,
        folder: RunFolder,
        record: SearchRecord,
        spec: TaskSpec,
        dist: DistContext,
        run: RunTrial,
        hooks: Sequence[Hook],
        started: float,
        test_size: int,
    ) -> None:
        self.folder, self.record, self.spec, self.dist = folder, record, spec, dist
        self.budget: float | None = record.given.get("budget")
        self.test_size = test_size
        """The winner is scored on so many more samples, within the budget."""
        self._run, self._hooks = run, hooks
        self._passed: list[Trial] = []
        self._started, self._earlier_seconds = started, record.seconds

    @property
    def seconds_used(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        """Ask only inside `decide`, since it differs between ranks and between starts."""
        assert self.budget is not None
        return 60 * self.budget - self.seconds_used - _RESERVED_SECONDS

    @property
    def leader(self) -> Trial | None:
        """The best trial up to here. After a resume, the record knows later ones too."""
        return self.record.best_of(self._passed)

    def path_of(self, name: str) -> Path:
        return self.folder.path / TRIALS / name

    def decide(self, name: str, make: Callable[[], T], on_all_ranks: bool = False) -> T:
        """What `make` gave on rank 0 when this was first asked. It must survive JSON unchanged."""
        if name not in self.record.decisions:
            value = self.dist.gather(make())[0] if on_all_ranks else self._on_main(make)
            self.record.decisions[name] = value
            self.save()
        return self.record.decisions[name]  # type: ignore[no-any-return]

    def _on_main(self, make: Callable[[], T]) -> T:
        """All ranks stop if rank 0 abandons a measurement."""

        def unless_stopped() -> T | Stopped:
            try:
                return make()
            except Stopped as stop:
                return stop

        if isinstance(outcome := self.dist.on_main(unless_stopped), Stopped):
            raise outcome
        return outcome

    def measured(self, name: str, measure: Callable[[], T]) -> T:
        """A figure that several decisions may need. Ask only inside `decide`."""
        if name not in self.record.measurements:
            abandon_if_interrupted()
            self.record.measurements[name] = measure()
        return self.record.measurements[name]  # type: ignore[no-any-return]

    def trial(self, name: str, title: str, fields: Fields) -> Trial:
        if done := next((each for each in self.record.trials if each.name == name), None):
            self._passed.append(done)
            return done
        log.info(f"trying  {title}", extra={"style": "bold"})
        started = time.monotonic()
        run = self.run(name, fields, self._hooks)
        if run.status != "finished":
            raise StoppedByHook(run)
        metrics = [each for each in self.spec.metrics if each.key in run.metrics]
        record = self.record
        record.metric, record.maximize = (
            (metrics[0].key, metrics[0].maximize) if metrics else ("loss", False)
        )
        step = self.dist.on_main(lambda: RunFolder(run.path).summary()["best_step"])
        line = self.dist.on_main(lambda: figures_at(run.path / "metrics.jsonl", step))
        keys = {title: f"{name}_{record.metric}" for name, title in _HEADS.items()}
        trial = Trial(
            name=name,
            title=title,
            fields=fields,
            score=run.metrics[record.metric],
            loss=run.metrics["loss"],
            seconds=round(time.monotonic() - started, 1),
            variants={title: line[key] for title, key in keys.items() if key in line},
        )
        record.trials.append(trial)
        self._passed.append(trial)
        log.info(f"scored  {record.metric} {number(trial.score)}", extra={"style": "bold"})
        self.save()
        if trial is record.leader:
            self.publish(name)
        return trial

    def run(self, name: str, fields: Fields, hooks: Sequence[Hook]) -> Run:
        """An ordinary run in a folder of its own. A stop is the whole search's."""
        given = {k: v for k, v in self.record.given.items() if k not in ("budget", "out")}
        if limit := given.get("time_limit"):
            given["time_limit"] = max(1e-6, limit - (time.monotonic() - self._started) / 60)
        return self._run(given | fields | {"out": str(self.path_of(name))}, hooks)

    def save(self) -> None:
        self.record.seconds = round(self.seconds_used, 1)
        if self.dist.is_main:
            self.folder.check_lock()
            write_json(self.folder.path / SEARCH, self.record.model_dump())

    def publish(self, name: str) -> None:
        """Put a trial's files in the run folder, so that there is a model whenever it ends."""
        if self.dist.is_main:
            self.folder.check_lock()
            _link_files(self.path_of(name), self.folder.path)
            self.report()
        self.dist.gather(None)

    def publish_audit(self) -> None:
        """A winner without stored features has not audited the data, but another trial may have."""
        audited = [t for t in self.record.trials if (self.path_of(t.name) / AUDIT).exists()]
        if self.dist.is_main and (best := self.record.best_of(audited)):
            for name in (SUSPECTS, AUDIT):
                with replacing(self.folder.path / name) as scratch:
                    shutil.copyfile(self.path_of(best.name) / name, scratch)

    def report(self, **summary: Any) -> None:
        out = self.folder.path
        if self.dist.is_main and self.folder.holds_run:
            status = "finished" if self.record.is_finished else "running"
            write_json(out / SUMMARY, self.folder.summary() | {"status": status} | summary)
            write_report([read_record(out)], out / REPORT)

    def stopped(self, run: Run | None) -> Run:
        """Save after a stop. The search's outcome is the stopped trial's, else the leader's."""
        self.save()
        out, leader = self.folder.path, self.record.leader
        reason = RunFolder(run.path).summary().get("reason", "a signal") if run else "a signal"
        if run and leader is None:
            self.publish(run.path.name)
        self.report(status="stopped", reason=reason)
        if run is None:
            run = self.outcome(leader) if leader else Run(out, "", 0, {}, dict(self.record.given))
        return replace(run, path=out, status="stopped")

    def outcome(self, trial: Trial) -> Run:
        path = self.path_of(trial.name)
        return self.dist.on_main(lambda: stored_run(path, self.spec))

    def discard(self, *names: str) -> None:
        self.dist.on_main(lambda: self.remove(*names))

    def remove(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.path_of(name), ignore_errors=True)
        with suppress(OSError):
            (self.folder.path / TRIALS).rmdir()


def _link_files(trial: Path, out: Path) -> None:
    """Weights are replaced and never changed, so hard links can share them."""
    for stale in (out / "checkpoints").glob("*step-*"):
        shutil.rmtree(stale)
    for stale in (path for name in ("best", "last") for path in (out / name).glob("frozen.*")):
        stale.unlink()
    files = [path for path in sorted(trial.rglob("*")) if path.is_file() and path.name != ".lock"]
    # These two make the folder a run.
    for source in sorted(files, key=lambda path: path.name in (FINGERPRINT, RECIPE)):
        (target := out / source.relative_to(trial)).parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as scratch:
            if source.suffix == ".safetensors":
                with suppress(OSError):
                    os.link(source, scratch)
            if not scratch.exists():
                shutil.copyfile(source, scratch)
