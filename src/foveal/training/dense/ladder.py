"""The methods that a budget buys for masks or boxes, from the cheapest to the costliest."""

import logging
import math
import time
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any

import torch

from foveal.config.fields import Fields
from foveal.data.config import as_shape
from foveal.data.reader import S
from foveal.data.token_store import capacity
from foveal.engine.precision import autocast
from foveal.errors import FovealError, first_line
from foveal.inference.resources import eval_batch_size
from foveal.models.create import create_model
from foveal.models.dense import SUMMARY_SIDE
from foveal.settings import resolved
from foveal.training.auto import fast_precision
from foveal.training.dense.plan import PIXELS, STORED_BYTES, Plan, Planner
from foveal.training.search.ladder import BACKBONES, Ladder, short_name
from foveal.training.search.timed import TooLittleTime, timed_trial

log = logging.getLogger(__name__)

_SMALL = BACKBONES[0]
_COSTS = dict(zip(BACKBONES, (1, 3.5, 12), strict=True))
_BYTES_PER_PIXEL = dict(zip(BACKBONES, (STORED_BYTES, 28, 36), strict=True))
# The most of the time left that each rung's pass through the backbone may take.
_FIRST_SHARE, _LARGEST_SHARE, _DETAIL_SHARE, _BACKBONE_SHARE = 0.4, 0.8, 0.2, 0.35
_MOST_VIEWS, _FEWEST_TUNING_EPOCHS = 8, 4
_SHRINKING, _SIZES_TRIED = 0.9, 12
_BACKBONE_WORK = 4
"""The backbone's pass over a pixel, against a light head's training step."""


