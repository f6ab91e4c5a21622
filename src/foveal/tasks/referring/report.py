"""The report's pictures of the best and the worst masks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from foveal.data.images.decode import as_image
from foveal.reporting.pictures import GREEN, as_data_uri, overlay, side_by_side
from foveal.reporting.report_data import TRAINING_BATCH, Figure, Gallery, ReportData
from foveal.tasks.referring.dataset import SentenceDataset
from foveal.tasks.referring.task import mask_at

_PICTURES = 6


def mask_report(
    logits_of: Callable[[int], Tensor], batch: Any, val: SentenceDataset, rows: Mapping[str, Tensor]
) -> ReportData:
    def figure(row: int) -> Figure:
        index = int(rows["index"][row])
        image, truth = val.referents.open(val.owners[index])
        image.thumbnail((300, 300))
        pixels = np.asarray(image)
        found = mask_at(logits_of(index), pixels.shape[:2]).numpy()
        wanted = np.asarray(as_image(truth[..., None] * np.uint8(255)).resize(image.size))
        pair = side_by_side(overlay(pixels, wanted[..., 0] > 127, GREEN), overlay(pixels, found))
        note = f"IoU {100 * rows['miou'][row]:.0f}"
        return Figure(as_data_uri(pair, 600), val.sentences[index], note, val.name(index))

    def gallery(title: str, ranked: list[int]) -> Gallery:
        # One sentence for each object, or the gallery would repeat itself.
        firsts: dict[int, int] = {}
        for row in ranked:
            if len(firsts) < _PICTURES:
                firsts.setdefault(val.owners[rows["index"][row]], row)
        return Gallery(title, [*map(figure, firsts.values())], True)

    order = rows["miou"].argsort(stable=True).tolist()
    worst = gallery("The worst masks: the truth in green, the answer in magenta", order)
    shown = zip(batch["image"].numpy(), batch["mask"].numpy(), batch["token_ids"], strict=True)
    examples = [
        Figure(
            as_data_uri(as_image(overlay(image, mask, GREEN))), val.tokenizer.decode(ids.tolist())
        )
        for image, mask, ids in shown
    ]
    return ReportData(
        galleries=[worst, gallery("The best masks", order[::-1])],
        batch=Gallery(TRAINING_BATCH, examples),
    )
