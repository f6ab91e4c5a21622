"""The methods that a task's search tries, from the cheapest to the costliest."""

import logging
from collections.abc import Callable
from typing import Generic

from foveal.config.fields import Fields
from foveal.config.recipe import Recipe
from foveal.data.reader import S
from foveal.errors import RunError, first_line
from foveal.inference.familiarity import MOST_IMAGES
from foveal.training.review import MOST_HELD_OUT
from foveal.training.search.timed import timed_trial
from foveal.training.search.trials import Trials

log = logging.getLogger(__name__)

BACKBONES = tuple(f"hf:facebook/dinov2-{size}" for size in ("small", "base", "large"))


class Ladder(Generic[S]):
    """This one has no methods of its own: a budget chooses only the length of one run."""

    summary = ""
    """What `climb` tries first, in words."""
    further = ""
    """What it tries with a budget."""
    chooses: frozenset[str] = frozenset()
    """The fields of the task's own section that choose a method, as `model` does."""

    def __init__(self, trials: Trials, train: S, val: S, recipe: Recipe) -> None:
        self.trials, self.train, self.val, self.recipe = trials, train, val, recipe

    @classmethod
    def is_worth_climbing(cls, train: S, device: str) -> bool:
        """Whether to search without a budget too."""
        return False

    @classmethod
    def first_fields(cls, train: S, device: str) -> Fields:
        """What a dry run shows, since it measures nothing."""
        return {}

    def climb(self) -> None:
        self.run_as_given()

    def run_as_given(self) -> None:
        timed_trial(self.trials, "run", "the run", {}, self.scoring)

    def scoring(self, settings: Fields) -> tuple[float, float]:
        """The work of one validation and of the run's ending, in training samples of such a run."""
        return len(self.val), self.trials.test_size + self.reviewed

    @property
    def reviewed(self) -> int:
        """About how many images a finished run passes through its best model."""
        return min(len(self.train), MOST_IMAGES) + min(len(self.val), MOST_HELD_OUT)

    def attempt(self, rung: Callable[[], object]) -> None:
        """With a model in hand, a trial that fails does not end the search."""
        try:
            rung()
        except RunError as error:
            if self.trials.dist.size > 1:  # It may have failed on one rank alone.
                raise
            log.warning(f"That trial failed, and the search goes on. {first_line(error)}")


def short_name(model: str) -> str:
    return model.rpartition("/")[2]
