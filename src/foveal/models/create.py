"""Builds any model by name, and loads weights into it."""

import logging
import os
from typing import Any

from torch import Tensor, nn

from foveal.errors import as_path, require_type, wrong_type
from foveal.models.architectures import find_architecture
from foveal.models.recognise import recognise, variant_with_table
from foveal.models.weight_files import find_weights, read_backbone, refuse_key
from foveal.models.weights import Head, StateDictMismatch, load_weights, with_head_rows

log = logging.getLogger(__name__)


def create_model(
    name: str,
    weights: str | os.PathLike[str] | None = None,
    num_classes: int | None = None,
    *,
    weights_key: str | None = None,
    **overrides: Any,
) -> nn.Module:
    """Builds a model as a plain nn.Module.

    Args:
        name: One of foveal's models, any timm name, or "package.module:factory".
        weights: None, "pretrained", a file, a folder or "hf:ORG/NAME".
        num_classes: The size of the head. A stored head of another size is replaced.
        weights_key: The set to take from a checkpoint that holds several, such as "model_ema".
        **overrides: Arguments of the architecture, such as `img_size` or `depth`.
    """
    require_type("name", name, str, "a model's name, such as 'resnet18'")
    require_type("weights_key", weights_key, str | None, "the name of a set of weights")
    if weights is not None:
        weights = as_path("weights", weights, "'pretrained', a path or 'hf:ORG/NAME'")
    is_whole = hasattr(num_classes, "__index__") and not getattr(num_classes, "ndim", 0)
    if num_classes is not None and not is_whole:
        raise wrong_type("num_classes", num_classes, "a whole number")
    options = overrides if num_classes is None else {**overrides, "num_classes": num_classes}
    architecture = find_architecture(name)
    location = architecture.weights_location if weights == "pretrained" else weights
    if location in (None, "none"):
        refuse_key(weights_key)
        return architecture.build(options, pretrained=weights == "pretrained")
    file = find_weights(str(location), weights_key)
    if (config := file.card) is not None and config.architecture == name:
        if config.classes or num_classes is not None:
            options = {**config.backbone_args, "num_classes": len(config.classes), **options}
        else:
            options = config.model_args | options
    model = architecture.build(options, pretrained=weights == "pretrained")
    load_into(model, name, read_backbone(file), str(location))
    return model


def load_into(
    model: nn.Module,
    name: str,
    stored: dict[str, Tensor],
    origin: str,
    head: Head = "if it fits",
    rows: list[int] | None = None,
) -> bool:
    """Calls `load_weights`, with only `rows` of the head. Names a variant that would fit better."""
    try:
        chosen = stored if rows is None else with_head_rows(model, stored, origin, rows)
        has_head = load_weights(model, chosen, origin, head)
    except StateDictMismatch as error:
        variant = recognise(stored, name)
        if variant is None:
            raise StateDictMismatch(f"{error} Name the model that it was trained as.") from None
        hint = "without other arguments" if variant == name else f"not '{name}'"
        raise StateDictMismatch(f"{error} It looks like '{variant}', {hint}.") from None
    if sibling := variant_with_table(model, name, stored):
        log.warning(
            f"The position table of {origin} has the size of that of '{sibling}', and was resized "
            f"for '{name}'. If the weights are those of '{sibling}', only it gives their outputs."
        )
    return has_head
