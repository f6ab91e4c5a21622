"""Copies the lines of metrics.jsonl to TensorBoard and to Weights & Biases."""

import secrets
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from foveal.errors import InputError
from foveal.files import write_text
from foveal.protocols import Hook, Progress
from foveal.reporting.config import TrackConfig


def build_trackers(
    config: TrackConfig, out: Path, settings: Mapping[str, Any], steps_per_epoch: float
) -> list[Hook]:
    trackers: dict[str, Hook] = {}
    if config.tensorboard:
        per_step = 1 if config.tensorboard_axis == "step" else 1000 / steps_per_epoch
        trackers["tensorboard"] = TensorBoard(out / "tensorboard", per_step)
    if config.wandb:
        trackers["wandb"] = WeightsAndBiases(config.wandb, out, settings)
    for library in trackers:
        if find_spec(library) is None:
            raise InputError(f"track.{library} needs its library: pip install {library}")
    return list(trackers.values())


class TensorBoard(Hook):
    def __init__(self, folder: Path, axis_per_step: float) -> None:
        self._folder = folder
        self._axis_per_step = axis_per_step

    def on_start(self, progress: Progress) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(self._folder, purge_step=self._axis(progress.step) + 1)

    def on_log(self, progress: Progress, line: Mapping[str, Any]) -> None:
        for name, value in _numbers(line).items():
            if name != "step":
                self._writer.add_scalar(name, value, self._axis(line["step"]))

    def on_end(self, progress: Progress) -> None:
        self._writer.close()

    def _axis(self, step: int) -> int:
        return round(step * self._axis_per_step)


class WeightsAndBiases(Hook):
    def __init__(self, project: str, out: Path, settings: Mapping[str, Any]) -> None:
        self._entity, _, self._project = project.rpartition("/")
        self._out = out
        self._settings = settings

    def on_start(self, progress: Progress) -> None:
        import wandb

        id_file = self._out / "wandb-id.txt"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(6))
        self._run = wandb.init(
            entity=self._entity or None,
            project=self._project,
            name=self._out.name,
            id=id_file.read_text(encoding="utf-8").strip(),
            resume="allow",
            dir=self._out,
            config=dict(self._settings),
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        # W&B's own step may never go back, and ours does after a kill.
        self._run.define_metric("*", step_metric="step")

    def on_log(self, progress: Progress, line: Mapping[str, Any]) -> None:
        self._run.log(_numbers(line))

    def on_end(self, progress: Progress) -> None:
        self._run.finish()


def _numbers(line: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in line.items() if isinstance(value, int | float)}
