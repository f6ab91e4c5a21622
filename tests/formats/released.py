"""Programs written against the first release's public API. They ran there, and must run here."""

import io
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import tomli_w
import torch
from torch import nn
from torch.utils.data import TensorDataset

import foveal
from foveal.cli import main


class MeanSquares(foveal.Task):
    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def own_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def fit_own_model(out, hooks=()):
    inputs = torch.arange(60.0).sin().reshape(20, 3)
    train, val = (TensorDataset(part, part[:, :1].square()) for part in inputs.split(15))
    settings = {"steps": 6, "eval_every": 2, "log_every": 2, "batch_size": 4, "device": "cpu"}
    trainer = foveal.Trainer(
        own_model(), MeanSquares(), train, val, hooks=hooks, out=out, lr=0.01, **settings
    )
    return trainer.fit()


def data_of(run):
    """The run's data, below the working directory."""
    stored = tomllib.loads(Path(run, "recipe.toml").read_text())["data"]
    return f"data/{stored.rpartition('/data/')[2]}"


def answers(run):
    """What a run's best model makes of its validation data, and of one image."""
    model, data = foveal.load(run, device="cpu"), data_of(run)
    found = {"classes": list(model.classes), "scores": model.evaluate(data)}
    if "masks" in data:
        (prediction,) = model.predict("data/masks/1.png", text="the left box")
        return found | {"prediction": {"area": int(prediction.mask.sum())}}
    image = "data/photos/val/red/0.png"
    (prediction,) = model.predict(image, top_k=len(model.classes) or 1)
    return found | {
        "prediction": dict(prediction.top) or {"brightness": float(prediction.picture.mean())},
        "embedding": model.embed(image)[image].tolist(),
    }


def planned(preset, given):
    """What `foveal train PRESET --dry-run` prints, without the data's absolute path."""
    flags = []
    for name, value in given.items():
        words = [value]
        if isinstance(value, dict):
            words = ["".join(tomli_w.dumps({key: item}).split()) for key, item in value.items()]
        flags += [f"--{name.replace('_', '-')}", *map(str, words)] if words else []
    with redirect_stdout(io.StringIO()) as out:
        assert main(["train", preset, *flags, "--dry-run"]) == 0
    return {name: value for name, value in tomllib.loads(out.getvalue()).items() if name != "data"}
