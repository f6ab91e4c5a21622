"""The two things that code outside the engine gives it: a task, and hooks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


class Task(ABC):
    """What to do with a batch. Only `loss` is required.

    The model is an argument so that one task serves it raw, wrapped, compiled or averaged.
    Batches arrive on the model's device.
    """

    monitor: str = "loss"
    """The key of `summarize` that selects the best weights."""

    maximize: bool = False
    """Whether a higher `monitor` is better."""
    unsummed: tuple[str, ...] = ()
    """Keys of `score` that reach `summarize` with all their rows, for metrics that are no sums."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """The mean loss of a batch, alone or under "loss" beside other scalars to log."""

    def score(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        """Named tensors with one row per sample. A scalar counts as each sample's value."""
        loss = self.loss(model, batch)
        return loss if isinstance(loss, Mapping) else {"loss": loss}

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        """Turn the rows of `count` samples, summed in float64, into metrics."""
        return {name: total.mean().item() / count for name, total in totals.items()}

    def start_step(self, step: int, steps: int) -> None:  # noqa: B027
        """Learn that `step` of the run's `steps` are done, if the loss changes over time."""


@dataclass
class Progress:
    """What a hook sees of the run."""

    model: nn.Module
    step: int
    steps: int
    is_main: bool
    """True on exactly one of the run's processes."""

    stop_requested: bool = False

    def stop(self) -> None:
        """Ask the run to save and end. It can be resumed."""
        self.stop_requested = True


class Hook:
    """Observes a run, on every process. An exception in a hook is reported and never ends a run."""

    def on_start(self, progress: Progress) -> None:
        """Training begins, or resumes after `progress.step` steps."""

    def on_step(self, progress: Progress) -> None:
        """A step is done."""

    def on_log(self, progress: Progress, line: Mapping[str, Any]) -> None:
        """A line was added to metrics.jsonl: training figures, an epoch's means, or scores."""

    def on_end(self, progress: Progress) -> None:
        """Training has finished, stopped or failed."""
