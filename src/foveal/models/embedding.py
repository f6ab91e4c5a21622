"""One vector for each image, from any model."""

from torch import Tensor, nn

from foveal.heads import head_layers
from foveal.models.mae.autoencoder import MaskedAutoencoder


def embed(model: nn.Module, images: Tensor) -> Tensor:
    """What a classifier's head sees, or what a pre-trained encoder gives."""
    if isinstance(model, MaskedAutoencoder):
        return model.embed(images)
    seen: list[Tensor] = []
    heads = head_layers(model) or [nn.Identity()]
    with heads[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        output: Tensor = model(images)
    features = seen[0] if seen else output
    # A few heads are convolutions that come before the pooling.
    return features.flatten(2).mean(2) if features.ndim > 2 else features
