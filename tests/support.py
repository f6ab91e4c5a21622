"""Small data, models and readers that the tests share."""

import gzip
import json
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import foveal
from foveal.data.reader import open_reader
from foveal.registry import get_spec

REPOSITORY = Path(__file__).parent.parent
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
TINY = {
    "model": "small_cnn",
    "model_args": {"width": 4, "depth": 2},
    "image_size": 12,
    "batch_size": 8,
    "device": "cpu",
}
TINY_FLAGS = [
    *("--model", "small_cnn", "--model-args", "width=4", "depth=2"),
    *("--image-size", "12", "--batch-size", "8", "--device", "cpu"),
]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Regression(foveal.Task):
    def loss(self, model, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(model(inputs), targets)


class StopAt(foveal.Hook):
    def __init__(self, step):
        self.step = step

    def on_step(self, progress):
        if progress.step == self.step:
            progress.stop()


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 2))


def points(count, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :2].sin())


def fit(model, task=None, train=None, val=None, **settings):
    settings = {"steps": 12, "batch_size": 8, "device": "cpu", **settings}
    return foveal.Trainer(model, task or Regression(), train or points(50), val, **settings).fit()


def reader_of(task="classification", **fields):
    return open_reader(get_spec(task), fields)


def write_class_folders(root, counts, seed=0, size=(24, 20), suffix=".png"):
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        colour = COLOURS.get(name, rng.integers(256, size=3))
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = rng.normal(colour, 40, (size[1], size[0], 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}{suffix}")
    return root


def write_default_backbone():
    """A tiny DINOv2 in a folder named like the default model, which is taken before the hub's."""
    from transformers import Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(folder := Path("facebook/dinov2-small"))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 42}))


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    content += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def weights_of(run, folder="last"):
    return load_file(Path(run) / folder / "model.safetensors")


def lines_of(run, holding="step"):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if holding in line]


def summary_of(run):
    return json.loads((Path(run) / "summary.json").read_text())


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def assert_same_run(first, second):
    """Every bit of the weights, and every logged figure that is not about time or memory."""

    def figures(run):
        timed = ("second", "memory")
        return [
            {key: value for key, value in line.items() if not any(word in key for word in timed)}
            for line in lines_of(run)
        ]

    for folder in ("last", "best"):
        assert_same_weights(weights_of(first, folder), weights_of(second, folder))
    assert figures(first) == figures(second)
    assert summary_of(first)["metrics"] == summary_of(second)["metrics"]
