"""The loss, in standardised units, and the metrics, in those of the user."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.config import EraseFill, MixConfig
from foveal.data.transforms.erasing import erase
from foveal.data.transforms.mixing import mix
from foveal.heads import main_output
from foveal.inference.teacher import Teacher, with_unlabelled
from foveal.protocols import Task
from foveal.tasks.regression.scaling import Scaling, Values
from foveal.user_loss import UserLoss, refuse_extra_outputs

LOSSES: dict[str, Callable[..., Tensor]] = {
    # Linear beyond a tenth of a deviation, so that outliers pull no harder than other errors.
    "huber": partial(functional.smooth_l1_loss, beta=0.1),
    "l1": functional.l1_loss,
    "mse": functional.mse_loss,
}


class Regressor(Task):
    monitor = "mae"
    unsummed = ("output", "target")

    def __init__(
        self,
        normalize: Callable[[Tensor], Tensor],
        scaling: Scaling,
        loss: str | UserLoss = "huber",
        mixing: MixConfig | None = None,
        erase_fill: EraseFill = "noise",
        teacher: Teacher | None = None,
    ) -> None:
        self.normalize, self.scaling, self.teacher = normalize, scaling, teacher
        self._limits = torch.from_numpy(scaling.standardize(scaling.limits))
        self._loss, self._mixing, self._erase_fill = loss, mixing or MixConfig(), erase_fill
        self._mixes = self._mixing.is_on

    def start_step(self, step: int, steps: int) -> None:
        self._mixes = self._mixing.is_on and step < self._mixing.until * steps

    def prepare(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The images as the model sees them, and their targets."""
        images = self.normalize(batch["image"])
        if "erase" in batch:
            images = erase(images, batch["erase"], self._erase_fill)
        return (
            mix(images, batch["label"], self._mixing) if self._mixes else (images, batch["label"])
        )

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        images, targets = self.prepare(batch)
        images = with_unlabelled(images, batch, self.normalize)
        outputs = model(images)
        if isinstance(self._loss, UserLoss):
            parts = self._loss(outputs, targets)
        else:
            parts = {"loss": self._error(refuse_extra_outputs(outputs)[: len(targets)], targets)}
        if self.teacher is None:
            return parts
        return self.teacher.blend(parts, self._error(main_output(outputs), self.teacher(images)))

    def score(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The loss here is always Huber's, so that `eval` gives the same from the model alone."""
        outputs, targets = (
            main_output(model(self.normalize(batch["image"]))).float(),
            batch["label"],
        )
        losses = LOSSES["huber"](self._censored(outputs, targets), targets, reduction="none")
        return {"loss": losses.mean(1), "output": outputs, "target": targets}

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        scores = self.scores_by_target(totals)
        means = {name: float(np.mean([each[name] for each in scores])) for name in scores[0]}
        return {"loss": totals["loss"].item() / count, **means}

    def scores_by_target(self, rows: Mapping[str, Tensor]) -> list[dict[str, float]]:
        predicted = self.scaling.predictions(rows["output"].numpy())
        true = self.scaling.restore(rows["target"].numpy())
        return [score_target(*pair) for pair in zip(predicted.T, true.T, strict=True)]

    def _error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        loss = LOSSES[self._loss if isinstance(self._loss, str) else "huber"]
        return loss(self._censored(outputs.float(), targets), targets)

    def _censored(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Overshooting a target that lies on a limit costs nothing, since it will be clipped."""
        self._limits = self._limits.to(outputs.device)
        return torch.where(outputs.clamp(*self._limits) == targets, targets, outputs)


def score_target(predicted: Values, true: Values) -> dict[str, float]:
    """R² is NaN where the true values are all the same, and Spearman's rho where either are."""
    with np.errstate(all="ignore"):
        errors = predicted - true
        first, second = _centered_ranks(predicted), _centered_ranks(true)
        rho = first @ second / np.sqrt((first @ first) * (second @ second))
        return {
            "mae": float(np.abs(errors).mean()),
            "rmse": float(np.sqrt(np.square(errors).mean())),
            "r2": float(1 - np.square(errors).mean() / true.var()) if np.ptp(true) else np.nan,
            "spearman": float(rho) if np.isfinite(errors).all() else np.nan,
        }


def _centered_ranks(values: Values) -> Values:
    """Tied values share the mean of their ranks."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right") - len(values)) / 2
