"""Where a run's figures go, besides metrics.jsonl."""

from typing import Literal, Self

from pydantic import Field, model_validator

from foveal.settings import Settings


class TrackConfig(Settings):
    """Experiment trackers."""

    tensorboard: bool = False
    """Write TensorBoard's files into the run folder."""

    tensorboard_axis: Literal["step", "epoch_1000x"] = "step"
    """With epoch x 1000 as the axis, curves at different batch sizes line up."""

    wandb: str = Field(default="", pattern=r"^(([^/\\#?%:]+/)?[^/\\#?%:]{1,128})?$")
    """The Weights & Biases project to log to, as PROJECT or ENTITY/PROJECT."""

    @model_validator(mode="after")
    def _check_axis(self) -> Self:
        if not self.tensorboard:
            self.refuse_unused("without tensorboard", "tensorboard_axis")
        return self
