"""The objective of masked pre-training."""

from pydantic import Field

from foveal.settings import Settings


class MaeConfig(Settings):
    """Masked pre-training, with task = mae."""

    mask_ratio: float = Field(default=0.75, gt=0, lt=1)
    """The share of each image's patches that is hidden."""

    normalize_targets: bool = False
    """Predict each patch with its own mean and spread taken out."""
