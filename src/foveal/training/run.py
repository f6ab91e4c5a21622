"""Runs training, from the settings to the summary, for both `train` and `Trainer`."""

import errno
import logging
import math
import os
import platform
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from foveal.config.fields import Fields, to_fields, to_settings
from foveal.config.recipe import FolderConfig, RunSettings, foreign_fields, recipe_class
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import FINGERPRINT, RECIPE, REPORT, SUMMARY, RunFolder, continued
from foveal.distributed import DistContext
from foveal.engine.checkpoints import list_checkpoints
from foveal.engine.config import EngineConfig
from foveal.engine.dist_init import as_peer_lost
from foveal.engine.loop import OUT_OF_TIME, Loop, TrainJob
from foveal.engine.memory import is_out_of_memory
from foveal.errors import FovealError, InputError, RunError, Stopped, first_line
from foveal.files import read_json, write_json
from foveal.model_folder import is_intact
from foveal.optim.config import OptimConfig
from foveal.optim.groups import freeze
from foveal.optim.optimizers import build_optimizer
from foveal.protocols import Hook
from foveal.registry import builtin_specs
from foveal.reporting.cell_html import run_html
from foveal.reporting.ending import show_ending
from foveal.reporting.plan import describe_run, show_plan
from foveal.reporting.terminal import ProgressDisplay
from foveal.reporting.trackers import build_trackers
from foveal.rng import fork_rng
from foveal.settings import resolved
from foveal.spec import TaskSpec
from foveal.training.hardware import (
    HARDWARE_FIELDS,
    announce_changes,
    automatic_fields,
    on_this_hardware,
)
from foveal.training.run_report import Examine, RunReport, read_record
from foveal.version import __version__

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=RunSettings)


@dataclass(frozen=True)
class Run:
    """How a run ended. `foveal.load(run)` opens its best model."""

    path: Path
    status: str
    """"finished"; "stopped" by a hook or a notebook's interrupt; "planned" after a dry run."""
    steps: int
    metrics: dict[str, float]
    """The validation scores of the best weights."""
    settings: dict[str, Any] = field(repr=False)
    """Every field, by its dotted name."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def _repr_html_(self) -> str | None:
        """For a notebook: the scores and curves that its folder now holds, if it holds any."""
        if self.status == "planned":
            return None
        try:
            return run_html(read_record(self.path))
        except (InputError, OSError):
            return None


class TrainSetup(NamedTuple):
    settings: RunSettings
    """With every field set."""
    job: TrainJob
    fingerprint: dict[str, Any]
    plan: dict[str, str]
    """Lines that tell the user what was found, by topic."""
    spec: TaskSpec | None = None
    """None for a `Trainer`."""
    report: Examine | None = None


class RunContext(NamedTuple, Generic[Kind]):
    settings: Kind
    given: Fields
    """Those of the settings that the user or the stored run has set."""
    out: Path
    processes: int
    has_checkpoint: bool
    check_data: Callable[[dict[str, Any]], None]
    """Refuses a fingerprint other than the run's."""
    stored_data: dict[str, Any] | None
    """The run's fingerprint, unless the run is new."""
    is_trial: bool


