"""Assembles a classification run."""

import logging
from copy import copy
from functools import partial
from pathlib import Path
from typing import cast

from torch import nn

from foveal.config.fields import fill
from foveal.config.labels import DistillConfig
from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.layouts.digits import DIGITS
from foveal.data.loading.sampler import StepSampler
from foveal.data.run_data import Reader, image_sources, spread_over
from foveal.data.splits import like_model, match_classes
from foveal.distributed import DistContext
from foveal.engine.evaluation import Evaluator
from foveal.engine.loop import TrainJob
from foveal.errors import InputError, listing
from foveal.heads import head_keys
from foveal.models.architectures import find_architecture, is_users_own
from foveal.models.config import ModelConfig
from foveal.models.create import load_into
from foveal.models.hub_backbone import HubClassifier
from foveal.models.origin import with_origin
from foveal.models.probe import Probe, as_plain_head
from foveal.models.ref import (
    ModelRef,
    count_outputs,
    saved_model,
    use_channels_last,
)
from foveal.models.resizing import resize_deterministically
from foveal.models.weight_files import WeightFile, read_backbone, read_tensors
from foveal.models.weights import Head, with_head_rows
from foveal.models.whitened_cnn import WhitenedCNN
from foveal.reporting.terminal import describe_model
from foveal.rng import derive, seed_generators
from foveal.settings import resolved
from foveal.tasks.classification.class_subset import read_rows
from foveal.tasks.classification.objective import build_task, open_teacher, teacher_fingerprint
from foveal.tasks.classification.report import label_findings
from foveal.tasks.classification.warm_start import fit_head, fit_whitening
from foveal.training.auto import choose_run, eval_batch_size, schedule_of
from foveal.training.forecast import forecast
from foveal.training.pooled_defaults import choose_classifier, workload_of
from foveal.training.probing import can_keep_features, on_features
from foveal.training.run import RunContext, TrainSetup

log = logging.getLogger(__name__)


def assemble_classification(
    read: Reader, group: DistContext, start: RunContext[Recipe]
) -> TrainSetup:
    recipe = fill(start.settings, {"data": DIGITS})
    found = read(resolved(recipe.data), recipe.val_data)
    skips_teacher = recipe.dry_run and _is_on_the_hub(recipe.distill)
    teacher = None if skips_teacher else open_teacher(recipe.distill)
    fingerprint = found.fingerprint | ({"teacher": teacher_fingerprint(teacher)} if teacher else {})
    start.check_data(fingerprint)
    recipe = fill(recipe, {"val_share": found.choose_val_share(recipe.val_share)})
    train, val = found.split(recipe.val_share)

    val = match_classes(like_model(val, train.is_multi_label), train.classes)
    recipe, choice = choose_classifier(recipe, start, train, group.device)
    spread_over(val.images)
    if recipe.head_rows and not (start.has_checkpoint or choice.file):
        raise InputError("head_rows has no effect unless weights names a file or a folder.")
    earlier_file = saved_model(start.out) if start.has_checkpoint else choice.file
    earlier = earlier_file.card if earlier_file else None
    card = _card(recipe, choice, earlier, train.classes)
    model, is_trained = _build_model(recipe, choice, card)
    card = with_origin(
        card, model, earlier, [choice.source, None if earlier else card.architecture]
    )

    preprocessing = card.preprocessing
    source, val_source = image_sources(recipe, train, val, group)
    if choice.file is None and not (start.has_checkpoint or recipe.dry_run):
        if isinstance(model, WhitenedCNN):
            fit_whitening(model, source)
        elif isinstance(model, HubClassifier) and recipe.weights == "pretrained":
            is_trained = fit_head(model, cast(nn.Linear, model.head), source, group.device)
    keeps_features = isinstance(model, Probe) and can_keep_features(
        recipe, model, len(train) + len(val)
    )
    workload = workload_of(recipe, model, source)
    if keeps_features:
        # An epoch takes moments, and each better score rewrites the whole backbone.
        workload = workload._replace(
            cpu_micro_batch=None, epochs_between_evaluations=1 if recipe.patience else 10
        )
    recipe = choose_run(recipe, workload, group, start.processes)

    task = build_task(recipe, model, train, teacher, group.device)
    workers = 0 if val_source.fits_in_memory else resolved(recipe.workers)
    in_a_pass = eval_batch_size(preprocessing.image_size, group.device)
    evaluator = Evaluator(task, val_source, in_a_pass, workers)
    balance = train.labels if recipe.balance == "sampling" else None
    stream = StepSampler(len(train), recipe.seed, recipe.augment.repeats, balance)
    schedule = schedule_of(recipe, len(train))
    config = card.to_config() | choice.architecture.config_for_peers(card)
    findings = partial(label_findings, copy(task), source, stream, val)
    job = TrainJob(
        model,
        task,
        source,
        stream,
        evaluator,
        schedule,
        config,
        score_start=is_trained,
        frozen_prefix="backbone." if isinstance(model, Probe) else None,
    )
    if keeps_features:
        job = on_features(job, recipe, group.device)
    held_out = " held out from it" if found.val is None else ""
    classes = f"{len(train.classes)} classes{' (several to an image)' * train.is_multi_label}"
    facts = {
        "data": f"{classes}, {len(train)} train, {len(val)} val{held_out}",
        "model": describe_model(card.architecture, model),
    }
    if recipe.probe != "none":
        facts["method"] = f"{recipe.probe} head on frozen features; --probe none fine-tunes"
    elif recipe.weights != "none":
        facts["method"] = "fine-tuning; --probe linear trains only a head, far sooner"
    if recipe.distill.teacher is not None:
        facts["teacher"] = _describe_teacher(recipe.distill)
    # The user's own model may count its passes, or fail in them.
    if not (start.has_checkpoint or is_users_own(card.architecture)):
        expected = forecast(job, recipe, group.device, start.processes, keeps_features)
        facts |= {"time": f"{expected}, and the reading of images"} if expected else {}
    return TrainSetup(recipe, job, fingerprint, facts, findings)


