"""What a report shows of the best model beyond its scores, for each task."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data.images.decode import as_image
from foveal.data.loading.dataset import BatchDataset, Request
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.loader import to_device
from foveal.data.loading.sampler import StepSampler
from foveal.data.samples import Samples
from foveal.data.transforms.normalize import Normalizer
from foveal.reporting.class_scores import ClassScore, percent
from foveal.reporting.pictures import GREEN, as_data_uri, overlay, side_by_side
from foveal.reporting.report_data import Confusion, Figure, Gallery, ReportData, Suspect
from foveal.tasks.classification.task import average_precisions
from foveal.tasks.classification.training import ClassifierTraining
from foveal.tasks.mae.task import MaskedModelling
from foveal.tasks.referring.dataset import SentenceDataset
from foveal.tasks.referring.task import Referring, mask_at

Rows = Mapping[str, Tensor]

_PICTURES, _WIDE_PICTURES, _SUSPECTS = 12, 6, 20
_BATCH = "A training batch as the model saw it"


def class_scores(samples: Samples, rows: Rows) -> list[ClassScore]:
    """For the classes that have images, or were given as an answer."""
    labels, count = samples.labels[rows["index"].numpy()], len(samples.classes)
    precisions: list[float | None] = [None] * count
    if samples.is_multi_label:
        answers = rows["logits"].numpy() > 0
        true, given, right = (flags.sum(0) for flags in (labels, answers, labels & answers))
        found = average_precisions(rows["logits"], rows["labels"])
        precisions = [None if value.isnan() else 100 * value.item() for value in found]
    else:
        answers = rows["answer"].numpy()
        true, given, right = (
            np.bincount(each, minlength=count)
            for each in (labels, answers, labels[labels == answers])
        )
    return [
        ClassScore(
            name,
            int(true[n]),
            percent(right[n], given[n]),
            percent(right[n], true[n]),
            precisions[n],
        )
        for n, name in enumerate(samples.classes)
        if true[n] or given[n]
    ]


def label_findings(
    task: ClassifierTraining,
    train: ImageDataset,
    stream: StepSampler,
    val: Samples,
    _model: nn.Module,
    rows: Rows,
) -> ReportData:
    indices = rows["index"].numpy()
    labels = val.labels[indices]
    if val.is_multi_label:
        # Each image's worst label stands for it.
        logits = rows["logits"]
        sure, worst = torch.where(rows["labels"], -logits, logits).sigmoid().max(1)
        answers, confidence = worst.numpy(), sure.numpy()
        is_wrong, usual, confusion = confidence > 0.5, np.full(len(val.classes), 0.95), None
        denies = labels[np.arange(len(labels)), answers]
    else:
        answers, confidence = rows["answer"].numpy(), rows["confidence"].numpy()
        is_wrong, denies = answers != labels, np.zeros(len(labels), np.bool_)
        # Confident learning (Northcutt et al., 2021): as sure as it usually is when it is right.
        counts, sums = (
            np.bincount(labels[~is_wrong], weights, len(val.classes))
            for weights in (None, confidence[~is_wrong])
        )
        overall = sums.sum() / counts.sum() if counts.any() else np.inf
        usual = np.maximum(0.5, np.where(counts > 0, sums / np.maximum(counts, 1), overall))
        confusion = Confusion.of(
            val.classes, Counter(zip(labels.tolist(), answers.tolist(), strict=True))
        )
    wrong = [row for row in np.argsort(-confidence, kind="stable") if is_wrong[row]]

    @cache
    def picture(row: int) -> str:
        return as_data_uri(val.images.open(indices[row]))

    def describe(row: int) -> Suspect:
        answer = f"{'not ' if denies[row] else ''}{val.classes[answers[row]]}"
        label = val.label_of(indices[row]) or "nothing"
        name = val.images.name(indices[row])
        return Suspect(name, label, answer, float(confidence[row]), picture(row))

    mistakes = [
        Figure(
            picture(row),
            f"{each.answer} ({each.confidence:.0%})",
            f"labelled {each.label}",
            each.name,
        )
        for row in wrong[:_PICTURES]
        for each in [describe(row)]
    ]
    suspects = [row for row in wrong if confidence[row] >= usual[answers[row]]]
    return ReportData(
        per_class=class_scores(val, rows),
        confusion=confusion,
        suspects=[describe(row) for row in suspects[:_SUSPECTS]],
        suspect_count=len(suspects),
        galleries=[Gallery("The most confident mistakes", mistakes)],
        batch=_label_batch(task, train, stream, val.classes),
    )


def reconstruction_findings(
    task: MaskedModelling,
    train: BatchDataset,
    stream: StepSampler,
    val: BatchDataset,
    device: torch.device,
    model: nn.Module,
    rows: Rows,
) -> ReportData:
    chosen = rows["index"].numpy()[:: max(1, len(rows["index"]) // _WIDE_PICTURES)][:_WIDE_PICTURES]
    figures = [
        Figure(as_data_uri(as_image(picture), 600), "", "", val.name(index))
        for index in chosen
        for picture in task.draw(model, _load(val, index, device)).cpu().numpy()
    ]
    title = "Reconstructions: the image, what the model was shown, and what it made of that"
    batch = [Figure(as_data_uri(as_image(i))) for i in _first_batch(train, stream)["image"].numpy()]
    return ReportData(galleries=[Gallery(title, figures, True)], batch=Gallery(_BATCH, batch))


def mask_findings(
    task: Referring,
    train: BatchDataset,
    stream: StepSampler,
    val: SentenceDataset,
    device: torch.device,
    model: nn.Module,
    rows: Rows,
) -> ReportData:
    def figure(row: int) -> Figure:
        index = int(rows["index"][row])
        image, truth = val.referents.open(val.owners[index])
        image.thumbnail((300, 300))
        logits, _ = task.segment(model, _load(val, index, device))
        pixels = np.asarray(image)
        found = mask_at(logits[0].cpu(), pixels.shape[:2]).numpy()
        wanted = np.asarray(as_image(truth[..., None] * np.uint8(255)).resize(image.size))
        pair = side_by_side(overlay(pixels, wanted[..., 0] > 127, GREEN), overlay(pixels, found))
        note = f"IoU {100 * rows['miou'][row]:.0f}"
        return Figure(as_data_uri(pair, 600), val.sentences[index], note, val.name(index))

    # One sentence for each object, or the gallery would repeat itself.
    order = rows["miou"].argsort(stable=True).tolist()
    owner: Callable[[int], int] = lambda row: val.owners[rows["index"][row]]  # noqa: E731
    worst, best = (_first_of_each(ranked, owner) for ranked in (order, order[::-1]))
    legend = "the truth in green, the answer in magenta"
    batch = _first_batch(train, stream)
    shown = zip(batch["image"].numpy(), batch["mask"].numpy(), batch["token_ids"], strict=True)
    examples = [
        Figure(
            as_data_uri(as_image(overlay(image, mask, GREEN))), val.tokenizer.decode(ids.tolist())
        )
        for image, mask, ids in shown
    ]
    return ReportData(
        galleries=[
            Gallery(f"The worst masks: {legend}", [*map(figure, worst)], True),
            Gallery("The best masks", [*map(figure, best)], True),
        ],
        batch=Gallery(_BATCH, examples),
    )


def _first_of_each(rows: list[int], owner: Callable[[int], int]) -> list[int]:
    firsts: dict[int, int] = {}
    for row in rows:
        if len(firsts) < _WIDE_PICTURES:
            firsts.setdefault(owner(row), row)
    return list(firsts.values())


def _label_batch(
    task: ClassifierTraining, train: BatchDataset, stream: StepSampler, classes: tuple[str, ...]
) -> Gallery:
    images, targets = task.prepare(_first_batch(train, stream))
    normalize = task.normalize
    assert isinstance(normalize, Normalizer)
    pixels = (images.permute(0, 2, 3, 1) * normalize.std + normalize.mean).round().clamp(0, 255)
    figures = []
    for image, target in zip(pixels.byte().numpy(), targets, strict=True):
        present = (target > target.min()).nonzero()[:, 0].tolist()
        names = [classes[number] for number in sorted(present, key=lambda n: -target[n])]
        figures.append(Figure(as_data_uri(as_image(image)), " + ".join(names)))
    return Gallery(_BATCH, figures)


def _first_batch(train: BatchDataset, stream: StepSampler) -> Any:
    return train.load(next(stream.requests(range(1), _PICTURES, range(1), _PICTURES))).batch


def _load(source: BatchDataset, index: int, device: torch.device) -> Any:
    return to_device(source.load(Request(np.array([index]), np.zeros(1, np.uint64))).batch, device)
