"""Resolves `--model` and `--weights` to an architecture and a weights file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from foveal.data.config import ImageSize, Preprocessing
from foveal.errors import InputError, first_line
from foveal.heads import main_output
from foveal.model_folder import WEIGHTS, find_model_folder
from foveal.models.architectures import Architecture, find_architecture, is_users_own
from foveal.models.blank import trial_images
from foveal.models.config import ModelConfig
from foveal.models.hub import download_config, is_cached
from foveal.models.stand_ins import find_stand_in
from foveal.models.variants import VARIANTS
from foveal.models.weight_files import (
    WeightFile,
    describe_folder,
    find_weights,
    read_tensors,
    refuse_key,
)
from foveal.settings import resolved

NAMED_WEIGHTS = ("pretrained", "none")


class UnnamedModel(InputError):
    """Weights do not say which architecture they are for."""


class UntrustedModel(InputError):
    """A model folder names the user's own architecture, which opening it must not import."""


def is_autoencoder(architecture: str) -> bool:
    return architecture in VARIANTS and VARIANTS[architecture].family == "mae.build"


def is_model_folder(model: str) -> bool:
    path = Path(model).expanduser()
    return path.is_dir() and find_model_folder(path) is not None


def locate_model(model: str | None, weights: str | None) -> dict[str, str]:
    """The two fields, with a folder given as the model moved to the weights, and paths absolute."""
    if model is not None and is_model_folder(model):
        if weights is not None:
            raise InputError(f"{model} has its own weights. With --weights, name an architecture.")
        model, weights = None, model
    if weights is not None and weights not in NAMED_WEIGHTS and not weights.startswith("hf:"):
        weights = str(Path(weights).expanduser().resolve())
    return {name: value for name, value in (("model", model), ("weights", weights)) if value}


def locate_if_path(name: Any) -> Any:
    is_path = isinstance(name, str) and (is_model_folder(name) or Path(name).expanduser().is_file())
    return str(Path(name).expanduser().resolve()) if is_path else name


@dataclass(frozen=True)
class ModelRef:
    architecture: Architecture
    weights: str
    file: WeightFile | None
    weights_key: str | None = None

    @classmethod
    def of(
        cls,
        model: str | None,
        weights: str | None,
        fallback: str | None = None,
        dry_run: bool = False,
        weights_key: str | None = None,
        may_stand_in: bool = False,
    ) -> Self:
        """A dry run downloads no weights, so its `file` may have a card and no tensors.

        With `may_stand_in`, a stored model's architecture may be one that can only predict.
        """
        if weights is None or weights in NAMED_WEIGHTS:
            file = None
        elif dry_run and weights.startswith("hf:") and not is_cached(weights.removeprefix("hf:")):
            file = _without_tensors(weights)
        else:
            file = find_weights(weights, weights_key)
        if model is None and file is not None:
            if may_stand_in and file.card and (stand_in := find_stand_in(file.card)):
                return cls(stand_in, resolved(weights), file)
            model = _stored_architecture(file)
        architecture = find_architecture(model or fallback or "")
        weights = weights or NAMED_WEIGHTS[not architecture.has_pretrained]
        ref = cls(architecture, weights, file, weights_key)
        if ref.source in (None, "none"):
            refuse_key(weights_key)
        return ref

    def fetched(self) -> Self:
        """With foveal's published weights downloaded, to be loaded like any other file."""
        location = self.architecture.weights_location
        if self.weights != "pretrained" or location is None:
            return self
        return replace(self, weights=location, file=find_weights(location, self.weights_key))

    @property
    def card(self) -> ModelConfig | None:
        return self.file.card if self.file else None

    @property
    def file_to_load(self) -> WeightFile | None:
        """The file, unless a dry run has left it on the hub."""
        return self.file if self.file and self.file.path.is_file() else None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return read_tensors(resolved(self.file).path, self.weights_key)

    @property
    def source(self) -> str | None:
        """Where the weights come from, with `pretrained` spelt out."""
        return self.architecture.weights_location if self.weights == "pretrained" else self.weights

    def preprocessing(self) -> Preprocessing | None:
        return self.card.preprocessing if self.card else self.architecture.preprocessing()

    def stored_args(self) -> dict[str, Any]:
        return dict(self.card.model_args) if self.card else {}

    @property
    def suits_channels_last(self) -> bool:
        """A user's own model may call `view` on its feature maps."""
        return not is_users_own(self.architecture.name)


def _without_tensors(weights: str) -> WeightFile:
    """What the repository's config.json says of weights that stay on the hub."""
    folder = download_config(weights.removeprefix("hf:"))
    if folder is None:
        return WeightFile(Path(weights), None)
    return WeightFile(folder / WEIGHTS, describe_folder(folder))


def _stored_architecture(file: WeightFile) -> str:
    if file.card is None:
        raise UnnamedModel(f"{file.path} does not say which model it is for. Name it with --model.")
    if is_users_own(file.card.architecture):
        raise UntrustedModel(
            f"{file.path.parent} is a model of your own, and opening a folder never runs code. "
            f"If you trust that code, name it again: --model {file.card.architecture}"
        )
    return file.card.architecture


def use_channels_last(model: nn.Module) -> None:
    """Module.to would refuse a model that has a weight of five dimensions."""
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)


@contextmanager
def blaming_size(name: str, image_size: ImageSize) -> Iterator[None]:
    """Turns the failure of a trial pass into an InputError."""
    try:
        yield
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"'{name}' cannot take images of {image_size} pixels: {first_line(error)}\n"
            "Choose another size. timm's ViTs take several with --model-args dynamic_img_size=true."
        ) from error


@torch.no_grad()
def count_outputs(model: nn.Module, name: str, image_size: ImageSize) -> int:
    """Try the model, so that a size that it cannot take is refused before a run is made."""
    with blaming_size(name, image_size):
        logits = main_output(model.eval()(trial_images(model, image_size)))
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise InputError(f"'{name}' must return logits of shape (batch, classes).")
    return logits.shape[1]