def run_training(
    kind: type[Kind],
    given: Fields,
    out: Path,
    dist: DistContext,
    processes: int,
    hooks: Sequence[Hook],
    build: Callable[[RunContext[Kind]], TrainSetup],
    is_trial: bool = False,
) -> Run:
    """`processes` differs from the group's size only in a dry run, which starts none.

    A search shows its own plan and ending, so its trials show only their progress.
    """
    with closing(RunFolder(out)) as folder, fork_rng(dist.device):
        stored = dist.on_main(lambda: folder.claim(given))
        if stored is None and given.get("extend"):
            raise InputError(f"There is no run to extend in {out}. Name it with --out.")
        _stay_within_time_limit(folder)
        automatic = HARDWARE_FIELDS if stored is None else automatic_fields(out, stored)
        automatic = [name for name in automatic if name not in given]
        fields = given
        if stored is not None:
            # Through the schema, so that a field added since the run began has its default.
            fields = continued(out, to_fields(to_settings(kind, stored)), given)
            fields = on_this_hardware(stored, fields, given, automatic, dist.device, processes)
        asked = to_settings(kind, fields)
        has_checkpoint = bool(list_checkpoints(out))
        if not has_checkpoint and folder.status() == "finished":
            raise InputError(
                f"{out} has finished and its checkpoints are gone, so it cannot go on. "
                f"Start a new run from --weights {out}, with another --out."
            )

        def check_data(fingerprint: dict[str, Any]) -> None:
            if stored is not None:
                folder.require_same_data(
                    fingerprint, "Restore it, or start anew with another --out."
                )

        stored_data = None if stored is None else read_json(out / FINGERPRINT)
        settings, job, fingerprint, plan, spec, examine = build(
            RunContext(
                asked, fields, out, processes, has_checkpoint, check_data, stored_data, is_trial
            )
        )
        final = to_fields(settings)
        before = to_fields(asked)
        chosen = {name: value for name, value in sorted(final.items()) if value != before.get(name)}
        optim = settings.part(OptimConfig)
        batch_size, precision = resolved(settings.batch_size), resolved(settings.precision)
        how = describe_run(job.schedule.steps, batch_size, dist.device.type, processes, precision)
        plan["run"] = f"{out}: {how}"
        trackers = build_trackers(settings.track, out, final, job.schedule.steps_per_epoch)
        if settings.dry_run:
            freeze(job.model, optim)
            build_optimizer(job.model, optim, job.schedule.peak)
            show_plan(plan, chosen)
            return Run(out, "planned", 0, {}, _own_fields(final, spec, is_stored=False))

        def store_micro_batch(micro_batch: int) -> None:
            final["micro_batch"] = micro_batch
            if dist.is_main:
                folder.store(_own_fields(final, spec))

        report = RunReport(out, plan, spec, lambda: _summary(loop, "running", None))
        display = ProgressDisplay(lambda: loop.logger.latest_loss())
        reporters = [display, report, *trackers] if dist.is_main else []
        if examine is not None:
            job = replace(job, inspect=partial(report.examine, examine, dist))
        engine = settings.part(EngineConfig)
        try:
            observers = [*reporters, *hooks]
            loop = Loop(
                job, engine, optim, dist, out, observers, store_micro_batch, folder.check_lock
            )
            loop.restore(settings.extend)
            if not is_trial:
                _announce(loop, settings.extend, plan, chosen)
            if not loop.is_finished:
                announce_changes(stored or final, final, dist.device)
                dist.on_main(lambda: folder.begin(_own_fields(final, spec), fingerprint, automatic))
            if loop.is_finished and dist.on_main(lambda: _is_complete(folder)):
                summary = _ending(loop)
            else:
                summary = _run(loop, folder, report)
        except Exception as error:
            raise _explained(error, out, dist) or error  # noqa: B904
        if dist.size > 1:
            dist.gather(None)  # A barrier, so that no rank reads the folder before it is complete.

    if not is_trial:
        show_ending(out, summary, spec, final.get("task"), report.record)
    public_fields = _own_fields(final, spec, is_stored=False)
    run = Run(out, summary["status"], summary["steps"], summary["metrics"], public_fields)
    # After a trial more would follow, so a signal in its last step still counts.
    if loop.stop and loop.stop.signal_number and (is_trial or not loop.is_finished):
        raise Stopped(loop.stop.signal_number, run)
    return run


def stored_run(out: Path, spec: TaskSpec) -> Run:
    summary, stored = read_json(out / SUMMARY), read_recipe(out / RECIPE)
    fields = to_fields(to_settings(recipe_class(stored.get("task")), stored))
    metrics = {name: math.nan if v is None else v for name, v in summary["metrics"].items()}
    return Run(out, summary["status"], summary["steps"], metrics, _own_fields(fields, spec, False))


def _own_fields(fields: Fields, spec: TaskSpec | None, is_stored: bool = True) -> Fields:
    """The fields that describe the run, without the folder's and those of other tasks."""
    foreign = foreign_fields(spec) if spec else set()
    if spec and spec.model_format == 1 and not is_stored:
        # Programs written for the first release may read the fields of any task that it had.
        foreign = {name for name, other in builtin_specs().items() if other.model_format > 1}
    foreign |= set(FolderConfig.model_fields)
    return {k: v for k, v in fields.items() if not foreign & {k, k.partition(".")[0]}}


