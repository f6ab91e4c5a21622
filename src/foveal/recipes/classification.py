"""Assembles a classification run, and chooses what suits its images."""

import logging
import math
from copy import copy
from functools import partial
from pathlib import Path

from torch import nn

from foveal.data.config import Preprocessing
from foveal.data.image_source import LARGEST_SMALL_IMAGE, ImageSource
from foveal.data.layouts.digits import DIGITS
from foveal.data.splits import like_model, match_classes
from foveal.data.stream import SampleStream
from foveal.engine.evaluation import Evaluator
from foveal.engine.loop import Job
from foveal.errors import InputError
from foveal.group import Group
from foveal.keys import derive, seed_generators
from foveal.models.card import ModelCard
from foveal.models.create import load_into
from foveal.models.probe import Probe
from foveal.models.weight_files import read_backbone
from foveal.models.weights import Head, with_head_rows
from foveal.recipes.choices import Workload, choose_run, samples_in_a_pass, schedule_of
from foveal.recipes.class_subset import read_rows
from foveal.recipes.conduct import Assembly, Start
from foveal.recipes.fields import Fields, fill, prefer, to_fields
from foveal.recipes.findings import label_findings
from foveal.recipes.model_choice import (
    ModelChoice,
    count_outputs,
    is_mae,
    segments,
    use_channels_last,
)
from foveal.recipes.objective import build_task, open_teacher, teacher_fingerprint
from foveal.recipes.probing import can_keep_features, on_features
from foveal.recipes.run_data import Reader, image_sources, typical_side
from foveal.recipes.schema import Recipe
from foveal.reporting.terminal import describe_model
from foveal.settings import settled

log = logging.getLogger(__name__)


def assemble_classification(read: Reader, group: Group, start: Start[Recipe]) -> Assembly:
    recipe = fill(start.settings, {"data": DIGITS})
    found = read(settled(recipe.data), recipe.val_data)
    teacher = open_teacher(recipe.distill)
    fingerprint = found.fingerprint | ({"teacher": teacher_fingerprint(teacher)} if teacher else {})
    start.check_data(fingerprint)
    recipe = fill(recipe, {"val_share": found.choose_val_share(recipe.val_share)})
    train, val = found.split(recipe.val_share)

    recipe = _choose_loss(recipe, start.given, train.is_multi_label)
    val = match_classes(like_model(val, train.is_multi_label), train.classes)
    side = typical_side(train.images)
    typical_side(val.images)
    is_small = side <= LARGEST_SMALL_IMAGE and recipe.weights != "pretrained"
    # A checkpoint holds all weights, so those that the run began from need not still exist.
    weights = "none" if start.has_checkpoint else recipe.weights
    choice = ModelChoice.of(recipe.model, weights, "small_cnn" if is_small else "resnet18.a1_in1k")
    if segments(choice.architecture.name):
        raise InputError(f"'{choice.architecture.name}' draws masks, so its task is referring.")
    recipe = _choose_method(_choose_model(recipe, choice), start)
    recipe = _choose_images(recipe, choice, side)
    if recipe.head_rows and not (start.has_checkpoint or choice.file):
        raise InputError("head_rows has no effect unless weights names a file or a folder.")
    card = _card(recipe, choice, train.classes)
    model = _build_model(recipe, choice, card)

    preprocessing = card.preprocessing
    source, val_source = image_sources(recipe, train, val, group)
    keeps_features = isinstance(model, Probe) and can_keep_features(
        recipe, model, len(train) + len(val)
    )
    workload = _workload(recipe, model, source)
    if keeps_features:
        # An epoch takes moments, and each better score rewrites the whole backbone.
        workload = workload._replace(needs_workers=False, epochs_between_evaluations=10)
    recipe = choose_run(recipe, workload, group, start.processes)

    task = build_task(recipe, model, train, teacher, group.device)
    workers = 0 if val_source.fits_in_memory else settled(recipe.workers)
    evaluator = Evaluator(task, val_source, samples_in_a_pass(preprocessing.image_size), workers)
    balance = train.labels if recipe.balance == "sampling" else None
    stream = SampleStream(len(train), recipe.seed, recipe.augment.repeats, balance)
    schedule = schedule_of(recipe, len(train))
    config = card.model_dump() | choice.architecture.config_for_peers(card)
    findings = partial(label_findings, copy(task), source, stream, val)
    job = Job(model, task, source, stream, evaluator, schedule, config)
    if keeps_features:
        if recipe.workers:
            raise InputError("workers has no effect on a probe whose features are computed once.")
        job = on_features(job, recipe, group.device)
    held_out = " held out from it" if found.val is None else ""
    classes = f"{len(train.classes)} classes{' (several to an image)' * train.is_multi_label}"
    facts = {
        "data": f"{classes}, {len(train)} train, {len(val)} val{held_out}",
        "model": describe_model(card.architecture, model),
    }
    return Assembly(recipe, job, fingerprint, facts, findings)


