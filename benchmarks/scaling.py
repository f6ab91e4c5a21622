"""How `check` and `predict` grow with the number of files. Needs Linux or macOS."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_images(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        (path := folder / f"class{number % 10}" / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(256, size=(48, 48, 3), dtype=np.uint8)).save(path)


def measure(*arguments):
    """The seconds and the peak megabytes of a process of its own."""
    started, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FOVEAL_CACHE"] = scratch
        few, many, run = (Path(scratch, name) for name in ("few", "many", "run"))
        write_images(few, 3_000)
        write_images(many, 30_000)
        measure(
            "-m", "foveal", "train", "--data", few, "--image-size", 16, "--steps", 1, "--out", run
        )
        for command in (["check"], ["predict", run, "--out", run / "answers.csv"]):
            name, *flags = command
            small, large = (
                measure("-m", "foveal", name, *flags[:1], data, *flags[1:]) for data in (few, many)
            )
            print(
                f"{name}, 3,000 and 30,000 files: {small[0]:.1f} and {large[0]:.1f} s, "
                f"{large[0] / small[0]:.1f}x; {small[1]:.0f} and {large[1]:.0f} MB",
                flush=True,
            )
