"""`foveal.train` and `foveal resume`: from a recipe to a run, on one process or many."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from foveal.config.fields import Fields, flatten, overlay, override_recipe, to_settings
from foveal.config.recipe import Recipe, recipe_class
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import FINGERPRINT, RECIPE, SEARCH, RunFolder, default_folder
from foveal.config.task_choice import TaskChoice, task_of_data
from foveal.data.reader import absolute_name, open_reader
from foveal.data.run_data import RunData
from foveal.data.sharing import read_on_main
from foveal.distributed import DistContext
from foveal.engine.config import ParallelConfig
from foveal.engine.dist_init import RankInfo, init_distributed, rank_from_launcher
from foveal.errors import InputError
from foveal.files import read_json
from foveal.inference.load import spec_of_hub_model
from foveal.model_folder import find_model_folder, read_config
from foveal.models.ref import locate_if_path, locate_model
from foveal.protocols import Hook, as_hooks
from foveal.registry import DEFAULT_TASK, get_spec, spec_of_model
from foveal.reporting.console import showing_notices
from foveal.reporting.search_record import SearchRecord
from foveal.training.arguments import given_fields, recipe_fields
from foveal.training.builder import build_run, default_data
from foveal.training.demo import demo_folder, demo_recipe
from foveal.training.hardware import automatic_fields
from foveal.training.notebook import interruptible, launch_ranks
from foveal.training.run import Run, RunContext, TrainSetup, run_training
from foveal.training.search.search import (
    describe_search,
    is_search,
    likeliest_start,
    run_search,
    why_no_search,
)

_DATA = ("data", "val_data", "exclude", "distill.unlabelled")
_TEACHER = ("distill.teacher", "distill.weights")
# The fields that are needed before a stored run is opened. The others may lean on stored ones.
_EARLY = {"out", "dry_run", "data", "val_data", "model", "weights", "devices", "device", "task"}


def train(
    recipe: Recipe | str | os.PathLike[str] | None = None,
    /,
    *,
    hooks: Sequence[Hook] = (),
    **fields: Any,
) -> Run:
    """Train a model, or continue the run that the same call began.

    Args:
        recipe: A Recipe, the name of a preset, or the path of a TOML file.
        hooks: Observers of the run.
        **fields: The fields of a Recipe, which override those of `recipe`. `data` and `val_data`
            also take a pandas DataFrame or a Hugging Face data set.

    Raises:
        InputError: The data or a setting is bad.
        RunError: The run failed. Its last checkpoint is intact.
        SystemExit: A signal or the time limit stopped the run, after saving. In a notebook, an
            interrupt returns the stopped run instead.
    """
    return interruptible(partial(_train, recipe, hooks, fields))


def _train(
    recipe: Recipe | str | os.PathLike[str] | None, hooks: Sequence[Hook], fields: Fields
) -> Run:
    started = time.monotonic()
    base, hooks = recipe_fields(recipe), as_hooks(hooks)
    rank = rank_from_launcher()  # Once in a group, it would overlook Slurm's local ranks.
    with showing_notices(rank is None or rank.rank == 0):
        given = override_recipe(base, given_fields(base, fields))
    stored = _stored_fields(given.get("out"))
    with ExitStack() as job:
        task = _choose_task(given, stored, partial(_ask_main_rank, job, rank, given))
        spec = get_spec(task.name)
        if not stored and (demo := demo_recipe(spec, given)):
            if "out" not in given:
                given["out"] = str(demo_folder(spec, given, demo, _stored_fields))
                stored = _stored_fields(given["out"])
            given = given if stored else overlay(demo, given)
        return _start(task, rank, given, stored, "devices" in base, hooks, started)


def _start(
    task: TaskChoice,
    rank: RankInfo | None,
    given: Fields,
    stored: Fields,
    has_devices_in_recipe: bool,
    hooks: Sequence[Hook],
    started: float,
) -> Run:
    # The fields are hashed into the default folder's name, which never held the default task.
    given |= {} if task.name == DEFAULT_TASK else {"task": task.name}
    kind = recipe_class(task.name)
    deferred = set(kind.field_names()) - _EARLY - {"image_size"} if stored else ()
    asked = to_settings(kind, {k: v for k, v in given.items() if k not in deferred})
    given |= flatten({"image_size": asked.image_size})  # As it is stored: 32, not "32".
    given |= {name: absolute_name(given[name]) for name in _DATA if name in given}
    given |= {name: locate_if_path(given[name]) for name in _TEACHER if name in given}
    # A run folder may bear its model's name, which must not then be taken for the folder.
    model = None if asked.model == stored.get("model") else given.pop("model", None)
    given |= locate_model(model, asked.weights)

    work = partial(_train_on_rank, task, given, hooks, started)
    if rank:
        if asked.devices not in (None, rank.size, rank.local_size) and not has_devices_in_recipe:
            raise InputError(f"devices is {asked.devices}, but this job has {rank.size} processes.")
        return work(rank.size, rank)
    processes = asked.devices or stored.get("devices", 1)
    if processes == 1 or asked.dry_run:
        return work(processes, RankInfo())
    with showing_notices(True):
        return launch_ranks(partial(work, processes), processes)


def resume(run: str, fields: Fields) -> Run:
    if not _unfinished_search(path := Path(run).expanduser()):
        RunFolder(path).require_run()
    stored = _stored_fields(run)
    if "data" not in stored:
        raise InputError(f"{run} was begun by a foveal.Trainer. Run its script again to resume it.")
    # These two must suit the job that resumes the run, so they are not insisted on.
    kept = {name: value for name, value in stored.items() if name not in ("devices", "micro_batch")}
    return train(**overlay(kept, flatten(fields)), out=run)


def _stored_fields(out: object) -> Fields:
    """A run's settings, without those that were chosen to suit the hardware."""
    if not isinstance(out, str):
        return {}
    if search := _unfinished_search(path := Path(out).expanduser()):
        return {name: value for name, value in search.given.items() if name != "out"}
    if not RunFolder(path).holds_run:
        return {}
    stored = read_recipe(path / RECIPE)
    automatic = automatic_fields(path, stored)
    return {name: value for name, value in stored.items() if name not in automatic}


