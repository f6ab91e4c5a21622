"""CGFormer (Tang et al., 2023): an image and a sentence in, a mask out."""

from foveal.models.cgformer.model import CGFormer

__all__ = ["CGFormer"]
