"""The time of a training step in a bare PyTorch loop, in Lightning and in foveal.

All three train the same model with fused AdamW in one parameter group, on batches cut from
tensors in memory.
Lightning runs without logger, checkpoints or progress bar; foveal keeps its log and its guards.
Only the steps after a warm-up are timed, and the figures are medians of many short
interleaved rounds, each compared with the bare loop of its own round.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings

import lightning
import timm
import torch
from timing import DEVICE, IS_SMOKE, record
from torch import nn
from torch.utils.data import TensorDataset

import foveal


def tiny() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 10),
    )


def resnet18() -> nn.Module:
    return timm.create_model("resnet18", num_classes=10)


class Clock:
    """Times the steps that follow the first tenth."""

    def __init__(self, steps: int) -> None:
        self.first, self.last = max(2, steps // 10), steps
        self.marks: list[float] = []

    def after(self, step: int) -> None:
        if step in (self.first, self.last):
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())

    def milliseconds(self) -> float:
        return 1000 * (self.marks[1] - self.marks[0]) / (self.last - self.first)


def batches(data: TensorDataset, size: int, steps: int):
    for rows in torch.randint(len(data), (steps, size)):
        yield [tensor.index_select(0, rows) for tensor in data.tensors]


def loss_of(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def bare(model: nn.Module, data: TensorDataset, size: int, clock: Clock) -> None:
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), weight_decay=0, fused=True)
    for step, batch in enumerate(batches(data, size, clock.last), 1):
        loss_of(model, [tensor.to(DEVICE) for tensor in batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.after(step)


def with_lightning(model: nn.Module, data: TensorDataset, size: int, clock: Clock) -> None:
    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return loss_of(self.model, batch)

        def on_train_batch_end(self, _outputs, _batch, index):
            clock.after(index + 1)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), weight_decay=0, fused=True)

    module = Module()
    module.model = model
    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=1, max_steps=clock.last, logger=False, **quiet
    )
    trainer.fit(module, batches(data, size, clock.last))


def with_foveal(model: nn.Module, data: TensorDataset, size: int, clock: Clock) -> None:
    class Timed(foveal.Task, foveal.Hook):
        def loss(self, model, batch):
            return loss_of(model, batch)

        def on_step(self, progress):
            clock.after(progress.step)

    task = Timed()
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": clock.last, "batch_size": size, "precision": "fp32", "out": out}
        foveal.Trainer(model, task, data, hooks=[task], weight_decay=0, **settings).fit()


def compare(build, side: int, size: int, steps: int, rounds: int) -> None:
    count = 64 * size
    data = TensorDataset(torch.randn(count, 3, side, side), torch.randint(10, (count,)))
    loops = [bare, with_lightning, with_foveal]
    if IS_SMOKE:  # Lightning would look for a real GPU.
        loops, steps, rounds = [bare, with_foveal], 3, 1
    times = {loop: [] for loop in loops}
    for turn in range(rounds):
        for loop in loops[turn % 3 :] + loops[: turn % 3]:
            clock = Clock(steps)
            loop(build(), data, size, clock)
            times[loop].append(clock.milliseconds())
    print(f"{build.__name__}, batch {size} at {side} pixels on {DEVICE}, {rounds} rounds")
    for loop in loops:
        median = statistics.median(times[loop])
        pairs = list(zip(times[loop], times[bare], strict=True))
        added = statistics.median(own - base for own, base in pairs)
        rate = statistics.median(base / own for own, base in pairs)
        print(f"  {loop.__name__:15}{median:9.3f} ms {added:+9.3f} ms {rate:7.1%} of the bare rate")
        record(f"{build.__name__} {loop.__name__}", milliseconds=median, of_bare_rate=rate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tiny", "resnet18"])
    only = parser.parse_args().only
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "foveal"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # A GPU's times vary less from round to round, but it needs more steps to fill its queue.
    on_gpu = DEVICE == "cuda"
    if only != "resnet18":
        compare(tiny, side=32, size=32, steps=60, rounds=15 if on_gpu else 120)
    if only != "tiny":
        compare(resnet18, side=224, size=8, steps=30 if on_gpu else 4, rounds=5 if on_gpu else 45)
