"""A frozen model whose answers the student learns from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.config.labels import DistillConfig
from foveal.config.options import ModelOptions
from foveal.config.recipe import Recipe
from foveal.data.config import Preprocessing
from foveal.errors import InputError, listing
from foveal.files import to_json
from foveal.inference.load import load_predictor
from foveal.inference.predictor import LoadedModel
from foveal.model_folder import find_model_folder, read_config
from foveal.models.architectures import find_architecture
from foveal.models.ref import UntrustedModel
from foveal.registry import import_named
from foveal.spec import TaskSpec


class Teacher(nn.Module, ABC):
    """Takes the student's normalised images. Each task puts the answers in its student's terms.

    Args:
        names: The teacher's outputs, if they are not called as it stores them.
    """

    columns: Tensor
    """The teacher's output for each of the student's."""
    gain: Tensor
    offset: Tensor

    def __init__(
        self,
        teacher: LoadedModel,
        student: Preprocessing,
        classes: Sequence[str],
        config: DistillConfig,
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        own = teacher.preprocessing
        _require_same_decoding(own, student)
        self.model, self.config = teacher.module.eval().requires_grad_(False), config
        self.shape = own.shape
        self.filter = "bilinear" if own.interpolation == "bilinear" else "bicubic"
        mean, std, students_mean, students_std = torch.tensor(
            [own.mean, own.std, student.mean, student.std]
        )[:, :, None, None]
        self.register_buffer("columns", _columns(names or teacher.classes, classes))
        self.register_buffer("gain", students_std / std)
        self.register_buffer("offset", (students_mean - mean) / std)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape:
            images = functional.interpolate(images, self.shape, mode=self.filter, antialias=True)
        return self.answer(self.model(images * self.gain + self.offset))

    @abstractmethod
    def answer(self, output: Any) -> Tensor:
        """The student's targets, from the output of the teacher's model."""

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Of rows of logits: Hinton et al. (2015), and DeiT's two forms (Touvron et al., 2021)."""
        kind, temperature = self.config.kind, self.config.temperature
        if kind == "hard":
            return functional.cross_entropy(student, teacher.argmax(1))
        ours, theirs = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
        divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        return temperature**2 * divergence / (student.shape[1] if kind == "soft" else 1)

    def blend(self, parts: Mapping[str, Tensor], from_teacher: Tensor) -> dict[str, Tensor]:
        """Weigh the labels' "loss" against the teacher's, and keep both for the log."""
        loss = parts["loss"].float().lerp(from_teacher, self.config.alpha)
        return {**parts, "loss": loss, "from_labels": parts["loss"], "from_teacher": from_teacher}


def with_unlabelled(
    images: Tensor, batch: Mapping[str, Any], normalize: Callable[[Tensor], Tensor]
) -> Tensor:
    """The batch's prepared images, followed by its unlabelled ones if it has any."""
    return torch.cat([images, normalize(batch["unlabelled"])]) if "unlabelled" in batch else images


def load_teacher(recipe: Recipe, spec: TaskSpec) -> LoadedModel | None:
    """None without a teacher, or if a dry run would have to download it."""
    config, dry_run = recipe.distill, recipe.dry_run
    if config.teacher is None or (dry_run and _is_on_the_hub(config.teacher, config.weights)):
        return None
    try:
        # A task of the user's own is imported only by the name that the recipe gives it.
        folder = find_model_folder(Path(config.weights or config.teacher).expanduser())
        task = recipe.task if folder and read_config(folder).get("task") == spec.name else None
        options = ModelOptions(task=task, weights=config.weights, model_args=config.model_args)
        teacher = load_predictor(config.teacher, options)
    except InputError as error:
        cure = " For a teacher, name it as distill.teacher and the folder as distill.weights."
        raise InputError(
            f"The teacher: {error}{cure * isinstance(error, UntrustedModel)}"
        ) from error
    if not issubclass(import_named(spec.predictor), type(teacher)):
        raise InputError(
            f"The teacher {config.teacher} is a model for {teacher.spec.title}, not {spec.title}."
        )
    return teacher.model


def teacher_digest(teacher: LoadedModel) -> str:
    digest = hashlib.sha256(to_json([teacher.classes, teacher.preprocessing.model_dump()]).encode())
    for tensor in teacher.module.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _columns(known: Sequence[str], wanted: Sequence[str]) -> Tensor:
    column = {name: index for index, name in enumerate(known)}
    if unknown := [name for name in wanted if name not in column]:
        raise InputError(
            f"The teacher does not know the classes {listing(unknown)}; its own are "
            f"{listing(column)}. Fine-tune it on this data first."
        )
    return torch.tensor([column[name] for name in wanted])


def _require_same_decoding(teacher: Preprocessing, student: Preprocessing) -> None:
    for name, own in teacher.decoding:
        if own is not None and getattr(student, name) not in (own, None):
            raise InputError(
                f"The teacher is shown the student's images, so {name} must be the teacher's: "
                f"{listing(map(str, own))}."
            )


def _is_on_the_hub(name: str, weights: str | None) -> bool:
    if (weights or name).startswith("hf:"):
        return True
    is_name = weights is None and "/" not in name and not Path(name).exists()
    return (is_name or weights == "pretrained") and find_architecture(name).has_pretrained
