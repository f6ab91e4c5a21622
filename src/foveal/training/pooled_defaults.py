"""The default model, method and augmentation of a pooled model, from its images and the device."""

import math
from typing import Any

from torch import nn

from foveal.config.fields import Fields, to_fields
from foveal.config.recipe import Recipe
from foveal.data.config import Decoding, Preprocessing, as_shape
from foveal.data.images.decode import UnreadableImage
from foveal.data.images.lazy import LazyImage
from foveal.data.loading.image_dataset import LARGEST_SMALL_IMAGE, ImageDataset
from foveal.data.run_data import sample_images, typical_side
from foveal.errors import InputError
from foveal.inference.resources import samples_that_fit
from foveal.models.ref import is_autoencoder
from foveal.optim.groups import first_half
from foveal.settings import resolved
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder
from foveal.training.probing import needs_images

_SMALL_NETS = ("whitened_cnn", "small_cnn")
BACKBONE, FROM_SCRATCH = "hf:facebook/dinov2-small", "resnet18"
# Below these many photos a probe does as well as fine-tuning, or on a CPU saves hours.
FEW_PHOTOS = {"cpu": 100_000, "mps": 10_000, "cuda": 2_000}
# From these many small images on, time limits a run more than the data does.
_MANY_SMALL_IMAGES = 10_000
_SMALLEST_COMPACT_SIDE = 24
_FEW_FOR_A_STUDENT = 5_000


def choose_pooled(builder: Builder[Any], outputs: tuple[str, ...]) -> None:
    side, recipe = typical_side(builder.train.images), builder.recipe
    if recipe.model is None and recipe.weights in (None, "pretrained", "none"):
        _choose_architecture(builder, side)
    builder.find_model()
    card = builder.ref.card
    is_same_probe = card and (card.probe, card.task, card.classes) == (
        "fused",
        builder.spec.name,
        outputs,
    )
    if is_same_probe and not builder.run.given.keys() & {"probe", "head_rows"}:
        builder.prefer({"probe": "fused", "unfreeze": True})
    _choose_arguments(builder, side)
    _choose_method(builder)
    _choose_images(builder, side)


