from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import TINY


def settings(root: Path) -> dict:
    return TINY | {"data": write_points(root / "points", 30)}


def write_points(root: Path, count: int) -> Path:
    """Wide and tall images of several sizes, each with a bright square around its point."""
    root.mkdir(parents=True)
    rng, lines = np.random.default_rng(0), ["image,x,y"]
    for number in range(count):
        width, height = rng.integers(24, 48, 2)
        x, y = rng.integers(4, (width - 4, height - 4))
        pixels = rng.integers(60, size=(height, width, 3), dtype=np.uint8)
        pixels[y - 3 : y + 3, x - 3 : x + 3] = 255
        Image.fromarray(pixels).save(root / f"{number}.png")
        lines.append(f"{number}.png,{x},{y}")
    (root / "points.csv").write_text("\n".join(lines))
    return root / "points.csv"
