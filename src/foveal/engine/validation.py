"""Validates during training, selects the best weights, and decides on early stopping."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from torch import nn

from foveal.engine.checkpoint_manager import CheckpointManager
from foveal.engine.evaluation import Evaluator, Scores, evaluating
from foveal.engine.step import Stepper
from foveal.errors import InputError, listing
from foveal.protocols import Task

log = logging.getLogger(__name__)

Inspect: TypeAlias = Callable[[nn.Module, Mapping[str, Any]], None]

# If more of the validation set becomes unreadable, the rest is too biased to select best/ by.
_MAX_FRACTION_LOST = 0.25


class BestModelTracker:
    """The best validation metrics so far, and the counter for early stopping."""

    _STORED = ("best_step", "best_weights", "metrics", "without_gain", "skipped")

    def __init__(self, task: Task, patience: int) -> None:
        self.monitor = task.monitor
        self.sign = 1 if task.maximize else -1
        self.patience = patience
        self.best_step: int | None = None
        self.best_weights: str | None = None
        self.metrics: dict[str, float] = {}
        self.without_gain = 0
        """Evaluations since the monitored metric last improved."""
        self.skipped: list[int] = []
        """The unreadable samples that `metrics` leaves out. A candidate must leave out the same."""

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self.patience <= self.without_gain

    def update(self, step: int, candidates: dict[str, dict[str, float]]) -> str | None:
        """Return the candidate that is the new best, if any. The lower loss breaks a tie."""
        winner = max(candidates, key=lambda name: self.sort_key(candidates[name]))
        new, old = self.sort_key(candidates[winner]), self.sort_key(self.metrics)
        self.without_gain = 0 if new[0] > old[0] else self.without_gain + 1
        if new <= old:
            return None
        self.best_step, self.best_weights, self.metrics = step, winner, candidates[winner]
        return winner

    def sort_key(self, metrics: dict[str, float]) -> tuple[float, float]:
        if metrics and self.monitor not in metrics:
            raise InputError(f"The monitor '{self.monitor}' is none of: {listing(metrics, 9)}.")
        key = self.sign * metrics.get(self.monitor, math.nan), -metrics.get("loss", 0.0)
        return key if all(map(math.isfinite, key)) else (-math.inf, -math.inf)

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STORED}

    def restore(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._STORED:
            setattr(self, name, state[name])


class Validator:
    """Evaluates the raw weights and their EMA, and saves a new best to best/."""

    def __init__(
        self,
        stepper: Stepper,
        best: BestModelTracker,
        checkpoints: CheckpointManager,
        inspect: Inspect | None,
        calibrate: Inspect | None,
        variants: Mapping[str, Callable[[], object]],
    ) -> None:
        self._strategy = stepper.strategy
        self._best = best
        self._checkpoints = checkpoints
        self._inspect = inspect
        self._calibrate = calibrate or (lambda model, rows: None)
        self._variants = variants
        self._skipped: list[int] = []
        self._applied: dict[str, Callable[[], AbstractContextManager[None]]] = {"raw": nullcontext}
        if stepper.ema is not None:
            self._applied["ema"] = stepper.ema.applied

    def run(self, evaluator: Evaluator, step: int, is_last: bool) -> dict[str, float]:
        """Validate, and return the metrics under the names that are logged."""
        scores, line = {}, self._choose_variant(evaluator)
        for name, applied in self._applied.items():
            with applied():
                scores[name] = evaluator(self._strategy)
            prefix = "val_" if name == "raw" else f"val_{name}_"
            line |= {prefix + metric: value for metric, value in scores[name].metrics.items()}
        self._checkpoints.check_lock()
        model, rows = self._strategy.model, {n: s.totals | s.rows for n, s in scores.items()}
        self._calibrate(model, rows["raw"])
        if self._make_comparable(evaluator, scores["raw"], is_last):
            same = {n: s.metrics for n, s in scores.items() if s.skipped == self._best.skipped}
            if winner := self._best.update(step, same):
                with self._applied[winner]():
                    if winner != "raw":
                        self._calibrate(model, rows[winner])
                    self._checkpoints.save_best()
                    if self._inspect is not None:
                        with evaluating(model):
                            self._inspect(model, rows[winner])
                        self._strategy.reshard()
        return line

    def save_unvalidated(self) -> None:
        """Fill best/ in a run without validation data: with the EMA if there is one."""
        with self._applied.get("ema", nullcontext)():
            self._checkpoints.save_best()

    def _choose_variant(self, evaluator: Evaluator) -> dict[str, float]:
        """Leave the model in its best variant, and return the monitored metric of each."""
        scores = {}
        for name, apply in self._variants.items():
            apply()
            scores[name] = evaluator(self._strategy).metrics
        if scores:
            self._variants[max(scores, key=lambda name: self._best.sort_key(scores[name]))]()
        monitor = self._best.monitor
        return {f"{name}_{monitor}": metrics[monitor] for name, metrics in scores.items()}

    def _make_comparable(self, evaluator: Evaluator, scores: Scores, is_last: bool) -> bool:
        """Return whether `scores` and the best metrics cover the same samples.

        If a few files have disappeared or come back, the best weights are evaluated again.
        """
        best, has_changed = self._best, scores.skipped != self._skipped
        self._skipped = scores.skipped
        if has_changed and scores.unreadable:
            log.warning(f"Validation skips what cannot be read: {listing(scores.unreadable)}.")
        if best.best_step is None:
            best.skipped = scores.skipped
        if scores.skipped == best.skipped:
            return True
        lost = len(scores.skipped) - best.metrics["skipped"]
        if lost > _MAX_FRACTION_LOST * best.metrics["count"]:
            if has_changed or is_last:
                log.warning(
                    f"This validation had {lost} fewer samples than that of best/, which stays "
                    f"at step {best.best_step} until the files are back. last/ may be better."
                )
            return False
        with self._checkpoints.best_applied():
            again = evaluator(self._strategy)
        best.metrics, best.skipped = again.metrics, again.skipped
        return scores.skipped == best.skipped
