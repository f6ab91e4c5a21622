"""The settings that say how masks are read."""

from foveal.settings import Settings


class MaskConfig(Settings):
    """Segmentation: how to read the masks."""

    ignore: tuple[str, ...] = ()
    """Values, colours such as #9B9B9B, or class names whose pixels are neither learnt nor scored."""
