"""Does a small student gain from a teacher when it has few labels?

Both arms get the same images, steps, augmentation and grid of rates. Each run's rate is chosen on
images cut from the training set, and the test set only scores the result.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path

from fashion import DEBIAN_FOLDER, cut

import foveal

RATES = (0.003, 0.01, 0.03)
SEEDS = (0, 1, 2)
LABELS = 500
STEPS = 400


def compare(data: Path, scratch: Path) -> None:
    shared = {
        "model": "small_cnn",
        "val_data": cut(data, scratch / "val", slice(58_000, None)),
        "augment": {"flip": 0.5},
    }
    many = cut(data, scratch / "many", slice(58_000))
    few = cut(data, scratch / "few", slice(LABELS))
    teacher = foveal.train(
        data=many, model_args={"width": 16}, epochs=2, lr=0.01, out=scratch / "teacher", **shared
    )
    print(f"teacher    {foveal.load(teacher).evaluate(data)['top1']:.2f}")

    student = {
        "data": few,
        "model_args": {"width": 8},
        "steps": STEPS,
        "eval_every": STEPS,
        **shared,
    }
    arms = {
        "alone": {},
        "distilled": {"distill": {"teacher": teacher.path, "temperature": 2, "alpha": 0.9}},
    }
    for arm, settings in arms.items():
        scores, rates = [], []
        for seed in SEEDS:
            runs = [
                foveal.train(
                    **student, **settings, lr=lr, seed=seed, out=scratch / f"{arm}-{seed}-{lr}"
                )
                for lr in RATES
            ]
            best = max(runs, key=lambda run: run.metrics["top1"])
            scores.append(foveal.load(best).evaluate(data)["top1"])
            rates.append(best.settings["lr"])
        mean, spread = statistics.mean(scores), statistics.stdev(scores)
        print(f"{arm:11}{mean:.2f} ± {spread:.2f}  {scores} at rates {rates}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=DEBIAN_FOLDER)
    logging.getLogger("foveal").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args().data, Path(folder))
