"""Assembles a classification run."""

from copy import copy
from functools import partial
from pathlib import Path
from typing import cast

from torch import nn

from foveal.data.config import Preprocessing
from foveal.data.layouts.digits import DIGITS
from foveal.data.splits import like_model, match_classes
from foveal.data.stream import SampleStream
from foveal.engine.evaluation import Evaluator
from foveal.engine.loop import Job
from foveal.errors import InputError
from foveal.group import Group
from foveal.heads import head_keys
from foveal.keys import derive, seed_generators
from foveal.models.architectures import is_users_own
from foveal.models.card import ModelCard
from foveal.models.create import load_into
from foveal.models.hub_backbone import HubClassifier
from foveal.models.probe import Probe, as_plain_head
from foveal.models.weight_files import read_backbone, read_tensors
from foveal.models.weights import Head, with_head_rows
from foveal.models.whitened_cnn import WhitenedCNN
from foveal.recipes.choices import choose_run, samples_in_a_pass, schedule_of
from foveal.recipes.class_subset import read_rows
from foveal.recipes.classifier_choices import choose_classifier, workload_of
from foveal.recipes.conduct import Assembly, Start
from foveal.recipes.fields import fill
from foveal.recipes.findings import label_findings
from foveal.recipes.forecast import forecast
from foveal.recipes.model_choice import (
    ModelChoice,
    count_outputs,
    use_channels_last,
)
from foveal.recipes.objective import build_task, open_teacher, teacher_fingerprint
from foveal.recipes.probing import can_keep_features, on_features
from foveal.recipes.run_data import Reader, image_sources, spread_over
from foveal.recipes.schema import Recipe
from foveal.recipes.warm_start import fit_head, fit_whitening
from foveal.reporting.terminal import describe_model
from foveal.settings import settled


def assemble_classification(read: Reader, group: Group, start: Start[Recipe]) -> Assembly:
    recipe = fill(start.settings, {"data": DIGITS})
    found = read(settled(recipe.data), recipe.val_data)
    teacher = open_teacher(recipe.distill)
    fingerprint = found.fingerprint | ({"teacher": teacher_fingerprint(teacher)} if teacher else {})
    start.check_data(fingerprint)
    recipe = fill(recipe, {"val_share": found.choose_val_share(recipe.val_share)})
    train, val = found.split(recipe.val_share)

    val = match_classes(like_model(val, train.is_multi_label), train.classes)
    recipe, choice = choose_classifier(recipe, start, train, group.device)
    spread_over(val.images)
    if recipe.head_rows and not (start.has_checkpoint or choice.file):
        raise InputError("head_rows has no effect unless weights names a file or a folder.")
    card = _card(recipe, choice, train.classes)
    model = _build_model(recipe, choice, card)

    preprocessing = card.preprocessing
    source, val_source = image_sources(recipe, train, val, group)
    if choice.file is None and not (start.has_checkpoint or recipe.dry_run):
        if isinstance(model, WhitenedCNN):
            fit_whitening(model, source)
        elif isinstance(model, HubClassifier) and recipe.weights == "pretrained":
            fit_head(model, cast(nn.Linear, model.head), source, group.device)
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
    workers = 0 if val_source.fits_in_memory else settled(recipe.workers)
    in_a_pass = samples_in_a_pass(preprocessing.image_size, group.device)
    evaluator = Evaluator(task, val_source, in_a_pass, workers)
    balance = train.labels if recipe.balance == "sampling" else None
    stream = SampleStream(len(train), recipe.seed, recipe.augment.repeats, balance)
    schedule = schedule_of(recipe, len(train))
    config = card.model_dump() | choice.architecture.config_for_peers(card)
    findings = partial(label_findings, copy(task), source, stream, val)
    job = Job(model, task, source, stream, evaluator, schedule, config)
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
    # The user's own model may count its passes, or fail in them.
    if not (start.has_checkpoint or is_users_own(card.architecture)):
        expected = forecast(job, recipe, group.device, start.processes, keeps_features)
        facts |= {"time": f"{expected}, and the reading of images"} if expected else {}
    return Assembly(recipe, job, fingerprint, facts, findings)


def _card(recipe: Recipe, choice: ModelChoice, classes: tuple[str, ...]) -> ModelCard:
    preprocessing = recipe.part(Preprocessing)
    stored = {name: value for name, value in choice.stored_args().items() if name == "config"}
    args = stored | choice.architecture.size_options(preprocessing.image_size) | recipe.model_args
    return ModelCard(
        task="classification",
        architecture=choice.architecture.name,
        model_args=choice.architecture.self_contained(args),
        classes=classes,
        preprocessing=preprocessing,
        task_args={"multi_label": True} if recipe.multi_label else {},
        probe=recipe.probe,
    )


def _build_model(recipe: Recipe, choice: ModelChoice, card: ModelCard) -> nn.Module:
    seed_generators(derive(recipe.seed, "weights"))
    # A dry run downloads nothing, but still hears of weights that don't exist.
    can_skip = recipe.dry_run and choice.architecture.has_pretrained
    options = {**card.model_args, "num_classes": len(card.classes) if recipe.probe == "none" else 0}
    model = choice.architecture.build(options, choice.weights == "pretrained" and not can_skip)
    choice = choice if can_skip else choice.fetched()
    if choice.file is not None:
        tensors, rows = read_backbone(choice.file), _head_rows(recipe, choice, card.classes)
        if choice.card and choice.card.probe == "linear" and recipe.probe == "none":
            tensors |= as_plain_head(read_tensors(choice.file.path), head_keys(model))
        if rows is not None and recipe.probe == "none":
            tensors = with_head_rows(model, tensors, rows)
        head: Head = "fresh" if choice.card and rows is None else "if it fits"
        load_into(model, card.architecture, tensors, choice.weights, head)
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
    return model


def _head_rows(recipe: Recipe, choice: ModelChoice, classes: tuple[str, ...]) -> list[int] | None:
    """The stored head's row for each class, if that is known for all of them."""
    if recipe.head_rows is not None:
        return read_rows(Path(recipe.head_rows).expanduser(), len(classes))
    row = {name: index for index, name in enumerate(choice.card.classes if choice.card else ())}
    return [row[name] for name in classes] if row.keys() >= set(classes) else None
