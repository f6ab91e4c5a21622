"""The learning rate as a function of the step."""

import math
from dataclasses import dataclass

from foveal.optim.config import OptimConfig
from foveal.settings import settled


def steps_in(epochs: float, steps_per_epoch: float) -> int:
    """Rounded up, so that any duration has a step, after forgiving floating-point dust."""
    return math.ceil(round(epochs * steps_per_epoch, 6))


@dataclass(frozen=True)
class Schedule:
    peak: float
    warmup: int
    steps: int

    @classmethod
    def of(cls, config: OptimConfig, steps: int, steps_per_epoch: float) -> "Schedule":
        warmup = config.schedule.warmup_steps
        if warmup is None:
            warmup = steps_in(settled(config.schedule.warmup_epochs), steps_per_epoch)
        return cls(settled(config.lr), warmup, steps)

    def __call__(self, step: int) -> float:
        """The rate of the update that follows `step` earlier ones."""
        if step < self.warmup:
            return self.peak * step / self.warmup
        done = (step - self.warmup) / (self.steps - self.warmup)
        return self.peak * (1 + math.cos(math.pi * done)) / 2
