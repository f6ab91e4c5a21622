"""`foveal sweep`: from a grid to its runs, and from their scores to a ranking."""

import logging
import math
import re
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from foveal.config.fields import Fields, overlay, override_recipe, to_settings
from foveal.config.recipe import InputConfig, Recipe, recipe_class
from foveal.config.recipe_files import find_recipe, read_recipe
from foveal.config.run_folder import REPORT, SWEEP, SWEEP_TABLE, RunFolder
from foveal.data.reader import absolute_name
from foveal.engine.dist_init import rank_from_launcher
from foveal.engine.signals import catching_signals
from foveal.errors import InputError, RunError, Stopped, counted, listing
from foveal.files import write_json
from foveal.reporting.ranking import REPEATS, Ranking
from foveal.reporting.sweep_progress import SweepProgress
from foveal.reporting.sweep_record import SweepRun
from foveal.reporting.text import print_table
from foveal.settings import Settings, resolved
from foveal.training.sweep.devices import share_out
from foveal.training.sweep.folder import DATA, default_out, plan_runs
from foveal.training.sweep.grid import Axes, as_fields, parse_axes, without_axes
from foveal.training.sweep.pool import Event, Job, Pool
from foveal.training.sweep.results import print_ranking, read_entry, write_results

log = logging.getLogger(__name__)

LOG = "train.log"
# These are said of the sweep, and reach none of its runs.
_OWN = ("out", "devices", "dry_run", "time_limit")
_WORDS_COMPARED = 5
_STOPPING = "Stopping, once the runs have ended their step or evaluation and saved."


def sweep(recipe: str | None, over: Sequence[str], flags: Fields) -> None:
    """Train the runs of the grid that have not finished, and print the ranking.

    Raises:
        InputError: No combination can work. Nothing has been trained.
        RunError: Some runs failed. The others have been trained and ranked.
        SystemExit: A signal or the time limit stopped the runs, after saving.
    """
    if (rank := rank_from_launcher()) and rank.size > 1:
        raise InputError(
            f"This job has {rank.size} processes, but a sweep starts its own. Run it once, without "
            "torchrun or srun, and give --devices."
        )
    stored = read_recipe(find_recipe(recipe)) if recipe else {}
    # A recipe's devices are those of one run, and its fold is one of the folds that it names.
    stored = {
        k: v for k, v in stored.items() if k != "devices" and (k != "fold" or "folds" not in flags)
    }
    base = override_recipe(stored, flags)
    kind = recipe_class(base.get("task"))
    own = to_settings(Recipe, {name: base.pop(name) for name in _OWN if name in base})
    if "extend" in base:
        raise InputError("A sweep cannot extend its runs. Use foveal resume RUN --extend.")
    axes = _axes(over, base, flags, kind)
    base |= {name: absolute_name(str(base[name])) for name in (*DATA, "exclude") if name in base}
    out = Path(own.out).expanduser() if own.out else default_out(base, axes, kind)
    with closing(RunFolder(out)) as folder:
        _Sweep(folder, base, axes, kind, own).run()


def _axes(over: Sequence[str], base: Fields, flags: Fields, kind: type[Settings]) -> Axes:
    axes = parse_axes(over, kind)
    for axis, values in axes.items():
        # A flag that a swept value would override, or push out, must not be dropped silently.
        rivals = flags.keys() - overlay(flags, as_fields({axis: values[0]}, kind)).keys()
        if rivals or without_axes(flags, [axis], kind) != flags:
            flag = next(iter(rivals), axis).replace("_", "-")
            raise InputError(f"--{flag} and --over both set {axis}. Give one of them.")
    if "folds" in base and "fold" not in base and "fold" not in axes:
        folds = to_settings(InputConfig, {"folds": base["folds"], "fold": 1}).folds
        axes["fold"] = list(range(1, resolved(folds) + 1))
    if not axes:
        raise InputError(
            "There is nothing to sweep. Give values, as in --over lr=1e-3,3e-3 seed=0,1,2, "
            "or --folds 5."
        )
    return axes


def _setting(run: SweepRun) -> str:
    return repr([value for axis, value in run.values.items() if axis not in REPEATS])


