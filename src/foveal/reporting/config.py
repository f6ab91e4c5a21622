"""Where a run's figures go, besides metrics.jsonl."""

import re
from typing import Literal, Self

from pydantic import field_validator, model_validator

from foveal.settings import Settings


class TrackConfig(Settings):
    """Experiment trackers."""

    tensorboard: bool = False
    """Write TensorBoard's files into the run folder."""

    tensorboard_axis: Literal["step", "epoch_1000x"] = "step"
    """With epoch x 1000 as the axis, curves at different batch sizes line up."""

    wandb: str = ""
    """The Weights & Biases project to log to, as PROJECT or ENTITY/PROJECT."""

    @field_validator("wandb")
    @classmethod
    def _check_project(cls, name: str) -> str:
        if not re.fullmatch(r"(([^/\\#?%:]+/)?[^/\\#?%:]{1,128})?", name):
            raise ValueError(
                "give PROJECT or ENTITY/PROJECT, with up to 128 characters in the project's name "
                f"and none of \\ # ? % :, not '{name}'"
            )
        return name

    @model_validator(mode="after")
    def _check_axis(self) -> Self:
        if not self.tensorboard:
            self.refuse_unused("without tensorboard", "tensorboard_axis")
        return self
