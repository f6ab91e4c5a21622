"""One way to get any model."""

import os
from typing import Any

from torch import nn

from foveal.models.architectures import find_architecture
from foveal.models.weight_files import find_weights, read_tensors
from foveal.models.weights import load_weights


def create_model(
    name: str,
    weights: str | os.PathLike[str] | None = None,
    num_classes: int | None = None,
    **overrides: Any,
) -> nn.Module:
    """Build a plain module.

    Args:
        name: One of foveal's models, any timm name, or "package.module:factory".
        weights: None, "pretrained", a file, a folder or "hf:ORG/NAME".
        num_classes: The size of the head. A stored head of another size is replaced.
        **overrides: Arguments of the architecture, such as `img_size` or `depth`.
    """
    options = overrides if num_classes is None else {**overrides, "num_classes": num_classes}
    architecture = find_architecture(name)
    if weights in (None, "none", "pretrained"):
        return architecture.build(options, pretrained=weights == "pretrained")
    path, card = find_weights(str(weights))
    if card is not None and card.architecture == name:
        options = {**card.model_args, "num_classes": len(card.classes), **options}
    model = architecture.build(options)
    load_weights(model, read_tensors(path), str(weights))
    return model
