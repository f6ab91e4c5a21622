"""Assembles a regression run."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from foveal.data.loading.dataset import BatchDataset
from foveal.engine.loop import TrainJob
from foveal.errors import InputError, listing
from foveal.models.config import ModelConfig
from foveal.reporting.report_data import ReportData
from foveal.tasks.regression.intervals import Intervals, interval_report
from foveal.tasks.regression.report import regression_report
from foveal.tasks.regression.samples import RegressionSamples
from foveal.tasks.regression.scaling import Scaling
from foveal.tasks.regression.task import Regressor
from foveal.tasks.regression.teacher import NumberTeacher
from foveal.training.builder import Rows
from foveal.training.pooled import PooledBuilder
from foveal.training.review import Calibrated

# A stored scale that is off by more than this factor belongs to other units.
_COMPARABLE = 10


class RegressionBuilder(PooledBuilder[RegressionSamples]):
    @property
    def outputs(self) -> tuple[str, ...]:
        return self.train.names

    def choose(self) -> None:
        if self.run.given.get("loss") == "ce":
            raise InputError(f"The loss 'ce' is for classes. Give {listing(self.spec.losses)}.")
        # A crop or a flip can change a count, a size or an angle, so neither is a default.
        augment = self.recipe.augment
        crops = augment.min_area or augment.shift or augment.interpolation
        self.fill({"augment.crop": None if crops else "none", "augment.flip": 0})
        self.prefer({"loss": "huber"})
        super().choose()
        if self._earlier_regressor is None:
            self.prefer({"crop_ratio": 1.0, "fit": "squash"})

    def task_args(self) -> dict[str, Any]:
        return self._scaling.model_dump()

    def datasets(self) -> tuple[BatchDataset, BatchDataset]:
        train, val = (self._scaling.standardize(s.targets) for s in (self.train, self.val))
        return self.image_datasets(train, val)

    def task(self, model: nn.Module) -> Regressor:
        recipe, loss = self.recipe, self.user_loss or self.recipe.loss
        scaling, fill, teacher = self._scaling, recipe.augment.erase_fill, None
        if self.teacher:
            student = self.preprocessing, self.outputs, recipe.distill, scaling
            teacher = NumberTeacher(self.teacher, *student).to(self.dist.device)
        return Regressor(self.normalize, scaling, loss, recipe.mix, fill, teacher)

    def describe(self, job: TrainJob) -> dict[str, str]:
        plan = super().describe(job)
        targets = [
            name + f" from {low:g}" * math.isfinite(low) + f" up to {high:g}" * math.isfinite(high)
            for name, (low, high) in zip(self.outputs, self._scaling.limits.T, strict=True)
        ]
        return plan | {"data": f"predicting {listing(targets, 6)}; {plan['data']}"}

    def report(self, job: TrainJob, model: nn.Module, rows: Rows) -> ReportData:
        assert isinstance(job.task, Regressor)
        return regression_report(job.task, self.first_batch(job), self.train, self.val, rows)

    def calibrate(self, outputs: Tensor, val: RegressionSamples) -> Calibrated:
        errors = self._scaling.predictions(outputs.numpy()) - val.targets
        intervals = Intervals.fit(errors)
        return intervals.model_dump(), interval_report(intervals, errors, val.names)

    @property
    def _earlier_regressor(self) -> ModelConfig | None:
        config = self.earlier.card if self.earlier else None
        return config if config and config.task == self.spec.name else None

    @cached_property
    def _scaling(self) -> Scaling:
        """A head that is kept also keeps its units, so that it begins with the same answers."""
        own, config = Scaling.fit(self.train.targets, self.options.clip), self._earlier_regressor
        if config is None:
            return own
        stored = Scaling.stored(config.task_args, len(config.classes))
        for at, row in enumerate(self.head_rows(config) or ()):
            deviation = np.hypot(own.scale[at], own.center[at] - stored.center[row])
            if row < 0 or not 1 / _COMPARABLE < deviation / stored.scale[row] < _COMPARABLE:
                continue
            own.center[at], own.scale[at] = stored.center[row], stored.scale[row]
            # It has learnt to overshoot its limits, so they stay unless a new target passes them.
            (low, high), column = stored.limits[:, row], self.train.targets[:, at]
            if self.options.clip and -np.inf < low <= column.min():
                own.low[at] = stored.low[row]
            if self.options.clip and column.max() <= high < np.inf:
                own.high[at] = stored.high[row]
        return own
