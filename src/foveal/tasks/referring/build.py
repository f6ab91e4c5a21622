"""Assembles a run of referring segmentation."""

import math
from dataclasses import replace
from functools import partial

from foveal.config.fields import Fields, fill, prefer, to_fields
from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.loading.sampler import StepSampler
from foveal.data.run_data import Reader, typical_side
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.evaluation import Evaluator
from foveal.engine.loop import TrainJob
from foveal.errors import InputError
from foveal.model_folder import TOKENIZER
from foveal.models.cgformer import CGFormer
from foveal.models.cgformer.parts import find_text, load_pretrained_parts, part_sources
from foveal.models.config import ModelConfig
from foveal.models.create import load_into
from foveal.models.origin import with_origin
from foveal.models.ref import (
    NAMED_WEIGHTS,
    ModelRef,
    saved_model,
    segments,
    use_channels_last,
)
from foveal.models.weight_files import WeightFile, find_weights, read_backbone
from foveal.reporting.terminal import describe_model
from foveal.rng import derive, seed_generators
from foveal.settings import resolved
from foveal.tasks.classification.report import mask_findings
from foveal.tasks.referring.dataset import ObjectDataset, SentenceDataset
from foveal.tasks.referring.samples import ReferringSamples
from foveal.tasks.referring.shapes import SHAPES
from foveal.tasks.referring.task import Referring
from foveal.training.auto import TaskDefaults, choose_run, masks_that_fit, schedule_of
from foveal.training.run import RunContext, TrainSetup

_SAMPLES_TO_SEE = 3200
_LEAST_SIDE = 64


def assemble_referring(read: Reader, group: DistContext, start: RunContext[Recipe]) -> TrainSetup:
    recipe = fill(start.settings, {"data": SHAPES})
    found = read(resolved(recipe.data), recipe.val_data)
    start.check_data(found.fingerprint)
    recipe = fill(recipe, {"val_share": found.choose_val_share(recipe.val_share)})
    train, val = found.split(recipe.val_share)
    assert isinstance(train, ReferringSamples) and isinstance(val, ReferringSamples)  # noqa: PT018

    weights = "none" if start.has_checkpoint else recipe.weights or "pretrained"
    choice = ModelRef.of(recipe.model, weights, "cgformer_small", recipe.dry_run)
    if not segments(name := choice.architecture.name):
        raise InputError(f"'{name}' draws no masks. Use cgformer_small, or cgformer_swin_b.")
    if choice.file and choice.card and choice.card.task != "referring":
        # A classifier lends its weights to the backbone, but not its settings.
        choice = replace(choice, file=choice.file._replace(card=None))
    if choice.card and "text_encoder" in recipe.model_args:
        raise InputError(f"text_encoder has no effect, because {choice.weights} has its own.")
    recipe = _choose(recipe, start.given, choice, typical_side(train.images))
    earlier = _earlier_model(recipe, start) if start.has_checkpoint else choice.file
    text = find_text(name, recipe.model_args, earlier, recipe.referring.text_length)
    preprocessing = recipe.part(Preprocessing)
    size = preprocessing.image_size
    card = ModelConfig(
        task="referring",
        architecture=name,
        model_args=recipe.model_args | {"img_size": size, "text_encoder": text.config},
        classes=(),
        preprocessing=preprocessing,
        task_args={"text_length": recipe.referring.text_length},
    )
    model, is_trained = _build_model(recipe, choice, card)
    sources = [choice.source]
    if not (start.has_checkpoint or choice.card):
        sources += part_sources(name, recipe.model_args, choice.weights == "pretrained")
    card = with_origin(card, model, earlier.card if earlier else None, sources)
    recipe = choose_run(recipe, _workload(len(train), size, name), group, start.processes)

    task = Referring(Normalizer(preprocessing, channels_last=True))
    sentences = SentenceDataset(val, preprocessing, text.tokenizer)
    job = TrainJob(
        model,
        task,
        ObjectDataset(train, preprocessing, text.tokenizer, recipe.augment),
        StepSampler(len(train), recipe.seed, recipe.augment.repeats),
        Evaluator(task, sentences, masks_that_fit(size), resolved(recipe.workers)),
        schedule_of(recipe, len(train)),
        card.to_config(),
        {TOKENIZER: text.tokenizer.to_str()},
        score_start=is_trained,
    )
    held_out = " held out from it" if found.val is None else ""
    facts = {
        "data": f"{len(train)} objects to train on, {len(sentences)} val sentences{held_out}",
        "model": describe_model(name, model),
    }
    findings = partial(mask_findings, task, job.source, job.stream, sentences, group.device)
    return TrainSetup(recipe, job, found.fingerprint, facts, findings)


def _choose(recipe: Recipe, given: Fields, choice: ModelRef, side: int) -> Recipe:
    fields = to_fields(resolved(choice.preprocessing()))
    if choice.card is None and choice.architecture.name == "cgformer_small":
        fields["image_size"] = min(fields["image_size"], max(side, _LEAST_SIDE))
    if "img_size" in recipe.model_args:
        fields["image_size"] = recipe.model_args["img_size"]
    stored = choice.stored_args()
    fields |= {
        "model": choice.architecture.name,
        "model_args": {k: v for k, v in stored.items() if k not in ("img_size", "text_encoder")},
        "weights": choice.weights,
        "augment.crop": "none",
        "augment.flip": 0.0,
    }
    method: Fields = {"schedule.shape": "polynomial"}
    if choice.card is not None:
        method |= {f"referring.{name}": value for name, value in choice.card.task_args.items()}
    return prefer(fill(recipe, fields), given, method)


def _earlier_model(recipe: Recipe, start: RunContext[Recipe]) -> WeightFile | None:
    """The model whose tokenizer a resumed run goes on with: its own, or the one it began from."""
    if saved := saved_model(start.out):
        return saved
    return None if recipe.weights in NAMED_WEIGHTS else find_weights(resolved(recipe.weights))


def _build_model(recipe: Recipe, choice: ModelRef, card: ModelConfig) -> tuple[CGFormer, bool]:
    """Returns the model, and whether all of it starts trained."""
    seed_generators(derive(recipe.seed, "weights"))
    model = choice.architecture.build(card.model_args)
    assert isinstance(model, CGFormer)
    tensors = read_backbone(file) if (file := choice.file_to_load) else {}
    if is_whole := any("text_encoder." in key for key in tensors):
        load_into(model, card.architecture, tensors, choice.weights)
    elif choice.weights != "none" and not recipe.dry_run:
        load_pretrained_parts(model, card.architecture, recipe.model_args, choice.file)
    use_channels_last(model)
    return model, is_whole


def _workload(samples: int, size: int, architecture: str) -> TaskDefaults:
    is_small = architecture == "cgformer_small"
    epochs = min(100, math.ceil(_SAMPLES_TO_SEE / samples)) if is_small else 50
    return TaskDefaults(
        samples,
        min(samples, 8 if is_small else 64),
        epochs,
        1e-3 if is_small else 1e-4,
        is_heavy=True,
        needs_workers=True,
        cpu_micro_batch=masks_that_fit(size),
        epochs_between_evaluations=max(1, epochs // 10) if samples < 1000 else 1,
    )
