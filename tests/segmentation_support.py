"""Tiny images whose colours say which class each pixel has."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = np.array([(40, 40, 40), (220, 60, 50), (50, 90, 220)])
TINY = {"model": "test_resnet", "weights": "none", "image_size": 64, "device": "cpu", "workers": 0}


def scene(seed, size=(80, 48)):
    """A red disc and a blue box on grey, and their mask."""
    rng, (width, height) = np.random.default_rng(seed), size
    rows, columns = np.mgrid[:height, :width]
    mask, reach = np.zeros((height, width), np.uint8), min(size) // 4
    (x, y), (left, top) = rng.integers(reach, (width - reach, height - reach), (2, 2))
    mask[top : top + reach, left : left + 2 * reach] = 2
    mask[np.hypot(columns - x, rows - y) < 0.8 * reach] = 1
    return (COLOURS[mask] + rng.integers(-20, 20, (height, width, 3))).astype(np.uint8), mask


def write_scenes(root, train=8, val=3, sizes=((80, 48),)):
    for split, seeds in {"train": range(train), "val": range(100, 100 + val)}.items():
        for seed in seeds:
            pair = scene(seed, sizes[seed % len(sizes)])
            for folder, pixels in zip(("images", "masks"), pair, strict=True):
                (path := Path(root, split, folder, f"{seed}.png")).parent.mkdir(0o777, True, True)
                Image.fromarray(pixels).save(path)
    return root