def _is_on_the_hub(config: DistillConfig) -> bool:
    """Whether the teacher's weights would have to be downloaded."""
    source = config.weights or config.teacher
    if source is None or source.startswith("hf:"):
        return source is not None
    is_name = config.weights is None and "/" not in source and not Path(source).exists()
    is_published = is_name or source == "pretrained"
    return is_published and find_architecture(resolved(config.teacher)).has_pretrained


def _describe_teacher(config: DistillConfig) -> str:
    weights = f" with the weights {config.weights}" if config.weights else ""
    return f"{config.teacher}{weights}, for {config.alpha:.0%} of the loss"


def _card(
    recipe: Recipe, choice: ModelRef, earlier: ModelConfig | None, classes: tuple[str, ...]
) -> ModelConfig:
    """A hub model's config comes from the `earlier` card, which spares asking the hub again."""
    preprocessing = recipe.part(Preprocessing)
    stored = {k: v for k, v in (earlier.model_args if earlier else {}).items() if k == "config"}
    args = stored | choice.architecture.size_options(preprocessing.image_size) | recipe.model_args
    return ModelConfig(
        task="classification",
        architecture=choice.architecture.name,
        model_args=choice.architecture.self_contained(args),
        classes=classes,
        preprocessing=preprocessing,
        task_args={"multi_label": True} if recipe.multi_label else {},
        probe=recipe.probe,
    )


def _build_model(recipe: Recipe, choice: ModelRef, card: ModelConfig) -> tuple[nn.Module, bool]:
    """Returns the model, and whether all of it starts trained, the head included."""
    seed_generators(derive(recipe.seed, "weights"))
    # A dry run downloads nothing, but still hears of weights that don't exist.
    can_skip = recipe.dry_run and choice.architecture.has_pretrained
    options = {**card.model_args, "num_classes": len(card.classes) if recipe.probe == "none" else 0}
    model = choice.architecture.build(options, choice.weights == "pretrained" and not can_skip)
    choice = choice if can_skip else choice.fetched()
    if (file := choice.file_to_load) is not None:
        is_trained = _load(model, recipe, choice.weights, file, card)
    else:
        # timm keeps a published head that has the right number of rows.
        published = (
            choice.architecture.pretrained_classes() if choice.weights == "pretrained" else {}
        )
        is_trained = recipe.probe == "none" and len(published) == len(card.classes)
    if recipe.deterministic and getattr(model, "dynamic_img_size", False):  # timm's ViTs.
        resize_deterministically(model)
    if recipe.probe != "none":
        if not count_outputs(model, card.architecture, card.preprocessing.image_size):
            raise InputError(
                f"To be probed, '{card.architecture}' must give features when num_classes is 0."
            )
        model = Probe(model, recipe.probe, card.preprocessing.image_size, len(card.classes))
        # Few images would never unlearn a random start. LARS steps in proportion to the weights.
        if recipe.probe == "linear" and "lar" not in (recipe.optimizer or ""):
            for parameter in model.head.parameters():
                nn.init.zeros_(parameter)
    outputs = count_outputs(model, card.architecture, card.preprocessing.image_size)
    if outputs != len(card.classes):
        raise InputError(
            f"'{card.architecture}' gives {outputs} logits for {len(card.classes)} classes. "
            "Let it take num_classes."
        )
    for scale in recipe.augment.scales:
        count_outputs(model, card.architecture, scale)
    if recipe.channels_last:
        use_channels_last(model)
    return model, is_trained


def _load(
    model: nn.Module, recipe: Recipe, origin: str, file: WeightFile, card: ModelConfig
) -> bool:
    """Loads the file, and returns whether it had a row of the head for every class."""
    tensors, stored = read_backbone(file), file.card
    rows = _head_rows(recipe, stored, card.classes)
    if recipe.probe != "none":
        load_into(model, card.architecture, tensors, origin)
        if stored and stored.classes:
            log.info(f"A probe's head starts fresh, so that of {origin} is not used.")
        return False
    if stored and stored.probe == "linear":
        tensors |= as_plain_head(read_tensors(file.path), head_keys(model))
    if rows is not None:
        tensors = with_head_rows(model, tensors, rows)
    head: Head = "fresh" if stored and rows is None else "if it fits"
    has_head = load_into(model, card.architecture, tensors, origin, head)
    new = [name for name, row in zip(card.classes, rows or (), strict=False) if row < 0]
    if has_head and new:
        kept = [name for name in card.classes if name not in new]
        log.info(
            f"The head keeps the rows that {origin} has for {listing(kept) or 'no class'}. "
            f"Those for {listing(new)} start fresh."
        )
    return has_head and not new


def _head_rows(
    recipe: Recipe, stored: ModelConfig | None, classes: tuple[str, ...]
) -> list[int] | None:
    """The stored head's row for each class, or -1 for a new one. None if it knows none of them."""
    if recipe.head_rows is not None:
        return read_rows(Path(recipe.head_rows).expanduser(), len(classes))
    row = {name: index for index, name in enumerate(stored.classes if stored else ())}
    return [row.get(name, -1) for name in classes] if row.keys() & set(classes) else None
