"""The peak memory of a default run on 1,000 and on 10,000 images. Needs Linux or macOS."""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scaling import measure


def write_photos(folder, count):
    rng = np.random.default_rng(count)
    for number in range(count):
        (own := folder / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((96, 96)).save(own / f"{number}.jpg")


if __name__ == "__main__":
    found = {}
    for count in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FOVEAL_CACHE"] = scratch
            write_photos(data := Path(scratch, "data"), count)
            _, found[count] = measure(
                "-m", "foveal", "train", "--data", data, "--out", data.with_name("run")
            )
            stored = sum(path.stat().st_size for path in Path(scratch, "tokens").iterdir()) / 1e6
            print(f"{count:,} images: {found[count]:.0f} MB of memory, {stored:.0f} MB of tokens")
    print(f"{found[10_000] / found[1_000]:.2f}x")
