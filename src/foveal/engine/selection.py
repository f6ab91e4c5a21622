"""Which weights have scored best on validation, and for how long nothing has beaten them."""

import math
from typing import Any

from foveal.errors import InputError, listing
from foveal.protocols import Task


class BestModelTracker:
    def __init__(self, task: Task, patience: int) -> None:
        self.monitor = task.monitor
        self.sign = 1 if task.maximize else -1
        self.patience = patience
        self.best_step: int | None = None
        self.best_weights: str | None = None
        self.metrics: dict[str, float] = {}
        self.without_gain = 0
        """Evaluations since the monitor last improved."""
        self.skipped: list[int] = []
        """The validation samples that `metrics` leaves out, as its rivals must too."""

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self.patience <= self.without_gain

    def offer(self, step: int, scores: dict[str, dict[str, float]]) -> str | None:
        """Which of these weights, if any, are the best so far. The lower loss breaks a tie."""
        winner = max(scores, key=lambda weights: self._merit(scores[weights]))
        new, old = self._merit(scores[winner]), self._merit(self.metrics)
        self.without_gain = 0 if new[0] > old[0] else self.without_gain + 1
        if new <= old:
            return None
        self.best_step, self.best_weights, self.metrics = step, winner, scores[winner]
        return winner

    def _merit(self, metrics: dict[str, float]) -> tuple[float, float]:
        if metrics and self.monitor not in metrics:
            raise InputError(f"The monitor '{self.monitor}' is none of: {listing(metrics, 9)}.")
        merit = self.sign * metrics.get(self.monitor, math.nan), -metrics.get("loss", 0.0)
        return merit if all(map(math.isfinite, merit)) else (-math.inf, -math.inf)

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE}

    def restore(self, state: dict[str, Any]) -> None:
        for name in state.keys() & _STATE:
            setattr(self, name, state[name])


_STATE = ("best_step", "best_weights", "metrics", "without_gain", "skipped")
