"""`foveal eval`, on one process or many."""

from functools import partial
from pathlib import Path
from typing import Any

from foveal.config.fields import Fields, flatten, to_settings
from foveal.config.options import EvalOptions, ScoringConfig
from foveal.config.recipe import refuse_foreign_fields, with_model_sections
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import FINGERPRINT, RECIPE, RunFolder
from foveal.data.config import DataConfig
from foveal.data.reader import open_reader
from foveal.data.run_data import RunData
from foveal.data.samples import Samples
from foveal.data.splits import split_to_score
from foveal.data.stored_runs import read_as_stored
from foveal.engine.config import ParallelConfig
from foveal.engine.dist_init import RankInfo, init_distributed, rank_from_launcher
from foveal.engine.launch import launch
from foveal.errors import InputError
from foveal.files import read_json
from foveal.inference.load import load_predictor
from foveal.inference.predictor import Evaluation, Predictor
from foveal.reporting.console import showing_notices


def evaluate(source: str, fields: Fields) -> Evaluation | None:
    """Returns None on all but rank 0, so that the metrics are printed once."""
    work, devices = partial(_evaluate_on_rank, source, fields), _parse(fields).devices
    rank = rank_from_launcher()
    return launch(work, devices) if rank is None and devices > 1 else work(rank or RankInfo())


def score(predictor: Predictor[Any], samples: Samples, config: ScoringConfig) -> Evaluation:
    refuse_foreign_fields(config, predictor.spec)
    return predictor.evaluate(samples, **config.model_dump(include={"classes"}, exclude_none=True))


def read_split(predictor: Predictor[Any], data: str, split: str | None, fields: Fields) -> Samples:
    reader = predictor.adapt(open_reader(predictor.spec, fields))
    return split_to_score(reader.splits(data), split)  # type: ignore[no-any-return]


def _parse(fields: Fields) -> EvalOptions:
    return to_settings(with_model_sections(EvalOptions, fields.get("task")), fields)


def _evaluate_on_rank(source: str, fields: Fields, rank: RankInfo) -> Evaluation | None:
    options = _parse(fields)
    with (
        showing_notices(rank.rank == 0),
        init_distributed(rank, options.device, ParallelConfig().timeout) as dist,
    ):
        predictor = load_predictor(source, options, dist)
        evaluation = score(predictor, find_samples(source, options, predictor), options)
    return evaluation if dist.is_main else None


def find_samples(source: str, options: EvalOptions, predictor: Predictor[Any]) -> Samples:
    spec = predictor.spec
    own = spec.data_config.model_fields if spec.data_config else ()
    names = {*DataConfig.model_fields, *(f"{spec.name}.{name}" for name in own)}
    changed = flatten(options.model_dump(exclude_defaults=True))
    reading = {name: value for name, value in changed.items() if name in names}
    if options.data is not None:
        return read_split(predictor, options.data, options.split, reading)
    path = Path(source).expanduser()
    run = next((run for run in (path, path.parent) if RunFolder(run).holds_run), None)
    stored = read_recipe(run / RECIPE) if run and path.is_dir() else {}
    if run is None or "data" not in stored:
        raise InputError(f"{source} is not a run with data of its own. Give --data.")
    if reading:
        raise InputError(f"With {next(iter(reading))}, name the data to read with --data.")
    if options.split not in (None, "train", "val"):
        return read_split(predictor, stored["data"], options.split, stored)
    source_of = open_reader(predictor.spec, stored), stored["data"], stored.get("val_data")
    read = partial(RunData.read, *source_of)
    found = read_as_stored(read, *source_of, stored_data := read_json(run / FINGERPRINT))
    fingerprint = found.fingerprint
    found = found.by_group(stored.get("val_by_group")).as_stored(stored_data)
    # Cut from other data, the held-out share could hold images that the run trained on.
    RunFolder(run).require_same_data(
        fingerprint | found.split_fingerprint, "Name the images to score with --data."
    )
    train, val = found.split(stored.get("val_share"))
    return train if options.split == "train" else val  # type: ignore[no-any-return]
