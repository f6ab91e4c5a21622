"""A frozen model whose answers the student learns from."""

import hashlib
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.config.labels import DistillConfig
from foveal.config.options import ModelOptions
from foveal.data.config import Preprocessing
from foveal.errors import InputError, listing
from foveal.files import to_json
from foveal.heads import main_output
from foveal.inference.load import load_predictor
from foveal.models.architectures import find_architecture
from foveal.models.ref import UntrustedModel
from foveal.tasks.classification.predict import LoadedClassifier


class Teacher(nn.Module):
    """Takes the student's normalised images, and answers in the student's class order."""

    columns: Tensor
    gain: Tensor
    offset: Tensor

    def __init__(
        self, model: nn.Module, own: Preprocessing, student: Preprocessing, columns: list[int]
    ) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self.shape = own.shape
        self.filter = "bilinear" if own.interpolation == "bilinear" else "bicubic"
        mean, std, students_mean, students_std = torch.tensor(
            [own.mean, own.std, student.mean, student.std]
        )[:, :, None, None]
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("gain", students_std / std)
        self.register_buffer("offset", (students_mean - mean) / std)

    @classmethod
    def of(
        cls, teacher: LoadedClassifier, student: Preprocessing, classes: tuple[str, ...]
    ) -> Self:
        column = {name: index for index, name in enumerate(teacher.classes_for(classes))}
        if unknown := [name for name in classes if name not in column]:
            raise InputError(
                f"The teacher does not know the classes {listing(unknown)}; its own are "
                f"{listing(column)}. Fine-tune it on this data first."
            )
        for name, own in teacher.preprocessing.decoding:
            if own is not None and getattr(student, name) not in (own, None):
                raise InputError(
                    f"The teacher is shown the student's images, so {name} must be the teacher's: "
                    f"{listing(map(str, own))}."
                )
        return cls(teacher.module, teacher.preprocessing, student, [column[n] for n in classes])

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape:
            images = functional.interpolate(images, self.shape, mode=self.filter, antialias=True)
        logits: Tensor = main_output(self.model(images * self.gain + self.offset))
        return logits.float().index_select(1, self.columns)


def load_teacher(config: DistillConfig, dry_run: bool) -> LoadedClassifier | None:
    """None without a teacher, or if a dry run would have to download it."""
    if config.teacher is None or (dry_run and _is_on_the_hub(config.teacher, config.weights)):
        return None
    options = ModelOptions(weights=config.weights, model_args=config.model_args)
    try:
        teacher = load_predictor(config.teacher, options).model
    except InputError as error:
        cure = " For a teacher, name it as distill.teacher and the folder as distill.weights."
        raise InputError(
            f"The teacher: {error}{cure * isinstance(error, UntrustedModel)}"
        ) from error
    if not isinstance(teacher, LoadedClassifier):
        raise InputError(f"The teacher {config.teacher} is not a classifier.")
    return teacher


def teacher_digest(teacher: LoadedClassifier) -> str:
    digest = hashlib.sha256(to_json([teacher.classes, teacher.preprocessing.model_dump()]).encode())
    for tensor in teacher.module.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_on_the_hub(name: str, weights: str | None) -> bool:
    if (weights or name).startswith("hf:"):
        return True
    is_name = weights is None and "/" not in name and not Path(name).exists()
    return (is_name or weights == "pretrained") and find_architecture(name).has_pretrained
