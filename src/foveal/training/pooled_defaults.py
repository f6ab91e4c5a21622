"""What suits a classifier's images and hardware, for every field that the user left open."""

import math

import torch
from torch import nn

from foveal.config.fields import Fields, fill, prefer, to_fields
from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.images.decode import UnreadableImage
from foveal.data.images.lazy import LazyImage
from foveal.data.loading.image_dataset import LARGEST_SMALL_IMAGE, ImageDataset
from foveal.data.run_data import spread_over, typical_side
from foveal.data.samples import Samples
from foveal.errors import InputError
from foveal.models.ref import ModelRef, is_mae, segments
from foveal.settings import resolved
from foveal.training.auto import TaskDefaults, samples_that_fit
from foveal.training.probing import varies_images
from foveal.training.run import RunContext

_SMALL_NETS = ("whitened_cnn", "small_cnn")
_BACKBONE, _FROM_SCRATCH = "hf:facebook/dinov2-small", "resnet18"
# Below these many photos a probe does as well as fine-tuning, or on a CPU saves hours.
_FEW_PHOTOS = {"cpu": 100_000, "mps": 10_000, "cuda": 2_000}


def choose_classifier(
    recipe: Recipe, start: RunContext[Recipe], train: Samples, device: torch.device
) -> tuple[Recipe, ModelRef]:
    side = typical_side(train.images)
    recipe = _choose_loss(recipe, start.given, train.is_multi_label)
    if recipe.model is None and recipe.weights in (None, "pretrained", "none"):
        recipe = _choose_from_nothing(recipe, start.given, side, len(train), device)
    # A checkpoint holds all weights, so those that the run began from need not still exist.
    weights = "none" if start.has_checkpoint else recipe.weights
    choice = ModelRef.of(recipe.model, weights, dry_run=recipe.dry_run)
    if segments(choice.architecture.name):
        raise InputError(f"'{choice.architecture.name}' draws masks, so its task is referring.")
    recipe = _choose_method(_choose_model(recipe, choice, train), start)
    return _choose_images(recipe, choice, side), choice


