"""The masked autoencoder (He et al., 2022), in Facebook's form and in yjh0410's."""

from typing import Any

from torch import nn

from foveal.data.config import ImageSize
from foveal.models.mae.autoencoder import MaskedAutoencoder
from foveal.models.mae.classifier import MaeClassifier


def build(img_size: ImageSize = 224, decoder: bool = False, **options: Any) -> nn.Module:
    """Builds the encoder with a classifier, or with `decoder` the model for pre-training."""
    return (MaskedAutoencoder if decoder else MaeClassifier)(img_size=img_size, **options)