def _is_complete(folder: RunFolder) -> bool:
    """Whether all that the run's ending wrote is still there."""
    has_models = (is_intact(folder.path / name) for name in ("best", "last"))
    return folder.status() == "finished" and (folder.path / REPORT).exists() and all(has_models)


def _stay_within_time_limit(folder: RunFolder) -> None:
    """torchrun takes any status but 0 for a failure, and would restart with a fresh clock."""
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if is_restart and folder.summary().get("reason") == OUT_OF_TIME.reason:
        raise Stopped(signal.SIGTERM)


def _announce(loop: Loop, extend: bool, plan: dict[str, str], chosen: Fields) -> None:
    step, steps = loop.progress.step, loop.progress.steps
    if step > steps:
        raise InputError(
            f"The run is at step {step:,}, so a length of {steps:,} would not extend it."
        )
    show_plan(plan, chosen)
    if loop.is_finished:
        log.info(
            "This run has already finished. To train it for longer, add --extend and a greater "
            "--epochs or --steps."
        )
    elif step:
        log.info(f"{'Extending the run' if extend else 'Resuming'} after step {step:,}.")


def _run(loop: Loop, folder: RunFolder, report: RunReport) -> dict[str, Any]:
    """Run the loop and write summary.json and the report, however it ends."""
    out = folder.path
    try:
        loop.run()
    except Exception as error:
        if loop.group.is_main:
            with suppress(OSError, RunError):
                folder.check_lock()
                reason = str(_explained(error, out, loop.group) or error)
                write_json(out / SUMMARY, summary := _summary(loop, "failed", reason))
                report.write(summary)
        raise
    summary = _ending(loop)
    if loop.group.is_main:
        folder.check_lock()
        write_json(out / SUMMARY, summary)
        report.write(summary)
    return summary


def _ending(loop: Loop) -> dict[str, Any]:
    if loop.stop and not loop.is_finished:
        return _summary(loop, "stopped", loop.stop.reason)
    reason = "early stopping" if loop.best.is_out_of_patience else None
    return _summary(loop, "finished", reason)


def _summary(loop: Loop, status: str, reason: str | None) -> dict[str, Any]:
    return {
        "status": status,
        **({"reason": reason} if reason else {}),
        "steps": loop.progress.step,
        "metrics": loop.best.metrics,
        "best_step": loop.best.best_step,
        "best_weights": loop.best.best_weights,
        "skipped_steps": loop.guard.skipped_steps,
        "unreadable": {loop.job.source.name(i): why for i, why in loop.guard.unreadable.items()},
        "timings": {f"{name}_seconds": value for name, value in loop.logger.seconds.items()},
        "versions": {"foveal": __version__, "python": platform.python_version(), **_libraries()},
    }


@cache
def _libraries() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "timm", "transformers", "numpy", "pillow")}


def _explained(error: BaseException, out: Path, dist: DistContext) -> FovealError | None:
    """A plain error for a failure of the machine. None for a bug, which keeps its traceback."""
    if isinstance(error, FovealError):
        return None
    message = first_line(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        is_elsewhere = error.filename and not str(error.filename).startswith(str(out))
        where = error.filename if is_elsewhere else out
        return RunError(f"Could not write to {where}: {error.strerror}. Make room, then resume.")
    if "does not have a deterministic implementation" in message:
        return InputError(
            f"This model needs {message.split()[0]}, which cannot give the same bits every time "
            "on this device. Start a new run without --deterministic."
        )
    if message.startswith("Expected more than 1 value per channel"):
        return InputError(
            "BatchNorm cannot train on a single value. Use a micro_batch of 2 or more."
        )
    if is_out_of_memory(error):
        return RunError(
            f"Out of memory, and a smaller micro-batch would not help ({message}). "
            "Use a smaller model, or --parallel.strategy fsdp on several devices."
        )
    return as_peer_lost(error) if dist.size > 1 else None
