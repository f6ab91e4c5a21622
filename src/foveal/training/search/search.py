"""Decides whether a command is a search, and takes it from its folder to its winner."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.config.fields import Fields, to_settings
from foveal.config.options import InferenceOptions
from foveal.config.recipe import recipe_class
from foveal.config.run_folder import SEARCH, TRIALS, RunFolder, continued
from foveal.data.config import DataConfig, Decoding
from foveal.data.run_data import RunData
from foveal.data.samples import Samples
from foveal.distributed import DistContext
from foveal.errors import InputError, Stopped, counted, first_line, listing
from foveal.inference.load import load_predictor
from foveal.protocols import Hook
from foveal.registry import import_named
from foveal.reporting.ending import how_to_go_on, show_ending, show_search
from foveal.reporting.plan import show_plan
from foveal.reporting.search_record import SearchRecord
from foveal.settings import resolved
from foveal.spec import TaskSpec
from foveal.training.run import Run
from foveal.training.run_report import read_record
from foveal.training.search.ladder import Ladder
from foveal.training.search.timed import PILOT
from foveal.training.search.trials import RunTrial, StoppedByHook, Trials
from foveal.training.splitting import choose_split, describe_counts, describe_split

log = logging.getLogger(__name__)

# Fields and sections that leave the method open. With any other, the user has chosen it.
_OPEN = {
    *DataConfig.model_fields,
    *Decoding.model_fields,
    *("task", "data", "val_data", "val_share", "val_by_group", "out", "dry_run", "budget", "seed"),
    *("exclude", "calibrate", "folds", "fold"),
    *("device", "devices", "workers", "precision", "deterministic", "cache", "parallel.timeout"),
    *(
        "log_every",
        "save_every",
        "save_minutes",
        "keep_checkpoints",
        "time_limit",
        "guard",
        "track",
    ),
}


def is_method_open(spec: TaskSpec, given: Fields) -> bool:
    return spec.ladder is not None and not _method_fields(spec, given)


def _ladder(spec: TaskSpec) -> type[Ladder[Any]]:
    return import_named(spec.ladder or Ladder)  # type: ignore[no-any-return]


def _method_fields(spec: TaskSpec, given: Fields) -> list[str]:
    allowed = _OPEN | {spec.name, "extend"}
    own = {f"{spec.name}.{name}" for name in _ladder(spec).chooses}
    return [n for n in given if n in own or not {n, n.partition(".")[0]} & allowed]


def is_search(
    spec: TaskSpec, given: Fields, has_hooks: bool, train: Callable[[], Samples], dist: DistContext
) -> bool:
    """For a new run. Hooks and trackers follow one run, so only a budget overrules them."""
    if "budget" in given:
        return True
    if has_hooks or _trackers(given) or not is_method_open(spec, given):
        return False
    return _is_worth_it(spec, train, dist)


def why_no_search(
    spec: TaskSpec, given: Fields, has_hooks: bool, train: Callable[[], Samples], dist: DistContext
) -> dict[str, str]:
    """The plan's line for a search that a setting turned off. Who names a model expects none."""
    if spec.ladder is None or given.keys() & {"model", "weights", "extend"}:
        return {}
    causes = _flags(given, [*_method_fields(spec, given), *_trackers(given)])
    causes += ["a hook"] * has_hooks
    if not causes or not _is_worth_it(spec, train, dist):
        return {}
    return {"search": f"none, because of {listing(causes)}: one model is trained, by fixed rules"}


def _trackers(given: Fields) -> list[str]:
    return [name for name in given if name.startswith("track.")]


def _flags(given: Fields, names: Sequence[str]) -> list[str]:
    """The fields as they are typed, which for a switch that is off is with no-."""
    parts = ((*name.rpartition("."), "no-" * (given[name] is False)) for name in names)
    return sorted(f"--{head}{dot}{no}{last}".replace("_", "-") for head, dot, last, no in parts)


def _is_worth_it(spec: TaskSpec, train: Callable[[], Samples], dist: DistContext) -> bool:
    samples = train()
    return dist.on_main(lambda: _ladder(spec).is_worth_climbing(samples, dist.device.type))


def describe_search(spec: TaskSpec, given: Fields) -> str:
    budget = counted(given["budget"], "minute") if "budget" in given else None
    if not is_method_open(spec, given):
        causes = listing(_flags(given, _method_fields(spec, given)))
        is_expected = spec.ladder is None or given.keys() & {"model", "weights"}
        why = "" if is_expected else f". No other method is tried, because of {causes}"
        return f"one run, of a length that fits in {budget}{why}"
    ladder = _ladder(spec)
    more = f"then, within {budget}, {ladder.further}" if budget else "--budget MINUTES tries more"
    return f"{ladder.summary}; {more}"


def likeliest_start(spec: TaskSpec, given: Fields, train: Samples, dist: DistContext) -> Fields:
    fields = {name: value for name, value in given.items() if name != "budget"}
    if is_method_open(spec, given):
        fields |= _ladder(spec).first_fields(train, dist.device.type)
    return fields