def pooled_defaults(recipe: Recipe, model: nn.Module, dataset: ImageDataset) -> TaskDefaults:
    samples, shape = len(dataset), dataset.preprocessing.shape
    is_small = max(shape) <= LARGEST_SMALL_IMAGE
    batch_size = (64 if is_small else 32) * (1 if samples < 20_000 else 2)
    if recipe.probe == "fused" and not recipe.unfreeze:
        batch_size, epochs, lr = 16 if samples < 5_000 else 64, fused_epochs(recipe.views), 1.5e-3
    elif recipe.unfreeze:
        batch_size, epochs, lr = 16 if samples < 5_000 else 64, 5, 5e-5
    elif recipe.probe != "none":
        batch_size, epochs, lr = 64, 30, 1e-3
    elif recipe.weights != "none" and is_autoencoder(resolved(recipe.model)):
        epochs, lr = (50 if samples < 20_000 else 20), 2e-3 if is_small else 5e-4
    elif recipe.weights == "none" and recipe.optimizer == "muon" and is_small:
        batch_size = 64 if samples < _MANY_SMALL_IMAGES else 256
        is_compact = recipe.model == "whitened_cnn" and recipe.model_args.get("compact")
        fewest, lr = (11, 1.6e-2) if is_compact else (8, 1.2e-2)
        epochs = max(fewest, min(30, fewest * 50_000 // samples))
    elif recipe.weights == "none":
        epochs = max(10, min(30, 500_000 // samples)) if is_small else 100
        lr = 3e-3 if is_small else 1e-3
    else:
        # A teacher's soft targets are less noisy than labels, and allow more and larger steps.
        is_taught = recipe.distill.teacher is not None
        batch_size = 16 if is_taught and samples < _FEW_FOR_A_STUDENT else batch_size
        batch = recipe.batch_size or min(samples, batch_size)
        epochs = max(5, min(30, math.ceil(75 * batch / samples)))
        # Without BatchNorm to absorb them, large steps wreck pretrained features.
        has_batchnorm = any(isinstance(m, nn.BatchNorm2d) for m in model.modules())
        lr = (3e-3 if is_taught else 1e-3) if has_batchnorm else 1e-4
    return TaskDefaults(
        samples,
        # A power of two, because a prime could only be cut into micro-batches of one.
        min(samples if samples <= 16 else 2 ** int(math.log2(samples)), batch_size),
        epochs,
        lr,
        is_heavy=not is_small,
        needs_workers=dataset.is_costly,
        cpu_micro_batch=samples_that_fit(shape),
        # Validation on four views then takes the same share of the run as it does on one.
        epochs_between_evaluations=1 if recipe.patience else evaluated_views(to_fields(recipe)),
    )


def freeze_early_layers(builder: Builder[Any], model: nn.Module) -> None:
    """With few photos on a CPU, freeze a student's first half, to shorten the backward pass."""
    recipe = builder.recipe
    is_student = (
        recipe.distill.teacher and recipe.weights == "pretrained" and recipe.probe == "none"
    )
    has_photos = max(builder.preprocessing.shape) > LARGEST_SMALL_IMAGE
    is_short = builder.dist.device.type == "cpu" and len(builder.train) < _FEW_FOR_A_STUDENT
    if is_student and has_photos and is_short and not asks_for_fine_tuning(recipe):
        builder.prefer({"freeze": first_half(model)})


def evaluated_views(settings: Fields) -> int:
    """How many forward passes an image takes in evaluation."""
    has_tta = settings.get("model") == "whitened_cnn" and settings["model_args"].get("tta")
    return 4 if has_tta else 1


def fused_epochs(views: int | None) -> int:
    return 6 + 2 * (views or 1)


def _choose_architecture(builder: Builder[Any], side: int) -> None:
    recipe = builder.recipe
    if side <= LARGEST_SMALL_IMAGE and recipe.weights != "pretrained" and recipe.probe == "none":
        # On the very smallest, Muon would take longer than the net itself.
        builder.fill({"model": "whitened_cnn" if side >= 16 else "small_cnn"})
    elif recipe.weights == "none":
        builder.fill({"model": FROM_SCRATCH})
    else:
        builder.fill({"model": BACKBONE, "crop_ratio": 1.0})
        are_few = len(builder.train) < FEW_PHOTOS[builder.dist.device.type]
        is_tuned = asks_for_fine_tuning(recipe) or needs_images(recipe)
        if are_few and "probe" in builder.spec.uses and not is_tuned:
            builder.prefer({"probe": "linear"})


def asks_for_fine_tuning(recipe: Recipe) -> bool:
    """Whether a setting concerns the backbone's training."""
    names = ("layer_decay", "lr_multipliers", "freeze", "train_only", "attention_only", "cosub")
    changed = recipe.model_dump(include={*names, "activation_checkpointing"}, exclude_defaults=True)
    is_sharded, drops = recipe.parallel.strategy == "fsdp", "drop" in str(recipe.model_args)
    return bool(changed) or is_sharded or drops


def _choose_arguments(builder: Builder[Any], side: int) -> None:
    ref = builder.ref
    stored = ref.card.backbone_args if ref.card else {}
    args = {name: value for name, value in stored.items() if name not in ("img_size", "config")}
    if ref.architecture.name == "whitened_cnn":
        args.pop("tta", None)  # What suited the stored model's data may not suit these.
        if builder.recipe.weights in (None, "none"):
            args |= _whitened_cnn_arguments(builder, side)
    fields = {"model": ref.architecture.name, "model_args": args, "weights": ref.weights}
    builder.fill(fields | {"channels_last": ref.suits_channels_last})


def _whitened_cnn_arguments(builder: Builder[Any], side: int) -> dict[str, Any]:
    recipe, is_grey = builder.recipe, all(map(_is_grey, sample_images(builder.train.images)))
    size = recipe.image_size or min(side, LARGEST_SMALL_IMAGE)
    sizes = [recipe.augment.size_at(key, size) for key in range(len(recipe.augment.scales))]
    widths = recipe.model_args.get("widths")
    stages = len(widths) if isinstance(widths, list | tuple) else 3
    suits_compact = (
        len(builder.train) >= _MANY_SMALL_IMAGES
        and min(as_shape(size)) >= _SMALLEST_COMPACT_SIDE
        # Each stage halves the map and rounds down, and must leave a pixel.
        and all(min(as_shape(each)) > 2**stages for each in (size, *sizes))
        and "filters" not in recipe.model_args  # As in every stored recipe, which keeps its net.
    )
    if recipe.model_args.get("compact", suits_compact):
        return {"compact": True, "filters": 4 if is_grey else 12}
    return {"filters": 8 if is_grey else 16}


def _is_grey(image: LazyImage) -> bool:
    try:
        pixels = image.pixels(1)
    except UnreadableImage:
        return True
    return bool((pixels == pixels[..., :1]).all())


def _choose_method(builder: Builder[Any]) -> None:
    recipe, given = builder.recipe, builder.run.given
    augment, model = recipe.augment, resolved(recipe.model)
    if recipe.unfreeze:
        builder.prefer({"layer_decay": 0.85})
        builder.fill({"augment.flip": 0})
    elif recipe.probe != "none":
        if recipe.weights == "none" and "weights" not in given:
            raise InputError(
                "A probe needs a trained backbone. Name one with --model or --weights."
            )
        crops = augment.min_area or augment.shift or augment.interpolation or recipe.views
        builder.fill({"augment.crop": None if crops else "none", "augment.flip": 0})
    elif recipe.weights == "none":
        needs_adam = recipe.amsgrad or recipe.parallel.strategy == "fsdp"
        if model == "whitened_cnn" and recipe.optimizer in (None, "muon") and not needs_adam:
            builder.fill({"optimizer": "muon", "momentum": 0.9})
            builder.prefer({"nesterov": True, "weight_decay": 0.1})
            if not any(name.startswith("schedule.") and "warmup" not in name for name in given):
                builder.prefer({"schedule.shape": "linear"})
    elif model == BACKBONE:
        builder.prefer({"layer_decay": 0.75})
    elif is_autoencoder(model):  # As its authors fine-tune it.
        builder.fill({"model_args": {"drop_path_rate": 0.1}})
        builder.prefer({"layer_decay": 0.75})


def _choose_images(builder: Builder[Any], side: int) -> None:
    recipe, ref = builder.recipe, builder.ref
    # A resumed run has them all, and a hub model's would take the network.
    names = Preprocessing.model_fields.keys() - Decoding.model_fields.keys()
    is_set = all(getattr(recipe, name) is not None for name in names)
    published = None if is_set else ref.preprocessing()
    fields: Fields = to_fields(published or Preprocessing())
    is_small, name = side <= LARGEST_SMALL_IMAGE, ref.architecture.name
    if ref.card is None:
        if published is None:
            fields["image_size"] = min(side, LARGEST_SMALL_IMAGE if name in _SMALL_NETS else 224)
        elif is_small and not (ref.architecture.size_options(side) or name.startswith("hf:")):
            # ImageNet models halve their input five times.
            fields["image_size"] = LARGEST_SMALL_IMAGE
        if is_small or recipe.fit == "pad":
            fields["crop_ratio"] = 1.0
    if "img_size" in recipe.model_args:
        fields["image_size"] = recipe.model_args["img_size"]
    # Small images are often characters, which a flip would change.
    fields["augment.flip"] = 0.0 if is_small else 0.5
    shifts = recipe.augment.shift is not None or (
        is_small and not (recipe.augment.min_area or recipe.augment.interpolation)
    )
    builder.fill(fields | {"augment.crop": "shift" if shifts else "resized"})
    if builder.recipe.augment.crop == "shift":
        divisor = 16 if name == "whitened_cnn" else 14  # Its short runs have no time for more.
        builder.fill({"augment.shift": max(1, min(builder.preprocessing.shape) // divisor)})
    elif builder.recipe.augment.crop == "resized":
        builder.fill({"augment.min_area": 0.08 if recipe.weights == "none" else 0.35})
