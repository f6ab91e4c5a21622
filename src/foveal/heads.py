"""Which of a model's parameters are its head."""

from torch import nn


def head_keys(model: nn.Module) -> list[str]:
    """The classifier, which timm's models name; else the last linear layer."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = getattr(model, "get_classifier", lambda: linear[-1:])()
    layers = head if isinstance(head, list | tuple) else [head]
    members = {parameter for layer in layers for parameter in layer.parameters()}
    return [name for name, parameter in model.named_parameters() if parameter in members]
