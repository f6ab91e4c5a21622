"""Augmentation that changes what an image looks like: timm's policies, ThreeAugment, jitter."""

import random
import re
from collections.abc import Callable

from PIL import Image, ImageFilter, ImageOps

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.geometry import resampling
from foveal.errors import InputError

Transform = Callable[[Image.Image], Image.Image]


def build_distortions(augment: AugmentConfig, preprocessing: Preprocessing) -> list[Transform]:
    """They draw from the global generators, so seed those before each image."""
    transforms: list[Transform] = []
    if augment.policy == "three":
        transforms.append(three_augment)
    elif augment.policy != "none":
        transforms.append(_timm_policy(augment, preprocessing))
    if augment.color_jitter:
        from torchvision.transforms import ColorJitter

        transforms.append(ColorJitter(*[augment.color_jitter] * 3))
    return transforms


def three_augment(image: Image.Image) -> Image.Image:
    """Grey, solarised or blurred, with equal odds (Touvron et al., DeiT III, 2022)."""
    match random.randrange(3):
        case 0:
            return image.convert("L").convert("RGB")
        case 1:
            return ImageOps.solarize(image)
        case _:
            return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def _timm_policy(augment: AugmentConfig, preprocessing: Preprocessing) -> Transform:
    from timm.data import auto_augment_transform, rand_augment_transform

    hints = {
        "translate_const": int(0.45 * preprocessing.image_size),
        "img_mean": tuple(min(255, round(255 * mean)) for mean in preprocessing.mean),
        "interpolation": resampling(augment.interpolation or preprocessing.interpolation),
    }
    family, *options = augment.policy.split("-")
    build = rand_augment_transform if family == "rand" else auto_augment_transform
    try:
        # timm passes over an option that it does not know.
        if not all(
            re.fullmatch(r"t(weights|3a|3aw)|(?!n0)[a-z]+\d[\d.]*", option) for option in options
        ):
            raise ValueError(augment.policy)
        transform: Transform = build(augment.policy, hints)
    except (AssertionError, ValueError) as error:
        raise InputError(
            f"There is no policy '{augment.policy}'. Give none, three, or one of timm's strings, "
            "such as rand-m9-mstd0.5-inc1 or original."
        ) from error
    return transform