def workload_of(recipe: Recipe, model: nn.Module, source: ImageDataset) -> TaskDefaults:
    samples, size = len(source), resolved(recipe.image_size)
    is_small = size <= LARGEST_SMALL_IMAGE
    batch_size = (64 if is_small else 32) * (1 if samples < 20_000 else 2)
    if recipe.probe != "none":
        batch_size, epochs, rate = 64, 30, 1e-3
    elif recipe.weights != "none" and is_mae(resolved(recipe.model)):
        epochs, rate = (50 if samples < 20_000 else 20), 2e-3 if is_small else 5e-4
    elif recipe.weights == "none" and recipe.optimizer == "muon" and is_small:
        batch_size = 64 if samples < 10_000 else 256
        epochs, rate = max(8, min(30, 400_000 // samples)), 1.2e-2
    elif recipe.weights == "none":
        epochs = max(10, min(30, 500_000 // samples)) if is_small else 100
        rate = 3e-3 if is_small else 1e-3
    else:
        batch = recipe.batch_size or min(samples, batch_size)
        epochs = max(5, min(30, math.ceil(75 * batch / samples)))
        # Without BatchNorm to absorb them, large steps wreck pretrained features.
        rate = 1e-3 if any(isinstance(m, nn.BatchNorm2d) for m in model.modules()) else 1e-4
    return TaskDefaults(
        samples,
        # A power of two, because a prime could only be cut into micro-batches of one.
        min(samples if samples <= 16 else 2 ** int(math.log2(samples)), batch_size),
        epochs,
        rate,
        is_heavy=not is_small,
        needs_workers=source.is_costly,
        cpu_micro_batch=samples_that_fit(size),
    )


def _choose_loss(recipe: Recipe, given: Fields, is_multi_label: bool) -> Recipe:
    if not is_multi_label:
        return recipe
    if given.get("loss") == "ce" or recipe.balance == "sampling" or recipe.distill.teacher:
        raise InputError(
            "Cross-entropy, balanced sampling and distillation need one label for each image. "
            "With several, the loss is bce, and balance can be loss."
        )
    return prefer(recipe, {}, {"loss": "bce", "multi_label": True})


def _choose_from_nothing(
    recipe: Recipe, given: Fields, side: int, samples: int, device: torch.device
) -> Recipe:
    if side <= LARGEST_SMALL_IMAGE and recipe.weights != "pretrained" and recipe.probe == "none":
        # On the very smallest, Muon would take longer than the net itself.
        return fill(recipe, {"model": "whitened_cnn" if side >= 16 else "small_cnn"})
    if recipe.weights == "none":
        return fill(recipe, {"model": _FROM_SCRATCH})
    recipe = fill(recipe, {"model": _BACKBONE, "crop_ratio": 1.0})
    if samples >= _FEW_PHOTOS[device.type] or _asks_for_fine_tuning(recipe):
        return recipe
    return prefer(recipe, given, {"probe": "linear"})


def _asks_for_fine_tuning(recipe: Recipe) -> bool:
    """Whether a setting concerns the backbone's training, or would pass each image many times."""
    names = ("layer_decay", "lr_multipliers", "freeze", "train_only", "attention_only", "cosub")
    changed = recipe.model_dump(include={*names, "activation_checkpointing"}, exclude_defaults=True)
    is_sharded, drops = recipe.parallel.strategy == "fsdp", "drop" in str(recipe.model_args)
    return bool(changed) or is_sharded or drops or varies_images(recipe)


def _choose_model(recipe: Recipe, choice: ModelRef, train: Samples) -> Recipe:
    args = choice.card.backbone_args if choice.card else {}
    for name in ("img_size", "config"):  # These go from card to card.
        args.pop(name, None)
    if (
        choice.architecture.name == "whitened_cnn"
        and choice.file is None
        and recipe.weights in (None, "none")
    ):
        args["filters"] = 8 if all(map(_is_grey, spread_over(train.images))) else 16
    smooths = recipe.loss == "ce" and recipe.distill.alpha < 1 and recipe.probe == "none"
    return fill(
        recipe,
        {
            "model": choice.architecture.name,
            "model_args": args,
            "weights": choice.weights,
            "channels_last": choice.suits_channels_last,
            "label_smoothing": 0.1 if smooths else 0.0,
        },
    )


def _is_grey(photo: LazyImage) -> bool:
    try:
        pixels = photo.pixels(1)
    except UnreadableImage:
        return True
    return bool((pixels == pixels[..., :1]).all())


def _choose_method(recipe: Recipe, start: RunContext[Recipe]) -> Recipe:
    augment, given, model = recipe.augment, start.given, resolved(recipe.model)
    if recipe.probe != "none":
        if recipe.weights == "none" and "weights" not in given:
            raise InputError(
                "A probe needs a trained backbone. Name one with --model or --weights."
            )
        crops = augment.min_area or augment.shift or augment.interpolation
        return fill(recipe, {"augment.crop": None if crops else "none", "augment.flip": 0})
    if recipe.weights == "none":
        return _for_speed_run(recipe, given) if model == "whitened_cnn" else recipe
    if model == _BACKBONE:
        return prefer(recipe, given, {"layer_decay": 0.75})
    if not is_mae(model):
        return recipe
    # As its authors fine-tune it.
    method: Fields = {"layer_decay": 0.75}
    has_partners = recipe.micro_batch != 1 and recipe.batch_size != start.processes
    if has_partners and not given.keys() & {"mix.mixup", "mix.cutmix", "mix.cutmix_sides"}:
        method |= {"mix.mixup": 0.8, "mix.cutmix": 1.0}
    return prefer(fill(recipe, {"model_args": {"drop_path_rate": 0.1}}), given, method)


def _for_speed_run(recipe: Recipe, given: Fields) -> Recipe:
    needs_adam = recipe.amsgrad or recipe.parallel.strategy == "fsdp"
    if recipe.optimizer not in (None, "muon") or needs_adam:
        return recipe
    method: Fields = {"nesterov": True, "weight_decay": 0.1}
    if not any(name.startswith("schedule.") and "warmup" not in name for name in given):
        method["schedule.shape"] = "linear"
    return prefer(fill(recipe, {"optimizer": "muon", "momentum": 0.9}), given, method)


def _choose_images(recipe: Recipe, choice: ModelRef, side: int) -> Recipe:
    # A resumed run has them all, and a hub model's would take the network.
    is_settled = all(getattr(recipe, name) is not None for name in Preprocessing.model_fields)
    published = None if is_settled else choice.preprocessing()
    fields: Fields = to_fields(published or Preprocessing())
    is_small, name = side <= LARGEST_SMALL_IMAGE, choice.architecture.name
    if choice.card is None:
        if published is None:
            fields["image_size"] = min(side, LARGEST_SMALL_IMAGE if name in _SMALL_NETS else 224)
        elif is_small and not (choice.architecture.size_options(side) or name.startswith("hf:")):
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
        share = 16 if name == "whitened_cnn" else 14  # Its short runs have no time for more.
        return fill(recipe, {"augment.shift": max(1, resolved(recipe.image_size) // share)})
    if recipe.augment.crop == "resized":
        return fill(recipe, {"augment.min_area": 0.08 if recipe.weights == "none" else 0.35})
    return recipe
