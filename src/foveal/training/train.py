"""`foveal.train` and `foveal resume`: from a recipe to a run, on one process or many."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from foveal.config.fields import Fields, flatten, overlay, to_settings
from foveal.config.recipe import Recipe
from foveal.config.recipe_files import find_recipe, read_recipe
from foveal.config.run_folder import FINGERPRINT, RECIPE, RunFolder, default_folder
from foveal.config.task_choice import implied_task
from foveal.data.layouts import locate
from foveal.data.layouts.digits import DIGITS
from foveal.data.run_data import Reader, reader_for
from foveal.engine.config import ParallelConfig
from foveal.engine.dist_init import RankInfo, init_distributed, rank_from_launcher
from foveal.engine.launch import launch
from foveal.errors import InputError
from foveal.files import read_json
from foveal.models.ref import locate_if_path, locate_model
from foveal.protocols import Hook
from foveal.reporting.console import showing_notices
from foveal.tasks.classification.build import assemble_classification
from foveal.tasks.mae.build import assemble_pretraining
from foveal.tasks.referring.build import assemble_referring
from foveal.tasks.referring.shapes import SHAPES
from foveal.training.hardware import automatic_fields
from foveal.training.run import Run, interruptible, run_training

_ASSEMBLERS = {
    "classification": assemble_classification,
    "mae": assemble_pretraining,
    "referring": assemble_referring,
}
_TEACHER = ("distill.teacher", "distill.weights")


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
        **fields: The fields of a Recipe, which beat those of `recipe`.

    Raises:
        InputError: The data or a setting is bad.
        RunError: The run failed. Its last checkpoint is whole.
        SystemExit: A signal or the time limit stopped the run, after saving.
    """
    if isinstance(recipe, Recipe):
        base = flatten(recipe.model_dump(exclude_unset=True))
    else:
        base = {} if recipe is None else read_recipe(find_recipe(os.fspath(recipe)))
    given = overlay(base, flatten(fields))
    stored = _stored_fields(given.get("out"))
    given |= {} if stored else implied_task(given)
    asked = to_settings(Recipe, given) if not stored else _parse_alone(given)
    given |= {name: locate(given[name]) for name in ("data", "val_data") if name in given}
    given |= {name: locate_if_path(given[name]) for name in _TEACHER if name in given}
    # A run folder may bear its model's name, which must not then be taken for the folder.
    model = None if asked.model == stored.get("model") else given.pop("model", None)
    given |= locate_model(model, asked.weights)

    if place := rank_from_launcher():
        if asked.devices not in (None, place.size, place.local_size) and "devices" not in base:
            raise InputError(
                f"devices is {asked.devices}, but this job has {place.size} processes."
            )
        return _train_here(given, hooks, place.size, place)
    processes = asked.devices or stored.get("devices", 1)
    work = partial(_train_here, given, hooks, processes)
    if processes == 1 or asked.dry_run:
        return interruptible(partial(work, RankInfo()))
    with showing_notices(True):
        return interruptible(partial(launch, work, processes))


def resume(run: str, fields: Fields) -> Run:
    RunFolder(Path(run).expanduser()).require_run()
    stored = _stored_fields(run)
    if "data" not in stored:
        raise InputError(f"{run} was begun by a foveal.Trainer. Run its script again to resume it.")
    # These two must suit the job that resumes the run, so they are not insisted on.
    kept = {name: value for name, value in stored.items() if name not in ("devices", "micro_batch")}
    return train(**overlay(kept, flatten(fields)), out=run)


def _stored_fields(out: object) -> Fields:
    """A run's settings, without those that were chosen to suit the hardware."""
    if not isinstance(out, str) or not RunFolder(path := Path(out).expanduser()).holds_run:
        return {}
    stored = read_recipe(path / RECIPE)
    automatic = automatic_fields(path, stored)
    return {name: value for name, value in stored.items() if name not in automatic}


def _parse_alone(given: Fields) -> Recipe:
    """The fields needed before the run is opened. The others may lean on stored ones."""
    early = ("out", "dry_run", "data", "val_data", "model", "weights", "devices", "device", "task")
    known = set(Recipe.field_names())
    return to_settings(Recipe, {k: v for k, v in given.items() if k in early or k not in known})


def _train_here(given: Fields, hooks: Sequence[Hook], processes: int, place: RankInfo) -> Run:
    early = overlay(_stored_fields(given.get("out")), given)
    read = reader_for(early)
    timeout = early.get("parallel.timeout", ParallelConfig().timeout)
    with (
        showing_notices(place.rank == 0),
        init_distributed(place, early.get("device"), timeout) as group,
    ):
        out = group.on_main(lambda: _choose_folder(given, read))
        # Stored with the run, so that it says where it last ran.
        given = given | {"devices": processes}
        assemble = partial(_ASSEMBLERS[early.get("task", "classification")], read, group)
        return run_training(Recipe, given, out, group, processes, hooks, assemble)


def _choose_folder(given: Fields, read: Reader) -> Path:
    if "out" in given:
        return Path(given["out"]).expanduser()
    built_in = SHAPES if given.get("task") == "referring" else DIGITS
    data, val_data = given.get("data", built_in), given.get("val_data")

    def has_our_data(run: Path) -> bool:
        stored = read_recipe(run / RECIPE)
        if (stored.get("data"), stored.get("val_data")) == (data, val_data):
            return True
        ours, theirs = read(data, val_data).fingerprint, read_json(run / FINGERPRINT)
        return all(ours.get(split) == theirs.get(split) for split in ("train", "val"))

    words = [Path(name).name.rpartition(":")[2] for name in (data, given.get("model")) if name]
    return default_folder(words, given, has_our_data)