class _Sweep:
    def __init__(
        self, folder: RunFolder, base: Fields, axes: Axes, kind: type[Settings], own: Recipe
    ) -> None:
        self.folder, self.out, self.kind, self.own = folder, folder.path, kind, own
        self.is_new = not (self.out / SWEEP).exists()
        if not (self.is_new or own.dry_run):
            folder.lock()
        self.record, self.wanted = plan_runs(self.out, base, axes, kind)
        self.entries = {run.name: read_entry(self.out, run) for run in self.record.runs}
        self.deadline = time.monotonic() + 60 * (own.time_limit or math.inf)
        self.warnings: set[str] = set()

    def run(self) -> None:
        pending = [run for run in self.wanted if self.entries[run.name].status != "finished"]
        done = len(self.wanted) - len(pending)
        runs = counted(len(self.wanted), "run")
        log.info(f"{self.out}: {runs}" + f", {done:,} finished" * bool(done))
        count = min(self.own.devices or 1, len(pending)) or 1
        pool = Pool(share_out(count, self.record.base.get("device")))
        with closing(pool), catching_signals(pool.stop, force_quit=True):
            self._check(pool, pending)
            if pool.stop_signal:
                raise Stopped(pool.stop_signal)
            if self.own.dry_run:
                print_table([run.name, self.entries[run.name].status] for run in self.wanted)
                return
            self._claim()
            self._train(pool, pending, done)
        print_ranking(self._save())
        log.info(f"Wrote {self.out / SWEEP_TABLE} and {self.out / REPORT}")
        left = [run.name for run in pending if self.entries[run.name].status != "finished"]
        if left and pool.stop_signal:
            log.warning("Stopped and saved. To go on, give the same command again.")
            raise Stopped(pool.stop_signal)
        if left:
            raise RunError(
                f"{len(left):,} of {len(self.wanted):,} runs did not finish: {listing(left, 3)}. "
                f"See {LOG} in their folders. The same command tries them again."
            )

    def _fields(self, run: SweepRun) -> Fields:
        fields = overlay(self.record.base, as_fields(run.values, self.kind))
        return fields | {"out": str(self.out / run.name), "devices": 1}

    def _check(self, pool: Pool, pending: Sequence[SweepRun]) -> None:
        """Make a dry run of each new setting, so that a mistake shows now and not hours later."""
        firsts: dict[str, SweepRun] = {}
        for run in pending:
            if self.entries[run.name].status in ("waiting", "failed"):
                firsts.setdefault(_setting(run), run)
        jobs = [Job(run.name, self._fields(run) | {"dry_run": True}) for run in firsts.values()]
        if jobs:
            log.info(f"Checking {counted(len(jobs), 'setting')}")
        events = (event for event in self._events(pool, jobs) if event and event.is_input)
        errors = {event.job.name: event.text for event in events}
        refused = {key: run.name for key, run in firsts.items() if run.name in errors}
        are_all_refused = all(_setting(run) in refused for run in pending)
        is_hopeless = are_all_refused and len(pending) == len(self.wanted)
        for name in refused.values():
            if is_hopeless or self.own.dry_run:
                raise InputError(f"{name}: {errors[name]}")
            log.warning(f"{name} will fail, and the others go on: {errors[name]}")

    def _claim(self) -> None:
        self.folder.lock()
        if self.is_new and (self.out / SWEEP).exists():
            raise InputError(f"Another sweep has just begun in {self.out}.")
        self._save()

    def _train(self, pool: Pool, pending: Sequence[SweepRun], done: int) -> None:
        runs = {run.name: run for run in pending}
        jobs = [Job(run.name, self._fields(run), self.out / run.name / LOG) for run in pending]
        with closing(SweepProgress(done, len(self.wanted))) as progress:
            for event in self._events(pool, jobs):
                if event is None:
                    progress.refresh()
                elif event.kind == "started":
                    progress.started(self.out / event.job.name, event.text)
                else:
                    run = runs[event.job.name]
                    run.error = event.text if event.kind == "failed" else None
                    self.entries[run.name] = read_entry(self.out, run)
                    progress.ended(self.entries[run.name], self._save().metric)

    def _events(self, pool: Pool, jobs: Sequence[Job]) -> Iterator[Event | None]:
        for event in pool.run(jobs):
            if time.monotonic() > self.deadline:
                pool.stop(signal.SIGTERM)
            if pool.stop_signal and _STOPPING not in self.warnings:
                self.warnings.add(_STOPPING)
                log.warning(_STOPPING)
            if event is None or event.kind != "warning":
                yield event
            elif not pool.stop_signal:
                self._warn(event.job.name, event.text)

    def _warn(self, run: str, text: str) -> None:
        """Every run says the same of the data, and one that diverges says it at each step."""
        opening = " ".join([run, *re.sub(r"\d+", "", text).split()[:_WORDS_COMPARED]])
        if not {text, opening} & self.warnings:
            log.warning(f"{run}: {text}")
        self.warnings |= {text, opening}

    def _save(self) -> Ranking:
        self.folder.check_lock()
        write_json(self.out / SWEEP, self.record.model_dump())
        return write_results(self.out, [*self.entries.values()])
