"""Loads a classifier, scores it and labels images."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.config.options import ModelOptions
from foveal.data.config import Preprocessing
from foveal.data.reader import Reader
from foveal.data.samples import LabelledSamples
from foveal.errors import InputError
from foveal.heads import main_output
from foveal.inference.inputs import PredictInputs
from foveal.inference.pooled import Explanation, PooledPredictor
from foveal.inference.predictor import Evaluation, ExportSpec, LoadedModel, Prediction, StandIn
from foveal.inference.responses import Response
from foveal.inference.writers import is_json_lines, write_records
from foveal.models.create import load_into
from foveal.models.ref import ModelRef, count_outputs, is_autoencoder, use_channels_last
from foveal.models.weights import stored_class_count
from foveal.reporting.class_scores import accuracy_interval
from foveal.reporting.text import tenths
from foveal.tasks.classification.calibration import Calibration
from foveal.tasks.classification.class_order import are_row_numbers, name_rows
from foveal.tasks.classification.class_subset import choose_columns
from foveal.tasks.classification.data import match_classes
from foveal.tasks.classification.task import Classifier, MultiLabelTask, class_scores


@dataclass(frozen=True)
class LoadedClassifier(LoadedModel):
    knows_classes: bool = True
    """False for a bare weights file, whose classes are only numbered."""
    titles: dict[str, str] = field(default_factory=dict)
    """Plain names for classes that are codes, as ImageNet's are."""

    @property
    def is_multi_label(self) -> bool:
        return bool(self.task_args.get("multi_label"))

    def title(self, label: int) -> str:
        return self.titles.get(self.classes[label], self.classes[label])

    def classes_for(self, found: tuple[str, ...], is_scoring: bool = False) -> tuple[str, ...]:
        """The names to match the data's classes against."""
        count, flag = len(self.classes), "--classes" if is_scoring else None
        if not self.knows_classes:
            return name_rows(count, found, flag)
        # A few numbers are more often digits than ImageNet's classes, and would teach nonsense.
        if self.titles and are_row_numbers(found, count) and (is_scoring or len(found) == count):
            return name_rows(count, found, flag, is_imagenet=True)
        return self.classes


class Candidate(Response):
    label: str
    """A class's name."""
    confidence: float
    """Its probability."""


class ClassificationResponse(Response):
    label: str
    """The likeliest class. A multi-label model joins all that it finds with semicolons."""
    confidence: float
    """From 0 to 1."""
    top: list[Candidate]
    """The likeliest classes, in order."""


