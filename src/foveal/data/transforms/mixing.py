"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), for a whole micro-batch at once."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.data.config import MixConfig
from foveal.data.transforms.erasing import inside


class Blend(NamedTuple):
    """Mixup's weight for the partner image, and CutMix's box (top, left, bottom, right)."""

    amount: float = 0.0
    box: tuple[int, int, int, int] = (0, 0, 0, 0)


def mix(images: Tensor, targets: Tensor, config: MixConfig) -> tuple[Tensor, Tensor]:
    """Mixes the batch with its reverse, so the middle image of an odd batch is unchanged."""
    count, _, height, width = images.shape
    draws = {"batch": 1, "pair": (count + 1) // 2, "element": count}[config.mode]
    blends = [draw_blend(config, height, width) for _ in range(draws)]
    if config.mode == "pair":
        blends += blends[: count // 2][::-1]
    return apply_blends(images, targets, blends)


def draw_blend(config: MixConfig, height: int, width: int) -> Blend:
    """Draws from NumPy's global generator, which the engine seeds for each micro-batch."""
    if np.random.rand() >= config.chance:
        return Blend()
    cuts = np.random.rand() < config.cutmix_chance if config.mixup and config.cuts else config.cuts
    if not cuts:
        return Blend(amount=1 - np.random.beta(config.mixup, config.mixup))
    if config.cutmix_sides:
        down, across = (
            int(side * np.random.uniform(*config.cutmix_sides)) for side in (height, width)
        )
        top, left = np.random.randint(height - down + 1), np.random.randint(width - across + 1)
    else:
        fraction = math.sqrt(1 - np.random.beta(config.cutmix, config.cutmix))
        down, across = int(height * fraction), int(width * fraction)
        top, left = np.random.randint(height) - down // 2, np.random.randint(width) - across // 2
    return Blend(
        box=(max(top, 0), max(left, 0), min(top + down, height), min(left + across, width))
    )


def apply_blends(images: Tensor, targets: Tensor, blends: list[Blend]) -> tuple[Tensor, Tensor]:
    if not any(blend.amount or any(blend.box) for blend in blends):
        return images, targets
    table = torch.tensor([(blend.amount, *blend.box) for blend in blends], dtype=torch.float32)
    table = table.to(images.device, non_blocking=images.is_cuda)
    amounts = table[:, 0, None, None, None] + inside(table[:, 1:], *images.shape[2:])
    return images.lerp(images.flip(0), amounts), targets.lerp(targets.flip(0), amounts.mean((2, 3)))
