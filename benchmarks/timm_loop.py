"""foveal against the loop of timm's train.py, with a ResNet-50 and a ViT-B, on one GPU.

Both read the same JPEGs with as many workers, and train with a resized crop, a flip, RandAugment,
erasing, label smoothing and fused AdamW, channels last, in bf16 (or fp16 before Ampere). The loop
is made of timm's own parts, with its prefetcher and pinned memory, and logs nothing.

Steps are timed once the workers' queues have had time to drain. Validation is timed with the saving
of the best weights, and without the start of workers. timm's is under autocast. foveal's is in
fp32, and also makes the report.
"""

import gc
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import timm
import timm.data
import torch
from loader import POLICY, source_photos, write_jpegs
from timing import DEVICE, IS_SMOKE, record
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import NativeScaler, accuracy

import foveal
from foveal.distributed import DistContext
from foveal.inference.resources import choose_workers
from foveal.training.auto import has_bf16

SIDE, UNTIMED_STEPS, STEPS, VAL_BATCHES = (32, 1, 3, 2) if IS_SMOKE else (224, 30, 90, 16)
MODELS = {
    "resnet50": {"layers": [1, 1, 1, 1]} if IS_SMOKE else {},
    "vit_base_patch16_224": {"depth": 1, "img_size": SIDE} if IS_SMOKE else {},
}
CLASSES = 4 if IS_SMOKE else 1000


class Clock(foveal.Hook):
    def __init__(self):
        self.marks = []

    def mark(self):
        torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def after(self, step):
        if step in (UNTIMED_STEPS, STEPS):
            self.mark()

    def on_step(self, progress):
        self.after(progress.step)

    def on_log(self, progress, metrics):
        if "val_loss" in metrics:
            self.mark()
            progress.stop()


def write_data(root, batch):
    """Links to a few files, which makes reading as quick as from a warm page cache."""
    write_jpegs(root / "originals", source_photos(), 4 if IS_SMOKE else 64, (500, 375), 100)
    originals = sorted(root.glob("originals/*/*"))
    for split, batches in (("train", STEPS), ("val", VAL_BATCHES)):
        for number in range(batches * batch):
            (folder := root / "data" / split / f"c{number % CLASSES}").mkdir(
                parents=True, exist_ok=True
            )
            os.link(originals[number % len(originals)], folder / f"{number}.jpg")
    return root / "data"


def with_timm(name, data, out, batch, workers, clock):
    device, scaler = torch.device(DEVICE), None
    if not has_bf16(device):
        scaler = NativeScaler(device=DEVICE)
    autocast = torch.autocast(DEVICE, torch.float16 if scaler else torch.bfloat16)
    model = timm.create_model(name, num_classes=CLASSES, **MODELS[name])
    model.to(device, memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-4, weight_decay=0.05, fused=True)
    criterion = LabelSmoothingCrossEntropy(0.1)

    def loader_of(split, **options):
        return timm.data.create_loader(
            timm.data.ImageDataset(str(data / split)),
            (3, SIDE, SIDE),
            batch,
            interpolation="bicubic",
            num_workers=workers,
            pin_memory=True,
            device=device,
            **options,
        )

    def batches(loader):
        return ((x.contiguous(memory_format=torch.channels_last), y) for x, y in loader)

    augment = {"auto_augment": POLICY, "re_prob": 0.25, "re_mode": "pixel"}
    training, validation = loader_of("train", is_training=True, **augment), loader_of("val")
    for _ in validation:  # Starts its workers, which persist: foveal's are running by then too.
        pass
    for step, (images, labels) in enumerate(batches(training), 1):
        with autocast:
            loss = criterion(model(images), labels)
        if scaler:
            scaler(loss, optimizer)
        else:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        clock.after(step)
    model.eval()
    with torch.no_grad(), autocast:
        for images, labels in batches(validation):
            accuracy(model(images), labels)[0].item()
    torch.save({key: value.cpu() for key, value in model.state_dict().items()}, out)
    clock.mark()


def with_foveal(name, data, out, batch, workers, clock):
    """The hook stops it before its last step, which a review of all the data would follow."""
    run = foveal.train(
        data=data,
        out=out,
        model=name,
        model_args=MODELS[name],
        weights="none",
        image_size=SIDE,
        channels_last=True,
        augment={"crop": "resized", "flip": 0.5, "policy": POLICY, "erase": 0.25},
        label_smoothing=0.1,
        optimizer="adamw",
        lr=1e-4,
        weight_decay=0.05,
        batch_size=batch,
        steps=STEPS + 1,
        eval_every=STEPS,
        workers=workers,
        hooks=[clock],
    )
    assert run.settings["micro_batch"] == batch, "It ran out of memory."
    assert run.metrics["count"] == VAL_BATCHES * batch


def compare(name, data, batch, workers):
    rates, validations = {}, {}
    for side, loop in (("timm", with_timm), ("foveal", with_foveal)):
        with tempfile.TemporaryDirectory() as scratch:
            loop(name, data, Path(scratch, "run"), batch, workers, clock := Clock())
        started, trained, validated = clock.marks
        rates[side] = batch * (STEPS - UNTIMED_STEPS) / (trained - started)
        validations[side] = validated - trained
        print(
            f"{name}, batch {batch}, {workers} workers, {side}: {rates[side]:,.0f} images/s; "
            f"{validations[side]:.1f} s to validate on {VAL_BATCHES * batch:,}",
            flush=True,
        )
        gc.collect()
        torch.cuda.empty_cache()
    print(f"{name}: {(speedup := rates['foveal'] / rates['timm']):.2f}x timm's training rate")
    figures = {"images_per_second": rates, "validation_seconds": validations, "speedup": speedup}
    record(name, batch=batch, workers=workers, **figures)


if __name__ == "__main__":
    if DEVICE != "cuda":
        sys.exit("This needs a CUDA device. `make test-gpu GPU_FLAGS=--pretend` tries its path.")
    logging.getLogger("foveal").setLevel(logging.ERROR)
    is_large = torch.cuda.get_device_properties(0).total_memory > 38 * 2**30
    batch = 2 if IS_SMOKE else 256 if is_large else 64
    workers = max(1, choose_workers(DistContext(torch.device(DEVICE))))
    with tempfile.TemporaryDirectory() as root:
        os.environ["FOVEAL_CACHE"] = str(Path(root, "cache"))
        data = write_data(Path(root), batch)
        for name in MODELS:
            compare(name, data, batch, workers)
