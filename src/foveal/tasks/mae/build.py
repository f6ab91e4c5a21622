"""Assembles a run of masked pre-training."""

from dataclasses import replace
from functools import partial

import numpy as np

from foveal.config.fields import Fields, fill, prefer, to_fields
from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.layouts.digits import DIGITS
from foveal.data.loading.image_dataset import LARGEST_SMALL_IMAGE
from foveal.data.loading.sampler import StepSampler
from foveal.data.run_data import Reader, image_sources, typical_side
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.evaluation import Evaluator
from foveal.engine.loop import TrainJob
from foveal.errors import InputError
from foveal.models.config import ModelConfig
from foveal.models.create import load_into
from foveal.models.mae.autoencoder import MaskedAutoencoder
from foveal.models.origin import with_origin
from foveal.models.ref import ModelRef, is_mae, saved_model
from foveal.models.weight_files import read_tensors
from foveal.reporting.terminal import describe_model
from foveal.rng import derive, seed_generators
from foveal.settings import resolved
from foveal.tasks.classification.report import reconstruction_findings
from foveal.tasks.mae.task import MaskedModelling
from foveal.training.auto import (
    TaskDefaults,
    choose_run,
    eval_batch_size,
    samples_that_fit,
    schedule_of,
)
from foveal.training.run import RunContext, TrainSetup

_MOST_HELD_OUT = 2000


def assemble_pretraining(read: Reader, group: DistContext, start: RunContext[Recipe]) -> TrainSetup:
    recipe = fill(start.settings, {"data": DIGITS, "weights": "none"})
    found = read(resolved(recipe.data), recipe.val_data)
    start.check_data(found.fingerprint)
    few = float(f"{min(0.1, _MOST_HELD_OUT / len(found.train)):.2g}") if found.val is None else None
    recipe = fill(recipe, {"val_share": found.choose_val_share(recipe.val_share or few)})
    train, val = found.split(recipe.val_share)
    typical_side(val.images)

    weights = "none" if start.has_checkpoint else recipe.weights
    choice = ModelRef.of(recipe.model, weights, "mae_base", recipe.dry_run)
    if not is_mae(choice.architecture.name):
        raise InputError(f"'{choice.architecture.name}' has no decoder. Use mae_base or its like.")
    if choice.card is not None:
        recipe = prefer(
            recipe,
            start.given,
            {f"mae.{name}": value for name, value in choice.card.task_args.items()},
        )
    recipe = _choose(recipe, choice, typical_side(train.images) <= LARGEST_SMALL_IMAGE)
    preprocessing = recipe.part(Preprocessing)
    card = ModelConfig(
        task="mae",
        architecture=choice.architecture.name,
        model_args=recipe.model_args | {"img_size": preprocessing.image_size, "decoder": True},
        classes=(),
        preprocessing=preprocessing,
        task_args=recipe.mae.model_dump(),
    )
    model = _build_model(recipe, choice, card)
    earlier = saved_model(start.out) if start.has_checkpoint else choice.file
    card = with_origin(card, model, earlier.card if earlier else None, [choice.source])

    # A validation image's number fixes its mask.
    numbered = replace(val, labels=np.arange(len(val)))
    source, val_source = image_sources(recipe, train, numbered, group)
    is_heavy = preprocessing.image_size > LARGEST_SMALL_IMAGE
    workload = TaskDefaults(
        len(train),
        min(len(train), 256),
        100,
        1e-3 if not is_heavy else 1.5e-4,
        is_heavy,
        source.is_costly,
        samples_that_fit(preprocessing.image_size),
    )
    recipe = choose_run(recipe, workload, group, start.processes)

    task = MaskedModelling(
        Normalizer(preprocessing, channels_last=True), recipe.mae, model.patch_count
    )
    in_a_pass = eval_batch_size(preprocessing.image_size, group.device)
    evaluator = Evaluator(
        task, val_source, in_a_pass, 0 if val_source.fits_in_memory else resolved(recipe.workers)
    )
    stream = StepSampler(len(train), recipe.seed, recipe.augment.repeats)
    job = TrainJob(
        model,
        task,
        source,
        stream,
        evaluator,
        schedule_of(recipe, len(train)),
        card.to_config(),
        score_start=choice.weights != "none",
    )
    facts = {
        "data": f"{len(train)} train, {len(val)} val, without labels",
        "model": describe_model(card.architecture, model),
    }
    findings = partial(reconstruction_findings, task, source, stream, val_source, group.device)
    return TrainSetup(recipe, job, found.fingerprint, facts, findings)


def _choose(recipe: Recipe, choice: ModelRef, is_small: bool) -> Recipe:
    fields = to_fields(choice.preprocessing() or Preprocessing()) | {
        "model": choice.architecture.name,
        "model_args": {
            k: v for k, v in choice.stored_args().items() if k not in ("img_size", "decoder")
        },
        "augment.crop": "shift"
        if recipe.augment.shift is not None
        else "none"
        if is_small and not recipe.augment.min_area
        else "resized",
        "augment.flip": 0.0 if is_small else 0.5,
    }
    if "img_size" in recipe.model_args:
        fields["image_size"] = recipe.model_args["img_size"]
    if is_small and choice.card is None:
        fields["crop_ratio"] = 1.0
    if (recipe.optimizer or "adamw") == "adamw":
        fields["betas"] = (0.9, 0.95)
    recipe = fill(recipe, fields)
    further: dict[str, Fields] = {
        "resized": {"augment.min_area": 0.2},
        "shift": {"augment.shift": 2},
    }
    return fill(recipe, further.get(resolved(recipe.augment.crop), {}))


def _build_model(recipe: Recipe, choice: ModelRef, card: ModelConfig) -> MaskedAutoencoder:
    seed_generators(derive(recipe.seed, "weights"))
    model = choice.architecture.build(card.model_args, choice.weights == "pretrained")
    assert isinstance(model, MaskedAutoencoder)
    if (file := (choice if recipe.dry_run else choice.fetched()).file_to_load) is not None:
        load_into(model, card.architecture, read_tensors(file.path), choice.weights)
    return model