class DenseLadder(Ladder[S], ABC):
    further = "a larger size, more views, a larger backbone and fine-tuning"

    crop: int
    """The side of the crops that a light head trains on."""

    first_pixels = 1
    """How many times those of a run without a budget the first trial may see."""

    @abstractmethod
    def measure(self) -> Planner: ...

    def scored_pixels(self, settings: Fields) -> float:
        """How many the model sees of a validation image."""
        return math.prod(as_shape(settings["image_size"]))

    def trained_pixels(self, settings: Fields) -> float:
        """How many it sees of one view of all training images."""
        return len(self.train) * math.prod(as_shape(settings["image_size"]))

    def describe_size(self, fields: Fields) -> str:
        return "{}x{}".format(*fields["image_size"])

    @cached_property
    def planner(self) -> Planner:
        return self.measure()

    def scoring(self, settings: Fields) -> tuple[float, float]:
        shape, is_frozen = as_shape(settings["image_size"]), settings.get("probe") == "fused"
        sample = math.prod(min(side, self.crop) if is_frozen else side for side in shape)
        work = self.scored_pixels(settings) / sample
        unstored = _BACKBONE_WORK * _COSTS.get(settings["model"], 1) if is_frozen else 1
        review = self.reviewed * (work * is_frozen + unstored * SUMMARY_SIDE**2 / sample)
        return len(self.val) * work, self.trials.test_size * work * unstored + review

    def climb(self) -> None:
        self._plan = Plan(*self.trials.decide("the first size", self._first_plan))
        self._model = _SMALL
        self._frozen("first", _SMALL, self._plan)
        for rung in (self._more_detail, self._larger_backbone, self._use_the_rest):
            self.attempt(rung)

    def _first_plan(self) -> list[Any]:
        most = self.first_pixels * PIXELS[self.trials.dist.device.type]
        plan = self._fitting(_FIRST_SHARE, most)
        lacking = self._seconds(_SMALL, plan) / _LARGEST_SHARE - self.trials.seconds_left
        if lacking > 0:
            raise TooLittleTime.by(self.trials, lacking)
        return [*plan]

    def _more_detail(self) -> None:
        def choose() -> list[Any] | None:
            plan = self._fitting(_DETAIL_SHARE, math.inf, _MOST_VIEWS, 2)
            is_more = self.planner.pixels_of(plan) > 1.5 * self.planner.pixels_of(self._plan)
            return [*plan] if is_more else None

        if plan := self.trials.decide("a larger size and more views", choose):
            self._frozen("detail", _SMALL, Plan(*plan))

    def _larger_backbone(self) -> None:
        for model in BACKBONES[1:]:
            views = self.trials.decide(f"the views for {model}", partial(self._views_for, model))
            if views:
                self._frozen(short_name(model), model, self._plan._replace(views=views))
            if self._model != model:
                return

    def _views_for(self, model: str) -> int:
        one = self.trained_pixels(self.planner.size_fields(self._plan))
        views = min(self._plan.views, int(self._affordable(model, _BACKBONE_SHARE) / one))
        try:
            if views:
                create_model(model, "pretrained", 0)
        except FovealError as error:
            log.warning(f"{model} is not tried. {first_line(error)}")
            return 0
        return views

    def _use_the_rest(self) -> None:
        trials, leader = self.trials, resolved(self.trials.leader)

        def has_time() -> bool:  # A backward pass costs two forward ones.
            epoch = 3.5 * self._seconds(self._model, self._plan._replace(views=1))
            return trials.seconds_left > _FEWEST_TUNING_EPOCHS * epoch

        fields = self._fields(self._model, self._plan)
        fields["weights"] = str((trials.path_of(leader.name) / "best").resolve())
        if trials.decide("time for tuning", has_time):
            fields = {
                k: v for k, v in fields.items() if k not in ("probe", "views", "augment.crop")
            }
            title = f"fine-tuning {short_name(self._model)} from there"
            timed_trial(trials, "tuned", title, fields, self.scoring, len(self.train))
        else:
            fewest = int(self.planner.pixels_of(self._plan) / self.crop**2)
            timed_trial(trials, "longer", "the same for longer", fields, self.scoring, fewest)

    def _frozen(self, name: str, model: str, plan: Plan) -> None:
        fields, pixels = self._fields(model, plan), self.planner.pixels_of(plan)
        title = f"{short_name(model)}, frozen, at {self.describe_size(fields)}"
        title += f", {plan.views} views" * (plan.views > 1)
        timed_trial(
            self.trials, name, title, fields, self.scoring, most_steps=self.planner.steps(pixels)
        )
        if resolved(self.trials.leader).name == name:
            self._model, self._plan = model, plan

    def _fields(self, model: str, plan: Plan) -> Fields:
        views = {"views": plan.views} if plan.views > 1 else {"augment.crop": "none"}
        return {"model": model, "probe": "fused"} | self.planner.size_fields(plan) | views

    def _fitting(self, share: float, most: float, *more: int) -> Plan:
        """The largest plan whose pass fits this share of the time, or else the smallest."""
        most = min(most, self._affordable(_SMALL, share))
        plans = [self.planner.plan(most * _SHRINKING**n, *more) for n in range(_SIZES_TRIED)]
        fitting = (p for p in plans if self._seconds(_SMALL, p) <= share * self.trials.seconds_left)
        return next(fitting, plans[-1])

    def _affordable(self, model: str, share: float) -> float:
        """The training pixels for which there is time, and room in the store."""
        in_time = share * self.trials.seconds_left / self._seconds_a_pixel(model)
        return min(in_time, max(capacity(), 2**28) / _BYTES_PER_PIXEL[model] / 3) / self._with_val

    def _seconds(self, model: str, plan: Plan) -> float:
        fields = self.planner.size_fields(plan)
        scored = (len(self.val) + self.trials.test_size) * self.scored_pixels(fields)
        return (plan.views * self.trained_pixels(fields) + scored) * self._seconds_a_pixel(model)

    def _seconds_a_pixel(self, model: str) -> float:
        seconds = self.trials.measured("the seconds for a million pixels", self._time_backbone)
        return _COSTS[model] * seconds / 1e6 / self.trials.dist.size

    @torch.no_grad()
    def _time_backbone(self) -> float:
        device, side = self.trials.dist.device, 384
        backbone = create_model(_SMALL, "pretrained", 0).to(device).eval()
        count, seen = eval_batch_size((side, side), device), side * 14 // 16
        images, times = torch.zeros(count, 3, seen, seen, device=device), []
        for _ in range(3):
            started = time.perf_counter()
            with autocast(device, self.recipe.precision or fast_precision(device, is_heavy=True)):
                backbone(images).sum().item()
            times.append(time.perf_counter() - started)
        storing = _BYTES_PER_PIXEL[_SMALL] / 300  # At 300 MB/s, with decoding and hashing.
        return min(times) * 1e6 / (count * side**2) + storing

    @property
    def _with_val(self) -> float:
        return 1 + (len(self.val) + self.trials.test_size) / len(self.train)