class ClassificationPredictor(PooledPredictor[LabelledSamples]):
    model: LoadedClassifier

    @classmethod
    def load(
        cls,
        ref: ModelRef,
        args: dict[str, Any],
        preprocessing: Preprocessing,
        options: ModelOptions,
    ) -> LoadedClassifier:
        architecture = ref.architecture
        if is_autoencoder(architecture.name):
            args = {name: value for name, value in args.items() if not name.startswith("decoder")}
        if ref.card is not None:
            return LoadedClassifier(**vars(super().load(ref, args, preprocessing, options)))
        if ref.file is None:
            module = architecture.build(args, pretrained=True)
        elif count := stored_class_count(architecture.build(args), ref.tensors):
            module = architecture.build(args | {"num_classes": count})
            load_into(module, architecture.name, ref.tensors, ref.weights, head="required")
        else:
            raise InputError(f"{ref.weights} has no classifier for '{architecture.name}'.")
        if ref.suits_channels_last:
            use_channels_last(module)
        count = count_outputs(module, architecture.name, preprocessing.image_size)
        model = LoadedClassifier(module, preprocessing, ref.suits_channels_last)
        if len(titles := architecture.pretrained_classes()) == count:
            return replace(model, classes=tuple(titles), titles=titles)
        if ref.file is None:
            raise InputError(
                f"The pretrained '{architecture.name}' has no known classes. Train it first."
            )
        return replace(model, classes=tuple(map(str, range(count))), knows_classes=False)

    @cached_property
    def _calibration(self) -> Calibration:
        return Calibration.stored(self.model.calibration, len(self.model.classes))

    def adapt(self, reader: Reader[LabelledSamples]) -> Reader[LabelledSamples]:
        is_unset = reader.config.multi_label is None
        return (
            reader.with_fields(multi_label=True)
            if self.model.is_multi_label and is_unset
            else reader
        )

    def evaluate(self, samples: LabelledSamples, classes: str | None = None) -> Evaluation:
        """With `classes`, only some of the model's classes compete."""
        model, columns = self.model, None
        is_by_name = classes in (None, "data")
        names = model.classes_for(samples.classes, True) if is_by_name else model.classes
        if classes is not None:
            chosen = choose_columns(classes, names, model.knows_classes, samples.classes)
            names, columns = (
                tuple(chosen),
                torch.tensor([*chosen.values()], device=self.dist.device),
            )
        matched = match_classes(samples, names, self.model.is_multi_label)
        task = (MultiLabelTask if matched.is_multi_label else Classifier)(self.normalize, columns)
        scores = self.run_evaluation(task, self.dataset(matched.images, matched.labels))
        metrics, per_class = scores.metrics, class_scores(matched, scores.rows)
        metrics["skipped"] += len(samples) - len(matched)

        details: dict[str, Any] = {"per_class": [each._asdict() for each in per_class]}
        header = ["class", "images", "precision", "recall", "AP"]
        table = [header, *([name, str(n), *map(tenths, rest)] for name, n, *rest in per_class)]
        if matched.is_multi_label:
            return Evaluation(metrics, details, table)
        low, high = details["top1_interval"] = accuracy_interval(metrics)
        note = f"top1 is between {low:.1f} and {high:.1f}, with 95% confidence"
        return Evaluation(metrics, details, [row[:-1] for row in table], [note])

    def predict(self, inputs: PredictInputs) -> Iterator[Prediction]:
        title, is_multi_label = self.model.title, self.model.is_multi_label
        for index, row, error in self.outputs(inputs.images):
            path, logits = inputs.images.name(index), torch.from_numpy(row)
            if error is not None:
                yield Prediction(path, error=error)
                continue
            logits = self._calibration(logits)
            probs = (logits.sigmoid() if is_multi_label else logits.softmax(0)).numpy()
            order = np.argsort(-probs, kind="stable")
            top = tuple((title(n), float(probs[n])) for n in order[: inputs.top_k])
            label, confidence = top[0]
            if is_multi_label:
                # The answer is as confident as its least confident yes or no.
                is_given = probs > (self._calibration.thresholds or 0.5)
                label = ";".join(title(n) for n in order[is_given[order]])
                confidence = float(np.where(is_given, probs, 1 - probs).min())
            yield Prediction(path, label, confidence, top=top)

    def response(self, prediction: Prediction) -> Response:
        assert prediction.label is not None
        assert prediction.confidence is not None
        top = [Candidate(label=label, confidence=p) for label, p in prediction.top]
        return ClassificationResponse(
            label=prediction.label, confidence=prediction.confidence, top=top
        )

    def write(
        self, predictions: Iterable[Prediction], inputs: PredictInputs, out: Path | None
    ) -> Path | None:
        # With several labels to an image, "label" is not the likeliest one, so that is listed too.
        first = 1 if self.model.is_multi_label else 2
        ranks = range(first, min(inputs.top_k, len(self.model.classes)) + 1)

        def top_k(each: Prediction) -> dict[str, Any]:
            if inputs.top_k == 1:
                return {}
            if is_json_lines(out):
                return {"top": [{"label": label, "confidence": p} for label, p in each.top]}
            pairs = {rank: each.top[rank - 1] if each.top else (None, None) for rank in ranks}
            return {
                f"{name}_{rank}": value
                for rank, pair in pairs.items()
                for name, value in zip(("label", "confidence"), pair, strict=True)
            }

        records = (
            self.record(each) | top_k(each) | inputs.flag_of(each.unfamiliar)
            for each in predictions
        )
        return write_records(records, out, self.number_format)

    def output_names(self) -> list[str]:
        return [*map(self.model.title, range(len(self.model.classes)))]

    def explanation(self, outputs: Tensor, column: int | None) -> Explanation:
        label = int(outputs.argmax()) if column is None else column

        def log_odds(logits: Tensor) -> Tensor:  # A probability near 1 would hardly move.
            logits = self._calibration(logits)
            others = logits.index_fill(1, torch.tensor(label), -torch.inf).logsumexp(1)
            return logits[:, label] - (0 if self.model.is_multi_label else others)

        whole = log_odds(outputs[None])
        caption = f"{self.model.title(label)} ({whole.sigmoid().item():.0%})"
        return Explanation(caption, lambda hidden: whole - log_odds(hidden))

    def export_spec(self) -> ExportSpec:
        metadata = {
            "classes": json.dumps(self.output_names()),
            "activation": "sigmoid" if self.model.is_multi_label else "softmax",
        }
        calibration = self._calibration
        if calibration.thresholds:
            metadata["thresholds"] = json.dumps(calibration.thresholds)
        return ExportSpec(
            lambda module, images: calibration(main_output(module(images))),
            ("logits",),
            metadata,
            script=Path(__file__).with_name("standalone.py"),
            stand_in=lambda file: StandIn(lambda images: calibration.undone(file(images)[0])),
        )
