"""The small-images preset on Fashion-MNIST, against plain timm recipes given the same time.

    python benchmarks/small_images.py [FOLDER OF IDX FILES]

timm's candidates are compared on 6,000 of the training images, after an eighth of the time each.
The best then trains for the whole time. Its schedule runs on the clock, so that it ends on time.
All get the flips and the four views in evaluation that the preset chooses for this data.
"""

import math
import statistics
import sys
import tempfile
import time
from functools import partial

import timm
import timm.optim
import torch
from fashion import DEBIAN_FOLDER
from timing import DEVICE
from timm.optim import muon
from torch.nn import functional

import foveal
from foveal.data.reader import open_reader
from foveal.models.whitened_cnn import four_views
from foveal.registry import get_spec

ADAMW = partial(timm.optim.create_optimizer_v2, opt="adamw", weight_decay=0.05, fused=True)
MUON = partial(timm.optim.create_optimizer_v2, opt="muon", weight_decay=0.05)
SGD = partial(timm.optim.create_optimizer_v2, opt="nesterov", weight_decay=5e-4)


def resnet(name, **options):
    """With the stem that is usual for small images, as ImageNet's leaves too few pixels."""
    model = timm.create_model(name, num_classes=10, in_chans=1, **options)
    model.conv1 = torch.nn.Conv2d(1, model.bn1.num_features, 3, padding=1, bias=False)
    return model


def stock(name):
    return timm.create_model(name, num_classes=10, in_chans=1)


NARROW = partial(resnet, "resnet10t", channels=(32, 64, 128, 256))
CANDIDATES = {
    "resnet18, AdamW": (partial(stock, "resnet18"), partial(ADAMW, lr=3e-3)),
    "resnet18 with a small stem, AdamW": (partial(resnet, "resnet18"), partial(ADAMW, lr=3e-3)),
    "narrow resnet10t with a small stem, AdamW": (NARROW, partial(ADAMW, lr=5e-3)),
    "narrow resnet10t with a small stem, SGD": (NARROW, partial(SGD, lr=0.1)),
    "narrow resnet10t with a small stem, Muon": (NARROW, partial(MUON, lr=1e-2)),
}


def tensors(samples):
    images = torch.tensor(samples.images.pixels).permute(0, 3, 1, 2) / 255
    return ((images - 0.286) / 0.353).to(DEVICE), torch.tensor(samples.labels).to(DEVICE)


def plain_loop(candidate, seconds, train, scored):
    torch.manual_seed(0)
    build, optimize = CANDIDATES[candidate]
    model = build().to(DEVICE, memory_format=torch.channels_last)
    optimizer, (images, labels) = optimize(model), train
    peak, started = optimizer.param_groups[0]["lr"], time.perf_counter()
    shifts = (
        functional.pad(images, (1, 1, 1, 1), value=images.min()).unfold(2, 28, 1).unfold(3, 28, 1)
    )
    batches = (rows for _ in iter(int, 1) for rows in torch.randperm(len(labels)).split(128))
    while (done := (time.perf_counter() - started) / seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = peak * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        rows = next(batches)
        batch = shifts[rows, :, *torch.randint(3, (2, len(rows)))]
        logits = model(batch.where(torch.rand(len(rows), 1, 1, 1).to(DEVICE) < 0.5, batch.flip(3)))
        functional.cross_entropy(logits, labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        parts = (sum(map(model.eval(), four_views(part))) for part in scored[0].split(500))
        answers = torch.cat([part.argmax(1) for part in parts])
    return 100 * (answers == scored[1]).float().mean().item()


def preset(folder, seed, **fields):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        run = foveal.train("small-images", data=folder, seed=seed, out=out, log_every=500, **fields)
        seconds = time.perf_counter() - started
        accuracy = foveal.load(run).evaluate(folder, "test")["top1"]
    print(
        f"small-images, seed {seed} {fields or ''}: {accuracy:.2f}% in {seconds:.0f} s", flush=True
    )
    return accuracy, seconds


def best_of_timm(folder, seconds):
    if DEVICE == "cpu":  # As foveal does: many CPUs only emulate the bf16 that Muon asks for.
        exact = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
        muon.zeropower_via_newtonschulz = exact
    splits = open_reader(get_spec("classification"), {}).splits(folder)
    train, test = tensors(splits["train"]), tensors(splits["test"])
    most, rest = zip(*(tensor.split(54_000) for tensor in train), strict=True)
    scores = {}
    for candidate in CANDIDATES:
        scores[candidate] = plain_loop(candidate, seconds / 8, most, rest)
        print(f"{candidate}: {scores[candidate]:.2f}% on held-out images", flush=True)
    best = max(scores, key=scores.get)
    print(f"{best}: {plain_loop(best, seconds, train, test):.2f}% in {seconds:.0f} s")


if __name__ == "__main__":
    folder = sys.argv[1] if len(sys.argv) > 1 else str(DEBIAN_FOLDER)
    accuracies, times = zip(*(preset(folder, seed) for seed in range(3)), strict=True)
    print(f"mean {statistics.mean(accuracies):.2f} ± {statistics.stdev(accuracies):.2f}")
    preset(folder, 0, model_args={"compact": False}, augment={"flip": 0})
    best_of_timm(folder, statistics.median(times))
