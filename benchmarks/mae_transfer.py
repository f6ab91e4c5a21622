"""Does pre-training without labels help a model that has only 1,000 of them?

All arms train the same model for the same steps over the same grid of rates. Fine-tuning brings
mixing and drop path with it, so training from scratch is tried with and without them. The rate is
chosen with the first seed on images cut from the training set, and the test set only scores.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path

from fashion import DEBIAN_FOLDER, cut

import foveal

RATES = (1e-3, 3e-3, 1e-2)
SEEDS = (0, 1, 2)
LABELS = 1000
STEPS = 300


def compare(data: Path, scratch: Path) -> None:
    val = cut(data, scratch / "val", slice(58_000, None))
    many = cut(data, scratch / "many", slice(58_000))
    pretrained = foveal.train("mae-small", data=many, val_data=val, out=scratch / "pretrained")
    print(f"pre-training loss {pretrained.metrics['loss']:.4f}", flush=True)

    shared = {"data": cut(data, scratch / "few", slice(LABELS)), "val_data": val, "steps": STEPS}
    shared |= {"eval_every": STEPS, "augment": {"flip": 0.5}}
    encoder = {k: v for k, v in pretrained.settings["model_args"].items() if "decoder" not in k}
    fresh = {"model": "mae_tiny", "model_args": encoder, "image_size": 28}
    regularised = {
        "model_args": encoder | {"drop_path_rate": 0.1},
        "mix": {"mixup": 0.8, "cutmix": 1.0},
    }
    arms = {
        "pre-trained": {"weights": pretrained.path},
        "from scratch": fresh,
        "from scratch, regularised": fresh | regularised,
    }
    for arm, settings in arms.items():

        def train(lr: float, seed: int, arm=arm, settings=settings):
            return foveal.train(
                **shared, **settings, lr=lr, seed=seed, out=scratch / f"{arm}-{lr}-{seed}"
            )

        grid = {lr: train(lr, SEEDS[0]) for lr in RATES}
        lr = max(grid, key=lambda lr: grid[lr].metrics["top1"])
        runs = [grid[lr], *(train(lr, seed) for seed in SEEDS[1:])]
        scores = [foveal.load(run).evaluate(data)["top1"] for run in runs]
        tried = {lr: run.metrics["top1"] for lr, run in grid.items()}
        mean, spread = statistics.mean(scores), statistics.stdev(scores)
        print(f"{arm:27}{mean:.2f} ± {spread:.2f}  {scores} at {lr} of {tried}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=DEBIAN_FOLDER)
    parser.add_argument(
        "--keep", type=Path, help="a folder to keep the runs in, and to resume from"
    )
    options = parser.parse_args()
    logging.getLogger("foveal").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        compare(options.data, options.keep or Path(folder))
