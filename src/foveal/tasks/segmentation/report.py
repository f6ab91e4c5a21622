"""The report's scores by class, and its best and worst images beside their truth."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.data.images.decode import Pixels, as_image
from foveal.reporting.pictures import as_data_uri, side_by_side
from foveal.reporting.report_data import TRAINING_BATCH, Figure, Gallery, ReportData, Table
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.pictures import overlay
from foveal.tasks.segmentation.scores import class_table, per_class

_PICTURES, _SIDE, _MOST_SWATCHES = 6, 400, 24


def segmentation_report(
    segment: Callable[[int], Pixels],
    batch: Any,
    val: SegmentationSamples,
    rows: Mapping[str, Tensor],
) -> ReportData:
    legend, shared, union = val.legend, rows["shared"], rows["union"]
    scores = 100 * (shared / union).nanmean(1)

    def figure(row: int) -> Figure:
        index = int(rows["index"][row])
        image = val.images.open(index).copy()
        image.thumbnail((_SIDE, _SIDE))
        masks = (
            np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST))
            for mask in (val.mask(index), segment(index))
        )
        pair = side_by_side(*(overlay(np.asarray(image), mask, legend) for mask in masks))
        return Figure(
            as_data_uri(pair, 2 * _SIDE), f"mIoU {scores[row]:.0f}", name=val.images.name(index)
        )

    # By what an image adds to the set's score. Its own would count one stray pixel as a class.
    right, wrong = ((each / union.sum(0)).nansum(1) for each in (shared, union - shared))
    worst = wrong.argsort(descending=True, stable=True)[: min(_PICTURES, (len(wrong) + 1) // 2)]
    ranked = (right - wrong).argsort(descending=True, stable=True)
    best = ranked[~torch.isin(ranked, worst)][:_PICTURES]
    commonest = sorted(rows["confusion"].sum(1).argsort(descending=True)[:_MOST_SWATCHES].tolist())
    swatches = [
        Figure(as_data_uri(Image.new("RGB", (8, 8), legend.colours[n])), legend.names[n])
        for n in commonest
    ]
    galleries = [
        Gallery("The colours of the classes", swatches),
        Gallery(
            "The worst images: the truth, then the answer", [*map(figure, worst.tolist())], True
        ),
        Gallery("The best images: the truth, then the answer", [*map(figure, best.tolist())], True),
    ]
    shown = zip(batch["image"].numpy(), batch["mask"].numpy(), strict=True)
    examples = [Figure(as_data_uri(as_image(overlay(*pair, legend)))) for pair in shown]
    return ReportData(
        tables=[Table("IoU by class", class_table(per_class(rows["confusion"], legend.names)))],
        galleries=[gallery for gallery in galleries if gallery.figures],
        batch=Gallery(TRAINING_BATCH, examples),
    )
