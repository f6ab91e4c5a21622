"""Augmentation that changes what an image looks like: timm's policies, ThreeAugment, jitter."""

import random
import re
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.decode import Pixels, as_image
from foveal.data.transforms.geometry import resampling
from foveal.errors import InputError

Transform = Callable[[Pixels], Pixels]


def build_distortions(augment: AugmentConfig, preprocessing: Preprocessing) -> list[Transform]:
    """Builds the policy and colour jitter. They use the global RNGs, so seed before each image."""
    transforms: list[Transform] = []
    if augment.policy == "three":
        transforms.append(partial(_on_pillow, three_augment))
    elif augment.policy != "none":
        transforms.append(_timm_policy(augment, preprocessing))
    if augment.color_jitter:
        from torchvision.transforms import ColorJitter

        transforms.append(partial(_on_pillow, ColorJitter(*[augment.color_jitter] * 3)))
    return transforms


def _on_pillow(
    change: Callable[..., Image.Image], pixels: Pixels, *args: Any, **options: Any
) -> Pixels:
    return np.asarray(change(as_image(pixels), *args, **options))


def three_augment(image: Image.Image) -> Image.Image:
    """Applies greyscale, solarisation or blur, with equal odds (Touvron et al., DeiT III, 2022)."""
    match random.randrange(3):
        case 0:
            return image.convert("L").convert("RGB")
        case 1:
            return ImageOps.solarize(image)
        case _:
            return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def _timm_policy(augment: AugmentConfig, preprocessing: Preprocessing) -> Transform:
    from timm.data import auto_augment_transform, rand_augment_transform

    from foveal.data.transforms.fast_ops import FILTERS, OPERATIONS

    name = augment.interpolation or preprocessing.interpolation  # Transforms have no Lanczos.
    hints = {
        "translate_const": int(0.45 * min(preprocessing.shape)),
        "img_mean": tuple(min(255, round(255 * mean)) for mean in preprocessing.mean),
        "interpolation": resampling("bicubic" if name == "lanczos" else name),
    }
    family, *options = augment.policy.split("-")
    build = rand_augment_transform if family == "rand" else auto_augment_transform
    try:
        # timm silently ignores an option that it does not know.
        if not all(
            re.fullmatch(r"t(weights|3a|3aw)|(?!n0)[a-z]+\d[\d.]*", option) for option in options
        ):
            raise ValueError(augment.policy)
        policy = build(augment.policy, hints)
    except (AssertionError, ValueError) as error:
        raise InputError(
            f"There is no policy '{augment.policy}'. Give none, three, or one of timm's strings, "
            "such as rand-m9-mstd0.5-inc1 or original."
        ) from error
    faster = OPERATIONS if hints["interpolation"] in FILTERS else {}
    # timm still makes every random draw. Only the pixel operations are replaced.
    for op in policy.ops if family == "rand" else chain.from_iterable(policy.policy):
        op.aug_fn = faster.get(op.aug_fn.__name__, partial(_on_pillow, op.aug_fn))
    return cast(Transform, policy)
