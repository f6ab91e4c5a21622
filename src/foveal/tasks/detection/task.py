"""The loss, and the detections and scores of whole images at their own size."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from foveal.data.transforms.normalize import Normalizer
from foveal.errors import InputError
from foveal.inference.teacher import Teacher
from foveal.protocols import Rows, Task
from foveal.tasks.detection.data.samples import CLASS
from foveal.tasks.detection.datasets import Layout
from foveal.tasks.detection.matching import CONFIDENCE, Detections, is_scored, match
from foveal.tasks.detection.models.detector import LEAST_CONFIDENCE, SAME_OBJECT, Detector
from foveal.tasks.detection.scores import Ranking
from foveal.tasks.detection.views import Window, padded
from foveal.user_loss import UserLoss

_MOST_IN_TILES = 50_000
"""Suppression takes quadratic time."""


@dataclass
class Detection(Task):
    normalize: Normalizer
    classes: int
    windows_in_a_pass: int
    user_loss: UserLoss | None = None
    stored_features: Callable[[Tensor], list[Tensor]] | None = None
    """Gives a frozen backbone's maps of the images that are scored."""
    teacher: Teacher | None = None

    monitor = "map"
    maximize = True
    unsummed = ("detections", "outcomes")

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        images = self.normalize(batch["image"])
        stored = {"features": batch["features"]} if "features" in batch else {}
        if self.user_loss is not None:
            return self.user_loss(model(images, **stored), batch["boxes"])
        if self.teacher is None:
            output = model(images, batch["boxes"], batch["usual_count"], **stored)
            return {"loss": output["losses"].mean()}
        # True boxes are better than a teacher's, so it labels only the images that have none.
        unlabelled = self.normalize(batch["unlabelled"])
        targets = padded([*batch["boxes"], *self.teacher(unlabelled)])
        output = model(torch.cat([images, unlabelled]), targets, batch["usual_count"])
        from_labels, from_teacher = output["losses"].view(2, -1).mean(1)
        return self.teacher.blend({"loss": from_labels}, from_teacher)

    def score(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Rows]:
        losses, detections, outcomes, counts = [], [], [], []
        for layout, (found, loss) in zip(batch["layout"], self._run(model, batch), strict=True):
            labels, is_known = layout.objects[:, CLASS].astype(int), np.isfinite(found).all()
            found = found if is_known else found[:0]
            losses.append(loss if is_known else np.nan)
            detections.append(torch.from_numpy(found))
            outcomes.append(torch.from_numpy(match(found, layout.objects)[0]))
            scored = is_scored(layout.objects)
            counts.append([np.bincount(labels[own], minlength=self.classes) for own in scored])
        sums = {"loss": torch.tensor(losses), "objects": torch.from_numpy(np.array(counts))}
        return {**sums, "detections": detections, "outcomes": outcomes}

    def summarize(self, totals: Mapping[str, Any], count: int) -> dict[str, float]:
        if not totals["objects"].any():
            raise InputError("Nothing can be scored, because the readable images show no object.")
        return {"loss": totals["loss"].item() / count, **Ranking(totals).metrics()}

    def detect(self, model: nn.Module, batch: Mapping[str, Any]) -> Iterator[Detections]:
        """Yields each image's, in its own pixels."""
        return (found for found, _ in self._run(model, batch))

    def _run(
        self, model: nn.Module, batch: Mapping[str, Any]
    ) -> Iterator[tuple[Detections, float]]:
        stream = self._by_window(model, batch)
        layouts: list[Layout] = batch["layout"]
        for windows, _ in layouts:
            found, losses = zip(*islice(stream, len(windows)), strict=True)
            yield _merged([*map(_in_image, windows, found)]), sum(losses)

    def _by_window(
        self, model: nn.Module, batch: Mapping[str, Any]
    ) -> Iterator[tuple[Detections, float]]:
        for start in range(0, len(batch["image"]), self.windows_in_a_pass):
            part = slice(start, start + self.windows_in_a_pass)
            pixels = batch["image"][part]
            targets = (batch["boxes"][part], batch["usual_count"]) if "boxes" in batch else ()
            stored = {"features": self.stored_features(pixels)} if self.stored_features else {}
            output = model(self.normalize(pixels), *targets, **stored)
            losses = output["losses"].tolist() if targets else [0.0] * len(pixels)
            with torch.autocast(pixels.device.type, enabled=False):
                found = cast(Detector, model).select(output).cpu().numpy()
            yield from zip(found, losses, strict=True)


def _in_image(window: Window, found: Detections) -> Detections:
    """NaN stays, for the caller to see."""
    found = found[~(found[:, CONFIDENCE] < LEAST_CONFIDENCE) & window.claims(found)]
    found[:, :4] = window.view.inverse_boxes(found[:, :4])
    return found[~(found[:, 2:4] <= found[:, :2]).any(1)]


def _merged(parts: list[Detections]) -> Detections:
    """An object in the overlap of two tiles is found in both."""
    found = np.concatenate(parts)
    if len(parts) == 1 or not np.isfinite(found).all():
        return found
    rows = torch.from_numpy(
        found[np.argsort(-found[:, CONFIDENCE], kind="stable")[:_MOST_IN_TILES]]
    )
    kept = batched_nms(
        rows[:, :4].double(), rows[:, CONFIDENCE].double(), rows[:, CLASS], SAME_OBJECT
    )
    return rows[kept].numpy()
