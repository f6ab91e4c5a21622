"""Builds any model by name, and loads weights into it."""

import os
from typing import Any

from torch import Tensor, nn

from foveal.models.architectures import find_architecture
from foveal.models.recognise import recognise
from foveal.models.weight_files import find_weights, read_backbone
from foveal.models.weights import Head, StateDictMismatch, load_weights


def create_model(
    name: str,
    weights: str | os.PathLike[str] | None = None,
    num_classes: int | None = None,
    **overrides: Any,
) -> nn.Module:
    """Builds a model as a plain nn.Module.

    Args:
        name: One of foveal's models, any timm name, or "package.module:factory".
        weights: None, "pretrained", a file, a folder or "hf:ORG/NAME".
        num_classes: The size of the head. A stored head of another size is replaced.
        **overrides: Arguments of the architecture, such as `img_size` or `depth`.
    """
    options = overrides if num_classes is None else {**overrides, "num_classes": num_classes}
    architecture = find_architecture(name)
    if weights in (None, "none"):
        return architecture.build(options)
    if weights == "pretrained" and architecture.weights_location is None:
        return architecture.build(options, pretrained=True)
    location = architecture.weights_location if weights == "pretrained" else weights
    file = find_weights(str(location))
    if (config := file.card) is not None and config.architecture == name:
        if config.classes or num_classes is not None:
            options = {**config.backbone_args, "num_classes": len(config.classes), **options}
        else:
            options = config.model_args | options
    model = architecture.build(options, pretrained=weights == "pretrained")
    load_into(model, name, read_backbone(file), str(location))
    return model


def load_into(
    model: nn.Module, name: str, stored: dict[str, Tensor], origin: str, head: Head = "if it fits"
) -> bool:
    """Calls `load_weights`. On a mismatch, the error names the variant that would fit."""
    try:
        return load_weights(model, stored, origin, head)
    except StateDictMismatch as error:
        variant = recognise(stored, name)
        if variant is None:
            raise StateDictMismatch(f"{error} Name the model that it was trained as.") from None
        hint = "without other arguments" if variant == name else f"not '{name}'"
        raise StateDictMismatch(f"{error} It looks like '{variant}', {hint}.") from None
