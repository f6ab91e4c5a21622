"""What `foveal predict` on one image adds to importing torch, against an earlier commit.

Times whole processes, and checks that both commits give the same answer. Needs git, and the hub's
facebook/dinov2-small. The models train for a step or two, as their weights do not change the time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image

import foveal

# The last commit that opened every model with its library, and with the garbage collector on.
EARLIER = "4e4fa56"
REPOSITORY = Path(__file__).resolve().parent.parent
DINOV2 = {"model": "hf:facebook/dinov2-small", "probe": "fused"}
MODELS = {
    "dinov2": {"data": "classes", **DINOV2},
    "resnet18": {"data": "classes", "model": "resnet18", "weights": "none"},
    "small": {"data": "classes", "model": "whitened_cnn", "weights": "none", "image_size": 28},
    "masks": {"data": "masks", **DINOV2},
    "boxes": {"data": "boxes", **DINOV2},
    "convnext": {"data": "classes", "model": "convnext_atto", "weights": "none"},
}


def write_data():
    rng = np.random.default_rng(0)
    for number in range(10):
        image = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
        image, mask = image.resize((640, 480)), Image.new("L", (640, 480))
        mask.paste(1, (160, 120, 480, 360))
        for folder in (f"classes/{'ab'[number % 2]}", "masks/images", "boxes/images"):
            image.save(inside(folder) / f"{number}.jpg")
        mask.save(inside("masks/masks") / f"{number}.png")
        (inside("boxes/labels") / f"{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")


def inside(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder)


def train(name):
    fields = {"steps": 1, "batch_size": 4, "precision": "fp32", "workers": 0, "image_size": 224}
    fields |= MODELS[name]
    fields |= {"augment": {"crop": "none", "flip": 0}} if "probe" in fields else {}
    return foveal.train(**fields, out=f"runs/{name}").path


def timed(source, *arguments):
    """The seconds of a whole process, on the clock and on the CPU, and what it answered."""
    with tempfile.TemporaryDirectory() as folder:
        env, command = os.environ | {"PYTHONPATH": str(source)}, [sys.executable, *arguments]
        started, before = time.perf_counter(), sum(os.times()[2:4])
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True)
        seconds = time.perf_counter() - started, sum(os.times()[2:4]) - before
        return seconds, [done.stdout, *map(Path.read_bytes, sorted(Path(folder).rglob("*.png")))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS][:3])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()

    archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", EARLIER, "src"])
    subprocess.run(["tar", "-x"], input=archive, check=True)
    sources = {"earlier": Path("src").resolve(), "now": REPOSITORY / "src"}
    for source in sources.values():  # As pip does when it installs.
        subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    write_data()
    image = Path("classes/a/0.jpg").resolve()
    runs = {name: train(name).resolve() for name in options.models}

    print(f"{'':10}{'torch':>8}{'earlier':>9}{'now':>8}  added to torch", flush=True)
    for name, run in runs.items():
        commands = [(sources["now"], "-c", "import torch")]
        commands += [(each, "-m", "foveal", "predict", run, image) for each in sources.values()]
        # In turns, so that a slow spell of the machine falls on all three.
        rounds = [[timed(*command) for command in commands] for _ in range(options.repeats)]
        assert all(earlier[1] == now[1] for _, earlier, now in rounds), "The answers differ."
        torch, earlier, now = (
            statistics.median(seconds[options.cpu_time] for seconds, _ in column)
            for column in zip(*rounds, strict=True)
        )
        added = f"{earlier - torch:.2f} s -> {now - torch:.2f} s"
        share = (now - torch) / (earlier - torch)
        print(f"{name:10}{torch:8.2f}{earlier:9.2f}{now:8.2f}  {added}, {share:.0%}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["FOVEAL_CACHE"] = f"{scratch}/cache"
        main()
