"""`foveal eval`, on one process or many."""

from functools import partial
from pathlib import Path

from foveal.data.layouts import read_splits
from foveal.data.samples import Samples
from foveal.data.splits import split_to_score
from foveal.engine.config import ParallelConfig
from foveal.engine.joining import Place, joined, place_in_job
from foveal.engine.launch import launch
from foveal.errors import InputError
from foveal.recipes.files import read_recipe
from foveal.recipes.options import EvalOptions
from foveal.recipes.run_data import read_run_data
from foveal.recipes.run_folder import RECIPE, RunFolder
from foveal.recipes.runners import open_runner
from foveal.reporting.console import showing_notices


def score(source: str, options: EvalOptions) -> dict[str, float] | None:
    """None on all but the main process of a job, so that the scores are printed once."""
    work = partial(_score_here, source, options)
    place = place_in_job()
    if place is None and options.devices > 1:
        return launch(work, options.devices)
    return work(place or Place())


def _score_here(source: str, options: EvalOptions, place: Place) -> dict[str, float] | None:
    with (
        showing_notices(place.rank == 0),
        joined(place, options.device, ParallelConfig().timeout) as group,
    ):
        runner = open_runner(source, options, group)
        metrics = runner.score(
            _samples(source, options, bool(runner.opened.classes)), options.classes
        )
    return metrics if group.is_main else None


def _samples(source: str, options: EvalOptions, labelled: bool) -> Samples:
    if options.data is not None:
        return split_to_score(read_splits(options.data, labelled), options.split)
    path = Path(source).expanduser()
    run = next((run for run in (path, path.parent) if RunFolder(run).holds_run), None)
    stored = read_recipe(run / RECIPE) if run and path.is_dir() else {}
    if run is None or "data" not in stored:
        raise InputError(f"{source} is not a run with data of its own. Give --data.")
    if options.split not in (None, "train", "val"):
        return split_to_score(read_splits(stored["data"], labelled), options.split)
    found = read_run_data(stored["data"], stored.get("val_data"), labelled)
    # Cut from other data, the held-out share could hold images that the run trained on.
    RunFolder(run).require_same_data(found.fingerprint, "Name the images to score with --data.")
    train, val = found.split(stored.get("val_share"))
    return train if options.split == "train" else val
