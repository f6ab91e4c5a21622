"""`foveal eval`, on one process or many."""

from functools import partial
from pathlib import Path

from foveal.config.fields import Fields
from foveal.config.options import EvalOptions
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import RECIPE, RunFolder
from foveal.data.config import DataConfig
from foveal.data.layouts import read_splits
from foveal.data.run_data import reader_for
from foveal.data.samples import Samples
from foveal.data.splits import split_to_score
from foveal.engine.config import ParallelConfig
from foveal.engine.dist_init import RankInfo, init_distributed, rank_from_launcher
from foveal.engine.launch import launch
from foveal.errors import InputError
from foveal.inference.load import LoadedModel
from foveal.inference.predictor import Evaluation
from foveal.inference.runners import open_runner
from foveal.reporting.console import showing_notices


def score(source: str, options: EvalOptions) -> Evaluation | None:
    """None on all but the main process of a job, so that the scores are printed once."""
    work = partial(_score_here, source, options)
    place = rank_from_launcher()
    if place is None and options.devices > 1:
        return launch(work, options.devices)
    return work(place or RankInfo())


def _score_here(source: str, options: EvalOptions, place: RankInfo) -> Evaluation | None:
    with (
        showing_notices(place.rank == 0),
        init_distributed(place, options.device, ParallelConfig().timeout) as group,
    ):
        runner = open_runner(source, options, group)
        evaluation = runner.score(_samples(source, options, runner.opened), options.classes)
    return evaluation if group.is_main else None


def read_for(opened: LoadedModel, data: str, split: str | None, reading: Fields) -> Samples:
    """The split to score, read as this model's task needs it."""
    several = {"multi_label": True} if opened.is_multi_label else {}
    return split_to_score(
        read_splits(data, opened.task, DataConfig.parse(several | reading)), split
    )


def _samples(source: str, options: EvalOptions, opened: LoadedModel) -> Samples:
    reading = options.model_dump(include=set(DataConfig.model_fields), exclude_defaults=True)
    if options.data is not None:
        return read_for(opened, options.data, options.split, reading)
    path = Path(source).expanduser()
    run = next((run for run in (path, path.parent) if RunFolder(run).holds_run), None)
    stored = read_recipe(run / RECIPE) if run and path.is_dir() else {}
    if run is None or "data" not in stored:
        raise InputError(f"{source} is not a run with data of its own. Give --data.")
    if reading:
        raise InputError(f"With {next(iter(reading))}, name the data to read with --data.")
    if options.split not in (None, "train", "val"):
        reading = {name: stored[name] for name in DataConfig.model_fields if name in stored}
        return read_for(opened, stored["data"], options.split, reading)
    found = reader_for(stored)(stored["data"], stored.get("val_data"))
    # Cut from other data, the held-out share could hold images that the run trained on.
    RunFolder(run).require_same_data(found.fingerprint, "Name the images to score with --data.")
    train, val = found.split(stored.get("val_share"))
    return train if options.split == "train" else val
