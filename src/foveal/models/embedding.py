"""One vector for each image, from any model."""

from inspect import ismethod

from torch import Tensor, nn

from foveal.heads import head_layers


def embed(model: nn.Module, images: Tensor) -> Tensor:
    """Returns the input of the model's head. A model with no head may define `embed`."""
    heads = head_layers(model)
    if not heads and ismethod(own := getattr(model, "embed", None)):
        return own(images)  # type: ignore[no-any-return]
    seen: list[Tensor] = []
    head = heads[0] if heads else nn.Identity()
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        output: Tensor = model(images)
    features = seen[0] if seen else output
    # A few heads are convolutions that come before the pooling.
    return features.flatten(2).mean(2) if features.ndim > 2 else features
