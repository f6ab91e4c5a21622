"""Assembles a classifier's training loss: its class weights and its teacher."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from foveal.config.labels import DistillConfig, LabelConfig
from foveal.config.options import ModelOptions
from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.data.names import normal_name
from foveal.data.samples import Samples
from foveal.data.transforms.normalize import Normalizer
from foveal.errors import InputError, listing, suggestion
from foveal.files import to_json
from foveal.inference.load import LoadedModel, load_model
from foveal.settings import resolved
from foveal.tasks.classification.teacher import Teacher
from foveal.tasks.classification.training import ClassifierTraining, MultiLabelTraining


def open_teacher(config: DistillConfig) -> LoadedModel | None:
    if config.teacher is None:
        return None
    options = ModelOptions(weights=config.weights, model_args=config.model_args)
    try:
        return load_model(config.teacher, options)
    except InputError as error:
        own = " For a teacher, name it as distill.teacher and the folder as distill.weights."
        raise InputError(
            f"The teacher: {error}{own if 'name it again' in str(error) else ''}"
        ) from error


def teacher_fingerprint(teacher: LoadedModel) -> dict[str, Any]:
    digest = hashlib.sha256(to_json([teacher.classes, teacher.preprocessing.model_dump()]).encode())
    for tensor in teacher.module.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return {"digest": digest.hexdigest()}


def build_task(
    recipe: Recipe,
    model: nn.Module,
    train: Samples,
    opened: LoadedModel | None,
    device: torch.device,
) -> ClassifierTraining:
    config, preprocessing = recipe.part(LabelConfig), recipe.part(Preprocessing)
    if config.mix.is_on and recipe.micro_batch == 1:
        raise InputError("Mixing needs partners, so a micro_batch of 2 or more.")
    if config.cosub and not (recipe.train_mode and _draws_at_random(model, preprocessing)):
        raise InputError(
            "cosub has no effect, because two passes of this model are the same. Give it dropout "
            "or drop path, as in --model-args drop_path_rate=0.1, and leave train_mode on."
        )
    teacher = None
    if opened is not None:
        columns = _teachers_columns(opened, train.classes)
        teacher = Teacher(opened.module, opened.preprocessing, preprocessing, columns).to(device)
        if hasattr(model, "set_distilled_training"):
            model.set_distilled_training(True)  # type: ignore[operator]
    weights = _class_weights(config, train)
    return (MultiLabelTraining if train.is_multi_label else ClassifierTraining)(
        Normalizer(preprocessing, resolved(recipe.channels_last)),
        config,
        len(train.classes),
        None if weights is None else weights.to(device),
        teacher,
        recipe.augment.erase_fill,
    )


def _teachers_columns(teacher: LoadedModel, classes: tuple[str, ...]) -> list[int]:
    column = {name: index for index, name in enumerate(teacher.classes_for(classes))}
    if unknown := [name for name in classes if name not in column]:
        raise InputError(
            f"The teacher does not know the classes {listing(unknown)}; its own are "
            f"{listing(column)}. Fine-tune it on this data first."
        )
    return [column[name] for name in classes]


def _class_weights(config: LabelConfig, train: Samples) -> Tensor | None:
    if not config.class_weights and config.balance != "loss":
        return None
    counts = train.counts()
    weights = {
        name: len(train) / (len(counts) * max(1, count)) if config.balance == "loss" else 1.0
        for name, count in counts.items()
    }
    for name, weight in config.class_weights.items():
        if normal_name(name) not in weights:
            raise InputError(
                f"class_weights names no class with '{name}'.{suggestion(name, counts)}"
            )
        weights[normal_name(name)] *= weight
    if not any(weights.values()):
        raise InputError("class_weights gives every class a weight of 0, so nothing can be learnt.")
    return torch.tensor(list(weights.values()))


@torch.no_grad()
def _draws_at_random(model: nn.Module, preprocessing: Preprocessing) -> bool:
    scratch = {name: buffer.clone() for name, buffer in model.named_buffers()}
    before, size = torch.get_rng_state(), preprocessing.image_size
    torch.func.functional_call(model.train(), scratch, torch.zeros(2, 3, size, size))
    return not torch.equal(before, torch.get_rng_state())
