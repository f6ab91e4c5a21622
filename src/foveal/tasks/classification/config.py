"""The loss of a classifier."""

from foveal.settings import Settings, ShareBelowOne


class ClassificationConfig(Settings):
    """The loss."""

    label_smoothing: ShareBelowOne | None = None
    """The share of each target that is spread evenly over all classes."""
