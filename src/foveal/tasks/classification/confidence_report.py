"""What the report shows of a classifier's confidence, on images that did not fit it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal.reporting.report_data import Curves, ReportData, Table
from foveal.tasks.classification.calibration import Calibration, calibration_error, reliability

_FOLDS, _LEVELS, _MOST_ROWS = 5, (0.5, 0.8, 0.9, 0.95, 0.99), 30


def confidence_report(
    calibration: Calibration, logits: Tensor, labels: Tensor, classes: Sequence[str]
) -> ReportData:
    scaled, thresholds = logits.clone(), torch.full_like(logits, 0.5)
    for fold in range(_FOLDS):
        is_held = torch.arange(len(labels)) % _FOLDS == fold
        own = Calibration.fit(logits[~is_held], labels[~is_held])
        scaled[is_held] = own(logits[is_held])
        thresholds[is_held] = torch.tensor(own.thresholds or 0.5)
    before, after = judged(logits, labels), judged(scaled, labels)
    lines = {"calibrated": reliability(*after), "before": reliability(*before)}
    tables = [_levels(*after, "images" if labels.ndim == 1 else "answers")]
    if calibration.thresholds:
        tables.append(_thresholds(calibration, scaled.sigmoid() > thresholds, labels, classes))
    return ReportData(
        remarks=[
            "Confidence is calibrated. On images not used to calibrate it, it differs from the "
            f"accuracy by {100 * calibration_error(*after):.1f} points on average, against "
            f"{100 * calibration_error(*before):.1f} before."
        ],
        curves=[
            Curves(
                "Reliability: how many are right, %",
                "confidence, %",
                lines | {"ideal": [(0, 0), (100, 100)]},
            )
        ],
        tables=tables,
    )


def judged(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each answer's confidence, and whether it is right. With flags, each yes or no is one."""
    if labels.ndim == 2:
        return logits.abs().sigmoid().flatten(), ((logits > 0) == labels).flatten()
    return logits.softmax(1).amax(1), logits.argmax(1) == labels


def _levels(confidences: Tensor, are_right: Tensor, unit: str) -> Table:
    rows = [
        [
            f"above {level}",
            f"{above.double().mean():.0%}",
            f"{are_right[above].double().mean():.1%}",
        ]
        for level in _LEVELS
        if (above := confidences > level).any()
    ]
    rows.insert(0, ["any", "100%", f"{are_right.double().mean():.1%}"])
    return Table("What a confidence is worth", [["confidence", f"of {unit}", "right"], *rows])


def _thresholds(
    calibration: Calibration, given: Tensor, labels: Tensor, classes: Sequence[str]
) -> Table:
    f1 = 200 * (given & labels).sum(0) / (given.sum(0) + labels.sum(0)).clamp(min=1)
    commonest = labels.sum(0).argsort(descending=True, stable=True)[:_MOST_ROWS].tolist()
    rows = [[classes[n], f"{calibration.thresholds[n]:.2f}", f"{f1[n]:.1f}"] for n in commonest]
    return Table("The thresholds of predict", [["class", "threshold", "F1"], *rows])
