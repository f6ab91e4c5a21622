"""The interfaces that the engine calls: `Task` and `Hook`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn

from foveal.errors import wrong_type

Rows: TypeAlias = Tensor | list[Tensor]
"""One row per sample: a tensor, or a list of tensors whose shapes may differ."""


class Task(ABC):
    """Computes a batch's loss and metrics. Only `loss` is required.

    The model is an argument, so that one task serves it raw, wrapped, compiled or as its EMA.
    Batches arrive on the model's device.
    """

    monitor: str = "loss"
    """The key of `summarize` that selects the best weights."""

    maximize: bool = False
    """Whether a higher `monitor` is better."""

    unsummed: tuple[str, ...] = ()
    """Keys of `score` that reach `summarize` as rows, for metrics such as average precision."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """Return the batch's mean loss, alone or under "loss" beside other scalars to log."""

    def score(self, model: nn.Module, batch: Any) -> Mapping[str, Rows]:
        """Return named tensors with one row per sample. A scalar counts as each sample's value.

        An `unsummed` key may hold a list of tensors instead, one per sample, such as its boxes.
        """
        loss = self.loss(model, batch)
        return loss if isinstance(loss, Mapping) else {"loss": loss}

    def summarize(self, totals: Mapping[str, Any], count: int) -> dict[str, float]:
        """Compute the metrics of `count` samples from their rows, summed in float64.

        `unsummed` keys hold the readable samples' rows in order, as a list if `score` gave lists.
        """
        sums = {name: total for name, total in totals.items() if isinstance(total, Tensor)}
        return {name: total.mean().item() / count for name, total in sums.items()}

    def start_step(self, step: int, steps: int) -> None:  # noqa: B027
        """Called before each step, with `step` of `steps` done, for a loss that has a schedule."""


@dataclass
class Progress:
    """What a hook sees of the run."""

    model: nn.Module
    step: int
    steps: int
    is_main: bool
    """True on rank 0."""

    stop_requested: bool = False

    def stop(self) -> None:
        """Ask the run to save and stop. It can be resumed."""
        self.stop_requested = True


def as_hooks(hooks: Any) -> list["Hook"]:
    """Any object with a hook's methods will do."""
    if not isinstance(hooks, Iterable) or isinstance(hooks, str | bytes):
        raise wrong_type("hooks", hooks, "a list of foveal.Hook objects")
    found = list(hooks)
    for place, hook in enumerate(found):
        events = (name for name in vars(Hook) if name.startswith("on_"))
        if isinstance(hook, type) or not any(hasattr(hook, event) for event in events):
            raise wrong_type(f"Item {place} of hooks", hook, "a foveal.Hook object")
    return found


class Hook:
    """Callbacks that run on every rank. An exception in one is logged, and training continues."""

    def on_start(self, progress: Progress) -> None:
        """Training begins, or resumes after `progress.step` steps."""

    def on_step(self, progress: Progress) -> None:
        """A step is done."""

    def on_log(self, progress: Progress, line: Mapping[str, Any]) -> None:
        """A line was added to metrics.jsonl: training, epoch or validation metrics."""

    def on_end(self, progress: Progress) -> None:
        """Training has finished, stopped or failed."""
