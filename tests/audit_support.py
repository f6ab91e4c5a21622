"""Photo-like images, each unlike the others, and copies of them."""

from pathlib import Path

import numpy as np
from PIL import Image

TINTS = {"red": (190, 70, 70), "blue": (70, 70, 190), "green": (70, 190, 70)}


def blotches(seed, tint=(128, 128, 128), size=(72, 60)):
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.normal(0, spread, (side, side)).astype(np.float32))
        for side, spread in ((4, 30), (12, 14))
    ]
    grey = sum(np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) for layer in layers)
    return Image.fromarray((grey[..., None] + tint).clip(0, 255).astype(np.uint8))


def write_blotches(root, count, first=0, classes=("red", "blue")):
    for number, name in enumerate(classes):
        Path(root, name).mkdir(parents=True)
        for index in range(first, first + count):
            blotches([number, index], TINTS[name]).save(Path(root, name, f"{index}.png"))
    return Path(root)


def write_copy(source, target):
    """Cropped, resized and compressed."""
    Image.open(source).crop((3, 2, 70, 57)).resize((90, 70)).save(target, quality=70)
