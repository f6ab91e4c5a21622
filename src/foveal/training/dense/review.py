"""Reviews a finished model of masks or boxes: embeds the images, and ranks disputed labels."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from foveal.data.exclusions import relative_to_data
from foveal.data.loading.dataset import BatchDataset, Subset, evenly_spread
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.evaluation import Evaluate
from foveal.engine.loop import TrainJob
from foveal.models.dense import DenseModel
from foveal.protocols import Rows
from foveal.reporting.pictures import as_data_uri
from foveal.reporting.report_data import Figure, Gallery
from foveal.settings import resolved
from foveal.training.builder import Builder
from foveal.training.dense.stored_maps import StoredCrops, ValidationMaps
from foveal.training.review import Review, RowsTask, embed_splits

MOST_VIEWS = 2000
_PICTURES, _SIDE = 9, 720


class Dispute(NamedTuple):
    score: float
    draw: Callable[[], Image.Image]


@dataclass
class Disputes(RowsTask):
    """Scores how firmly a model contradicts the labels of each plain view."""

    normalize: Normalizer
    maps_of: Callable[[Tensor], list[Tensor]] | None = None
    draws: bool = False

    unsummed = ("score", "picture")
    legend = ""
    """What the pictures show."""

    @abstractmethod
    def disputes(
        self, model: Any, batch: Mapping[str, Tensor], stored: Mapping[str, list[Tensor]]
    ) -> Iterator[Dispute]:
        """`stored` holds the model's argument `features`, if its backbone is frozen."""

    @abstractmethod
    def caption(self, score: float) -> str: ...

    def score(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Rows]:
        stored = {"features": self.maps_of(batch["image"])} if self.maps_of else {}
        found = [*self.disputes(model, batch, stored)]
        pictures = [torch.tensor(np.asarray(each.draw() if self.draws else 0)) for each in found]
        return {"score": torch.tensor([each.score for each in found]), "picture": pictures}


def review_dense(
    builder: Builder[Any],
    job: TrainJob,
    evaluate: Evaluate,
    disputes: Disputes,
    val_views: BatchDataset,
    val_maps: ValidationMaps | None,
) -> Review:
    """Training images count only under a light head, as a whole model learns them by heart."""
    sources = [(replace(disputes, maps_of=val_maps), val_views)]
    if isinstance(crops := job.source, StoredCrops):
        sources.append((replace(disputes, maps_of=crops.maps_of), crops.plain_views()))
    gallery = _most_disputed(evaluate, sources, resolved(builder.recipe.data))
    # A sharded backbone cannot be called without the model around it.
    if not isinstance(job.model, DenseModel) or builder.recipe.parallel.strategy == "fsdp":
        return Review(disputes=gallery)

    def forward(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        return model.summary(disputes.normalize(images)), images.new_zeros(len(images), 0)

    view = job.model.summary_view(builder.preprocessing)
    train, val = (
        (own, ImageDataset(own.images, np.arange(len(own)), view))
        for own in (builder.train, builder.val)
    )
    seen = job.schedule.steps * resolved(builder.recipe.batch_size)
    review = embed_splits(evaluate, forward, train, val, job.model.is_frozen, seen)
    return replace(review, disputes=gallery)


def _most_disputed(
    evaluate: Evaluate, sources: list[tuple[Disputes, BatchDataset]], data: str
) -> Gallery:
    worst: dict[str, tuple[float, int, int]] = {}  # An image's worst tile stands for it.
    for number, (task, views) in enumerate(sources):
        chosen = evenly_spread(len(views), MOST_VIEWS)
        rows = evaluate(task, Subset(views, chosen)).rows
        for index, score in zip(
            chosen[rows["index"].numpy()].tolist(), rows["score"].tolist(), strict=True
        ):
            if score > worst.get(name := views.name(index), (0,))[0]:
                worst[name] = score, number, index
    figures = []
    for name in sorted(worst, key=lambda name: -worst[name][0])[:_PICTURES]:
        score, number, index = worst[name]
        task, views = sources[number]
        (pixels,) = evaluate(replace(task, draws=True), Subset(views, np.array([index]))).rows[
            "picture"
        ]
        picture = as_data_uri(Image.fromarray(pixels.numpy()), _SIDE)
        figures.append(Figure(picture, task.caption(score), relative_to_data(name, data), name))
    return Gallery("The labels that the model disputes most", figures, True, sources[0][0].legend)