def _unfinished_search(out: Path) -> SearchRecord | None:
    record = SearchRecord.read(out / SEARCH)
    return None if record is None or record.is_finished else record


def _ask_main_rank(
    job: ExitStack, rank: RankInfo | None, given: Fields, choose: Callable[[], TaskChoice]
) -> TaskChoice:
    """A launcher's ranks join their process group this early, so that only one sees the data."""
    if rank is None or rank.size == 1:
        return choose()
    # The group needs these two before the others can be checked.
    to_settings(Recipe, {k: v for k, v in given.items() if k in ("device", "parallel.timeout")})
    with showing_notices(rank.rank == 0):
        return job.enter_context(_joined(rank, given)).on_main(choose, is_slow=True)


def _joined(rank: RankInfo, fields: Fields) -> AbstractContextManager[DistContext]:
    timeout = fields.get("parallel.timeout", ParallelConfig().timeout)
    return init_distributed(rank, fields.get("device"), timeout)


def _choose_task(
    given: Fields, stored: Fields, ask: Callable[[Callable[[], TaskChoice]], TaskChoice]
) -> TaskChoice:
    """The task is the given one, else the stored run's, else the model's, else the data's."""
    if stored and given.get("task") in (None, name := stored.get("task", DEFAULT_TASK)):
        return TaskChoice(name, "the task of the stored run")
    if "task" in given:
        return TaskChoice(str(given["task"]), "as given")
    model, data = given.get("model"), given.get("data")
    folder = find_model_folder(Path(str(model or given.get("weights", "none"))).expanduser())
    config = read_config(folder) if folder else {"architecture": model}
    if spec := spec_of_model(str(model := config.get("architecture"))):
        return TaskChoice(spec.name, f"the task of {model}")
    if str(model).startswith("hf:"):
        folder = find_model_folder(Path(str(given.get("weights", "none"))).expanduser()) or folder
        args = read_config(folder).get("model_args") if folder else None
        if spec := spec_of_hub_model(str(model), args):
            return TaskChoice(spec.name, f"the task of {model}")
    if not isinstance(data, str):
        return TaskChoice(DEFAULT_TASK, "the default")
    # Under the name that the run will store, so that the survey serves it too.
    preferred = str(config.get("task"))
    return ask(partial(task_of_data, absolute_name(data), given, model is not None, preferred))


