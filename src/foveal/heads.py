"""Finds a model's output head."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def head_layers(model: nn.Module) -> list[nn.Module]:
    """Return timm's `get_classifier()`, or else the last linear layer."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = getattr(model, "get_classifier", lambda: linear[-1:])()
    return list(head) if isinstance(head, list | tuple) else [head]


def head_keys(model: nn.Module) -> list[str]:
    members = {parameter for layer in head_layers(model) for parameter in layer.parameters()}
    return [name for name, parameter in model.named_parameters() if parameter in members]


def main_output(output: Any) -> Any:
    """The logits of a model that returns more: the entry "logits", or else the first."""
    if isinstance(output, Mapping):
        return output["logits"] if "logits" in output else next(iter(output.values()))
    return output[0] if isinstance(output, list | tuple) else output
