"""The peak memory of predicting a mask of 8,000 x 8,000 pixels in tiles. Needs Linux or macOS.

    python benchmarks/large_image.py RUN IMAGE

The image is repeated to that size.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scaling import measure

SIDES = (1000, 8000)

if __name__ == "__main__":
    run, pixels = sys.argv[1], np.asarray(Image.open(sys.argv[2]).convert("RGB"))
    for side in SIDES:
        with tempfile.TemporaryDirectory() as scratch:
            repeats = (-(-side // len(pixels)), -(-side // pixels.shape[1]), 1)
            path = Path(scratch, "large.jpg")
            Image.fromarray(np.tile(pixels, repeats)[:side, :side]).save(path)
            flags = ("--out", Path(scratch, "masks"), "--segmentation.tiles")
            seconds, peak = measure("-m", "foveal", "predict", run, path, *flags)
            print(f"{side:,} x {side:,}: {peak:.0f} MB in {seconds:.0f} s")