def run_search(
    spec: TaskSpec,
    given: Fields,
    out: Path,
    found: RunData[Any],
    plan: dict[str, str],
    dist: DistContext,
    run_trial: RunTrial,
    hooks: Sequence[Hook],
    started: float,
) -> Run:
    with closing(RunFolder(out)) as folder, _each_warning_once():
        recipe = to_settings(recipe_class(given.get("task")), given)
        divided, chosen = choose_split(found, recipe, None, dist)
        train, val = divided.split_to_train(chosen.val_share)
        record = dist.on_main(lambda: _claim(folder, spec, given, found.fingerprint))
        test_size = 0 if found.test is None else len(found.test)
        trials = Trials(folder, record, spec, dist, run_trial, hooks, started, test_size)
        trials.save()
        data = describe_counts(len(train), len(val)) + describe_split(divided)
        show_plan(
            plan | {"data": data, "search": describe_search(spec, given), "run": str(out)}, {}
        )
        ladder = _ladder(spec)(trials, train, val, recipe)
        try:
            if is_method_open(spec, given):
                ladder.climb()
            else:
                ladder.run_as_given()
        except (Stopped, StoppedByHook) as stop:
            is_trial = isinstance(stop.run, Run) and stop.run.path.name != PILOT
            run = trials.stopped(stop.run if is_trial else None)
            log.warning(f"Stopped and saved. To go on: {how_to_go_on(out)}")
            if isinstance(stop, Stopped):
                raise Stopped(stop.signal_number, run) from None
            return run
        except InputError:
            if not record.trials and not any((out / TRIALS).glob("*/checkpoints/*")):
                _withdraw(trials)  # It has nothing to lose, and would block the corrected command.
            raise
        return _finish(trials, found)


def _claim(
    folder: RunFolder, spec: TaskSpec, given: Fields, fingerprint: dict[str, Any]
) -> SearchRecord:
    out = folder.path
    if (record := SearchRecord.read(out / SEARCH)) is None:
        folder.claim(given)
        if (out / TRIALS).exists():
            raise InputError(f"{out} is not a run, but holds {TRIALS}. Choose another --out.")
        folder.lock()
        return SearchRecord(given=given, data=fingerprint)
    folder.lock()
    # Whatever is accepted here is stored, and would bind every later start.
    if given.get("extend"):
        raise InputError(
            f"{out} has not finished its search. Run foveal resume {shlex.quote(str(out))} first."
        )
    merged = continued(out, record.given, given)
    added = _method_fields(spec, merged)
    if added and is_method_open(spec, record.given):
        raise InputError(
            f"{out} is in the middle of a search, which chooses {listing(added)} for each trial. "
            "Resume it without, or choose another --out."
        )
    record.given = merged
    if record.data != fingerprint:
        raise InputError(
            f"The data of {out} has changed. Restore it, or start anew with another --out."
        )
    return record


def _finish(trials: Trials, found: RunData[Any]) -> Run:
    record, out, dist = trials.record, trials.folder.path, trials.dist
    winner = resolved(record.leader)
    run = trials.outcome(winner)
    trials.publish(winner.name)
    trials.publish_audit()
    if found.test is not None and record.test is None:
        record.test = _score_test(out, found.test, record.given.get("task"), dist)
        trials.save()  # The report reads it from there.
    record.is_finished = True
    trials.report(**({"test_metrics": record.test} if record.test else {}))
    trials.save()
    # The winner's recipe starts from the weights of the trial that it names.
    start = Path(winner.fields.get("weights", "")).parent.name
    trials.discard(*(path.name for path in (out / TRIALS).glob("*") if path.name != start))
    if dist.is_main:
        show_search(record)
        summary = trials.folder.summary() | {"timings": {"all": record.seconds}}
        show_ending(out, summary, trials.spec, run.settings.get("task"), read_record(out))
    return replace(run, path=out)


def _score_test(
    out: Path, test: Samples, task: str | None, dist: DistContext
) -> dict[str, Any] | None:
    try:
        predictor = load_predictor(str(out), InferenceOptions(task=task), dist)
        return predictor.evaluate(test).metrics
    except InputError as error:
        log.warning(f"The test split is not scored. {first_line(error)}")
        return None


def _withdraw(trials: Trials) -> None:
    out = trials.folder.path
    if trials.dist.is_main and not trials.folder.holds_run:
        trials.remove(*(path.name for path in (out / TRIALS).glob("*")))
        (out / SEARCH).unlink(missing_ok=True)


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every trial reads the same data, and would say the same about it."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeat = record.levelno >= logging.WARNING and record.getMessage() in seen
        seen.update([record.getMessage()] * (record.levelno >= logging.WARNING))
        return not is_repeat

    handlers = logging.getLogger("foveal").handlers[:1]
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)
