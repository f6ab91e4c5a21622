"""Which weights have scored best on validation."""

import math
from typing import Any

from foveal.errors import InputError, listing
from foveal.protocols import Task


class Selection:
    def __init__(self, task: Task) -> None:
        self.monitor = task.monitor
        self.sign = 1 if task.maximize else -1
        self.best_step: int | None = None
        self.metrics: dict[str, float] = {}

    def offer(self, step: int, metrics: dict[str, float]) -> bool:
        """Whether these are the best scores so far. The lower loss breaks a tie."""
        if self.monitor not in metrics:
            raise InputError(
                f"The monitor '{self.monitor}' is not among the metrics: {listing(metrics, 9)}."
            )
        if not math.isfinite(metrics[self.monitor]):
            return False
        if self.metrics and not self._merit(metrics) > self._merit(self.metrics):
            return False
        self.best_step, self.metrics = step, metrics
        return True

    def _merit(self, metrics: dict[str, float]) -> tuple[float, float]:
        return self.sign * metrics[self.monitor], -metrics.get("loss", 0.0)

    def state(self) -> dict[str, Any]:
        return {"best_step": self.best_step, "metrics": self.metrics}

    def restore(self, state: dict[str, Any]) -> None:
        self.best_step, self.metrics = state["best_step"], state["metrics"]
