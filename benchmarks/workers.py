"""The processes that a short run starts, and its time, against a bare loop with DataLoaders.

Each side trains a tiny model on the same Dataset of JPEGs with two workers, and validates after
every epoch. The bare loop runs with DataLoader's defaults and with persistent workers. Workers are
forked, as on Linux, and then spawned, as on macOS and Windows. Times are medians of interleaved
rounds, and include starting and ending the workers.
"""

import io
import logging
import multiprocessing
import statistics
import tempfile
import time
from functools import partial
from multiprocessing.process import BaseProcess
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import foveal

WORKERS, BATCH, EPOCHS = 2, 32, 4
ROUNDS = {"fork": 5, "spawn": 2}


class Photos(Dataset):
    def __init__(self, count, jpeg):
        self.count, self.jpeg = count, jpeg

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pixels = np.array(Image.open(io.BytesIO(self.jpeg)).resize((32, 32)))
        return torch.from_numpy(pixels).flatten() / 255, index % 2


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def bare(model, train, val, persistent):
    options = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": persistent}
    train, val = DataLoader(train, shuffle=True, **options), DataLoader(val, **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(EPOCHS):
        for batch in train:
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            sum(loss_of(model, batch) for batch in val)


def with_foveal(model, train, val):
    class Classify(foveal.Task):
        def loss(self, model, batch):
            return loss_of(model, batch)

    settings = {"batch_size": BATCH, "workers": WORKERS, "epochs": EPOCHS, "device": "cpu"}
    with tempfile.TemporaryDirectory() as out:
        foveal.Trainer(model, Classify(), train, val, out=out, **settings).fit()


def compare(method, loops, train, val):
    multiprocessing.set_start_method(method, force=True)
    times, starts = {name: [] for name in loops}, {}
    for _ in range(ROUNDS[method]):
        for name, loop in loops.items():
            with mock.patch.object(
                BaseProcess, "start", autospec=True, side_effect=BaseProcess.start
            ) as start:
                started = time.perf_counter()
                loop(nn.Linear(3 * 32 * 32, 2), train, val)
                times[name].append(time.perf_counter() - started)
            starts[name] = start.call_count
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    for name, taken in medians.items():
        ratio = taken / medians["persistent DataLoaders"]
        print(f"{method}, {name}: {starts[name]} starts, {taken:.2f} s, {ratio:.2f}", flush=True)


if __name__ == "__main__":
    from sklearn.datasets import load_sample_image

    torch.set_num_threads(1)
    logging.getLogger("foveal").setLevel(logging.ERROR)
    Image.fromarray(load_sample_image("china.jpg")).resize((160, 120)).save(
        jpeg := io.BytesIO(), "JPEG"
    )
    loops = {
        "default DataLoaders": partial(bare, persistent=False),
        "persistent DataLoaders": partial(bare, persistent=True),
        "foveal": with_foveal,
    }
    for method in ROUNDS:
        if method in multiprocessing.get_all_start_methods():
            compare(method, loops, Photos(256, jpeg.getvalue()), Photos(128, jpeg.getvalue()))