def _train_on_rank(
    task: TaskChoice,
    given: Fields,
    hooks: Sequence[Hook],
    started: float,
    processes: int,
    rank: RankInfo,
) -> Run:
    spec, early = get_spec(task.name), overlay(_stored_fields(given.get("out")), given)
    reader = open_reader(spec, early, task.survey)
    read = cache(partial(RunData.read, reader))
    kind, plan = recipe_class(task.name), {"task": f"{spec.name} ({task.reason})"}

    def build(run: RunContext[Recipe]) -> TrainSetup:
        setup = build_run(reader, read, dist, run)
        return setup._replace(plan=plan | setup.plan)

    def run(fields: Fields, hooks: Sequence[Hook], is_trial: bool = True) -> Run:
        folder = Path(fields["out"]) if is_trial else out
        return run_training(kind, fields, folder, dist, processes, hooks, build, is_trial)

    @cache
    def found() -> RunData[Any]:
        find = partial(read, data, early.get("val_data"))
        return read_on_main(find, reader, dist, bool(early.get("folds")))

    with (
        showing_notices(rank.rank == 0),
        _joined(rank, early) as dist,
    ):
        data = default_data(spec, early.get("data"))
        out = dist.on_main(lambda: _choose_folder(given, data, read), is_slow=True)
        given = given | {"devices": processes}  # Stored, so that a resume starts as many.
        search, holds_run = dist.on_main(
            lambda: (SearchRecord.read(out / SEARCH), RunFolder(out).holds_run)
        )
        if search and not search.is_finished:
            given, searches = overlay(search.given, given), True
        elif search or holds_run:
            given, searches = _without_spent_budget(out, given, search), False
        else:
            to_settings(kind, given)
            searches = not given.get("extend") and is_search(
                spec, given, bool(hooks), lambda: found().train, dist
            )
            if not searches:
                plan |= why_no_search(spec, given, bool(hooks), lambda: found().train, dist)
        if searches and given.get("dry_run"):
            plan["search"] = f"{describe_search(spec, given)}. Shown below: its likely first run."
            given = likeliest_start(spec, given, found().train, dist)
        elif searches:
            given = {"data": data} | given
            return run_search(spec, given, out, found(), plan, dist, run, hooks, started)
        return run(given, hooks, is_trial=False)


def _without_spent_budget(out: Path, given: Fields, search: SearchRecord | None) -> Fields:
    """The same command finds its search finished. The winner is then an ordinary run."""
    if "budget" in given and given["budget"] != (search and search.given.get("budget")):
        raise InputError(
            f"{out} holds a run that began without this budget. Choose another --out: the features "
            "that it stored are found again."
        )
    return {name: value for name, value in given.items() if name != "budget"}


def _choose_folder(given: Fields, data: str, read: Callable[..., RunData[Any]]) -> Path:
    if "out" in given:
        return Path(given["out"]).expanduser()
    val_data = given.get("val_data")

    def has_our_data(run: Path) -> bool:
        search = _unfinished_search(run)
        if not (search or RunFolder(run).holds_run):
            return False
        stored = search.given if search else read_recipe(run / RECIPE)
        if (stored.get("data"), stored.get("val_data")) == (data, val_data):
            return True
        ours = read(data, val_data).fingerprint
        theirs = search.data if search else read_json(run / FINGERPRINT)
        return all(ours.get(split) == theirs.get(split) for split in ("train", "val"))

    words = [Path(name).name.rpartition(":")[2] for name in (data, given.get("model")) if name]
    return default_folder(words, given, has_our_data)
