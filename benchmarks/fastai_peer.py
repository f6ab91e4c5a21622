"""fastai's `fine_tune` on DINOv2-small, with its two phases timed by the clock.

    python benchmarks/fastai_peer.py FOLDER SECONDS SIZE    # prints the validation score

The seconds count from the start of the process, and include the final evaluation.
"""

import sys
import time

STARTED = time.perf_counter()

from pathlib import Path  # noqa: E402

import pandas  # noqa: E402
from fastai.vision import all as fastai  # noqa: E402

MODEL = "vit_small_patch14_dinov2.lvd142m"


class ByTheClock(fastai.Callback):
    """Runs the learning-rate schedule, and ends the fit, by the time that has passed."""

    order = 0

    def __init__(self, seconds):
        self.start, self.seconds = time.perf_counter(), max(seconds, 1)

    def before_batch(self):
        self.learn.pct_train = min(1, (time.perf_counter() - self.start) / self.seconds)
        if self.learn.pct_train == 1:
            raise fastai.CancelFitException

    def before_validate(self):
        raise fastai.CancelValidException


def loaders(folder, size):
    options = {"item_tfms": fastai.Resize(size, "squish"), "bs": 32, "num_workers": 0}
    if (folder / "train").is_dir():
        return fastai.ImageDataLoaders.from_folder(folder, valid="val", **options), fastai.accuracy
    tables = (pandas.read_csv(folder / f"{s}.csv").assign(val=s == "val") for s in ("train", "val"))
    table, block = pandas.concat(tables, ignore_index=True), fastai.RegressionBlock
    data = fastai.ImageDataLoaders.from_df(table, folder, valid_col="val", y_block=block, **options)
    return data, fastai.mae


def main(folder, seconds, size):
    import torch
    from timing import DEVICE

    from foveal.training.auto import fast_precision

    fastai.set_seed(0)
    data, metric = loaders(folder, size)
    options = {}
    if metric is fastai.mae:  # As fastai's tutorials advise, a little wider than the targets.
        low, high = data.items.iloc[:, 1].agg(["min", "max"])
        options["y_range"] = low - 0.1 * (high - low), high + 0.1 * (high - low)
    learner = fastai.vision_learner(data, MODEL, metrics=metric, img_size=size, **options)
    # What foveal would choose here, so that neither side has the better hardware.
    is_mixed = fast_precision(torch.device(DEVICE), is_heavy=True) == "bf16"
    with torch.autocast(DEVICE, torch.bfloat16, is_mixed, cache_enabled=False):
        images, before = data.valid.one_batch()[0], time.perf_counter()
        with torch.no_grad():
            learner.model.to(images.device).eval()(images).sum().item()
        evaluating = (time.perf_counter() - before) * len(data.valid)
        left = seconds - (time.perf_counter() - STARTED) - evaluating
        with learner.no_bar(), learner.no_logging():
            learner.freeze()
            learner.fit_one_cycle(10**4, slice(2e-3), pct_start=0.99, cbs=ByTheClock(left / 3))
            learner.unfreeze()
            rates = slice(1e-5, 1e-3)
            learner.fit_one_cycle(10**4, rates, pct_start=0.3, div=5, cbs=ByTheClock(2 * left / 3))
            score = float(learner.validate()[1])
    print(100 * score if metric is fastai.accuracy else score)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
