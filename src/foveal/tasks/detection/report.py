"""The report's scores by class and by size, its curves, and its misses and false alarms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.reporting.pictures import as_data_uri
from foveal.reporting.report_data import TRAINING_BATCH, Curves, Figure, Gallery, ReportData, Table
from foveal.tasks.detection.data.samples import CLASS, SIZES, DetectionSamples, Objects
from foveal.tasks.detection.matching import (
    CONFIDENCE,
    FALSE_ALARM,
    HIT,
    Detections,
    is_scored,
    match,
)
from foveal.tasks.detection.pictures import GREEN, MAGENTA, ORANGE, Mark, class_colours, draw_boxes
from foveal.tasks.detection.scores import RECALLS, Ranking, class_table, percent

_PICTURES, _SIDE, _CURVES = 6, 560, 5


class _Outcome(NamedTuple):
    image: int
    hits: Detections
    misses: Objects
    false_alarms: Detections


def detection_report(
    batch: Any, val: DetectionSamples, rows: Mapping[str, Any], threshold: float
) -> ReportData:
    ranking, names = Ranking(rows), [*val.classes]
    pairs = zip(rows["index"].tolist(), rows["detections"], strict=True)
    outcomes = [_outcome(at, found.numpy(), val.targets[at], threshold) for at, found in pairs]

    def figure(each: _Outcome) -> Figure:
        marks = [Mark(row[:4], ORANGE, names[int(row[CLASS])]) for row in each.misses]
        marks += (
            Mark(row[:4], MAGENTA, f"{names[int(row[CLASS])]} {row[CONFIDENCE]:.2f}")
            for row in each.false_alarms
        )
        marks += (Mark(row[:4], GREEN) for row in each.hits)
        picture = as_data_uri(draw_boxes(val.images.open(each.image), marks, _SIDE), _SIDE)
        counts = (
            f"{len(each.hits)} found, {len(each.misses)} missed, {len(each.false_alarms)} false"
        )
        return Figure(picture, counts, name=val.images.name(each.image))

    def worst(title: str, errors: list[int]) -> Gallery:
        order = np.argsort(np.negative(errors), kind="stable")[:_PICTURES]
        return Gallery(title, [figure(outcomes[at]) for at in order if errors[at]], True)

    galleries = [
        worst("The most misses, in orange; hits are green", [len(o.misses) for o in outcomes]),
        worst("The most false alarms, in magenta", [len(o.false_alarms) for o in outcomes]),
    ]
    return ReportData(
        remarks=[threshold_note(threshold)],
        tables=[
            Table("Average precision by class", class_table(ranking.per_class(names, threshold))),
            Table("Average precision by size", _size_table(ranking)),
        ],
        curves=[_curves(ranking, names)],
        galleries=[gallery for gallery in galleries if gallery.figures],
        batch=Gallery(TRAINING_BATCH, [*_examples(batch, len(names))]),
    )


def threshold_note(threshold: float) -> str:
    return (
        f"Boxes are shown, and precision and recall counted, from a confidence of {threshold:.2f}. "
        "mAP uses no threshold."
    )


def _outcome(index: int, found: Detections, objects: Objects, threshold: float) -> _Outcome:
    found = found[found[:, CONFIDENCE] >= threshold]
    outcomes, partners = (each[:, 0, 0] for each in match(found, objects))
    is_missed = is_scored(objects)[0] & ~np.isin(np.arange(len(objects)), partners)
    return _Outcome(
        index, found[outcomes == HIT], objects[is_missed], found[outcomes == FALSE_ALARM]
    )


def _size_table(ranking: Ranking) -> list[list[str]]:
    limits = ("under 32 x 32", "up to 96 x 96", "larger")
    columns = zip(
        SIZES, limits, ranking.objects[1:].sum(1), ranking.by_size().values(), strict=True
    )
    rows = [[name, limit, f"{count:,.0f}", percent(ap)] for name, limit, count, ap in columns]
    return [["size", "pixels", "objects", "AP"], *rows]


def _curves(ranking: Ranking, names: list[str]) -> Curves:
    curves, known = ranking.precisions()[:, 0], np.flatnonzero(ranking.objects[0])
    weakest = known[np.argsort(curves[known].mean(1), kind="stable")][:_CURVES]
    lines = {"(all classes)": curves[known].mean(0)} if len(known) > 1 else {}
    lines |= {names[label]: curves[label] for label in weakest}
    title = "Precision against recall at an IoU of 0.5" + ", with the weakest classes" * (
        len(known) > _CURVES
    )
    recalls = (100 * RECALLS).round().tolist()
    points = {
        name: [*zip(recalls, line.round(1).tolist(), strict=True)] for name, line in lines.items()
    }
    return Curves(title, "recall, %", points)


def _examples(batch: Any, classes: int) -> list[Figure]:
    colours, figures = class_colours(classes), []
    for pixels, rows in zip(batch["image"].numpy(), batch["boxes"].tolist(), strict=True):
        marks = [Mark(row[:4], colours[int(row[CLASS])]) for row in rows if row[CLASS] >= 0]
        figures.append(Figure(as_data_uri(draw_boxes(Image.fromarray(pixels), marks, 224))))
    return figures
