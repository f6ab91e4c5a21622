from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import TINY


def write_shades(root: Path, count: int = 30) -> Path:
    """Images whose targets are how red they are, near a million, and how blue, near zero."""
    rng, lines = np.random.default_rng(0), ["image,mass,tilt"]
    root.mkdir(parents=True, exist_ok=True)
    for number, (red, blue) in enumerate(rng.random((count, 2))):
        pixels = rng.normal((40 + 170 * red, 120, 40 + 170 * blue), 8, (12, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{number:02}.png")
        lines.append(f"{number:02}.png,{1e6 + 500 * red:.1f},{0.01 * (blue - 0.5):.6f}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root


def settings(root: Path) -> dict:
    return TINY | {"data": write_shades(root / "shades")}