def _choose_loss(recipe: Recipe, given: Fields, is_multi_label: bool) -> Recipe:
    if not is_multi_label:
        return recipe
    if given.get("loss") == "ce" or recipe.balance == "sampling" or recipe.distill.teacher:
        raise InputError(
            "Cross-entropy, balanced sampling and distillation need one label for each image. "
            "With several, the loss is bce, and balance can be loss."
        )
    return prefer(recipe, {}, {"loss": "bce", "multi_label": True})


def _choose_model(recipe: Recipe, choice: ModelChoice) -> Recipe:
    stored_args = choice.card.backbone_args if choice.card else {}
    for name in ("img_size", "config"):  # These go from card to card.
        stored_args.pop(name, None)
    return fill(
        recipe,
        {
            "model": choice.architecture.name,
            "model_args": stored_args,
            "weights": choice.weights,
            "channels_last": choice.suits_channels_last,
            "label_smoothing": 0.1 if recipe.loss == "ce" and recipe.distill.alpha < 1 else 0.0,
        },
    )


def _choose_method(recipe: Recipe, start: Start[Recipe]) -> Recipe:
    """A probe looks at plain images, and an MAE encoder is fine-tuned as its authors did."""
    augment, given = recipe.augment, start.given
    if recipe.probe != "none":
        if recipe.weights == "none" and "weights" not in given:
            raise InputError(
                "A probe needs a trained backbone. Name one with --model or --weights."
            )
        crops = augment.min_area or augment.shift or augment.interpolation
        return fill(recipe, {"augment.crop": None if crops else "none", "augment.flip": 0})
    if not is_mae(settled(recipe.model)) or recipe.weights == "none":
        return recipe
    method: Fields = {"layer_decay": 0.75}
    has_partners = recipe.micro_batch != 1 and recipe.batch_size != start.processes
    if has_partners and not given.keys() & {"mix.mixup", "mix.cutmix", "mix.cutmix_sides"}:
        method |= {"mix.mixup": 0.8, "mix.cutmix": 1.0}
    return prefer(fill(recipe, {"model_args": {"drop_path_rate": 0.1}}), given, method)


def _choose_images(recipe: Recipe, choice: ModelChoice, side: int) -> Recipe:
    published = choice.preprocessing()
    fields: Fields = to_fields(published or Preprocessing())
    is_small = side <= LARGEST_SMALL_IMAGE
    if choice.card is None:
        if published is None:
            largest = LARGEST_SMALL_IMAGE if choice.architecture.name == "small_cnn" else 224
            fields["image_size"] = min(side, largest)
        elif is_small and not choice.architecture.size_options(side):
            # ImageNet models halve their input five times.
            fields["image_size"] = LARGEST_SMALL_IMAGE
        if is_small:
            fields["crop_ratio"] = 1.0
    if "img_size" in recipe.model_args:
        fields["image_size"] = recipe.model_args["img_size"]
    # Small images are often characters, which a flip would change.
    fields["augment.flip"] = 0.0 if is_small else 0.5
    shifts = recipe.augment.shift is not None or (
        is_small and not (recipe.augment.min_area or recipe.augment.interpolation)
    )
    fields["augment.crop"] = "shift" if shifts else "resized"
    recipe = fill(recipe, fields)
    if recipe.augment.crop == "shift":
        return fill(recipe, {"augment.shift": max(1, settled(recipe.image_size) // 14)})
    if recipe.augment.crop == "resized":
        return fill(recipe, {"augment.min_area": 0.08 if recipe.weights == "none" else 0.35})
    return recipe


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


def _workload(recipe: Recipe, model: nn.Module, source: ImageSource) -> Workload:
    samples, size = len(source), settled(recipe.image_size)
    is_small = size <= LARGEST_SMALL_IMAGE
    batch_size = min(samples, (64 if is_small else 32) * (1 if samples < 20_000 else 2))
    if recipe.probe != "none":
        epochs, rate = 50, 3e-3 if recipe.probe == "linear" else 1e-3
    elif recipe.weights != "none" and is_mae(settled(recipe.model)):
        epochs, rate = (50 if samples < 20_000 else 20), 2e-3 if is_small else 5e-4
    elif recipe.weights == "none":
        epochs = max(10, min(30, 500_000 // samples)) if is_small else 100
        rate = 3e-3 if is_small else 1e-3
    else:
        epochs = max(5, min(30, math.ceil(75 * (recipe.batch_size or batch_size) / samples)))
        # Without BatchNorm to absorb them, large steps wreck pretrained features.
        rate = 1e-3 if any(isinstance(m, nn.BatchNorm2d) for m in model.modules()) else 1e-4
    return Workload(
        samples,
        batch_size,
        epochs,
        rate,
        is_heavy=not is_small,
        needs_workers=source.is_costly,
        cpu_micro_batch=samples_in_a_pass(size),
    )
