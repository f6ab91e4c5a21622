"""Loads a detector, scores it, and writes its boxes."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from foveal.config.options import InferenceOptions, ModelOptions
from foveal.data.config import ImageSize, Preprocessing
from foveal.data.images.codes import Colour
from foveal.distributed import DistContext
from foveal.errors import InputError
from foveal.files import write_text
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import Evaluation, ExportSpec, LoadedModel, Prediction, Predictor
from foveal.inference.writers import Drawing, is_json_lines, write_drawings, write_records
from foveal.models.hub_backbone import published_longest_side
from foveal.models.ref import ModelRef
from foveal.reporting.text import one_line
from foveal.spec import TaskSpec
from foveal.tasks.detection import SPEC
from foveal.tasks.detection.answers import (
    DetectionPrediction,
    DetectionResponse,
    write_coco_results,
)
from foveal.tasks.detection.config import ModelFacts, PredictConfig
from foveal.tasks.detection.data.reader import in_classes
from foveal.tasks.detection.data.samples import CLASS, DetectionSamples
from foveal.tasks.detection.datasets import WholeImages
from foveal.tasks.detection.export import ExportedDetector, difference, final_boxes
from foveal.tasks.detection.matching import CONFIDENCE
from foveal.tasks.detection.models.create import HeadSpec, build_model, load_detector
from foveal.tasks.detection.pictures import class_colours
from foveal.tasks.detection.report import threshold_note
from foveal.tasks.detection.scores import Ranking, class_table, percent
from foveal.tasks.detection.task import Detection
from foveal.tasks.detection.views import Framing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedDetector(LoadedModel):
    framing: Framing = field(kw_only=True)
    ids: Sequence[int] = field(kw_only=True)
    threshold: float = field(kw_only=True)


class DetectionPredictor(Predictor[DetectionSamples]):
    model: LoadedDetector
    number_format = ".9g"
    passes_whole_batches = False

    def __init__(
        self, spec: TaskSpec, model: LoadedDetector, options: InferenceOptions, dist: DistContext
    ) -> None:
        super().__init__(spec, model, options, dist)
        self._task = Detection(self.normalize, len(model.classes), self._batch_size)
        if model.framing.tile_scale or model.framing.longest_side:
            self._batch_size = 1  # One image can be any number of tiles, or of any shape.

    @classmethod
    def recognizes(cls, ref: ModelRef) -> bool:
        return ref.architecture.name.startswith("hf:") and SPEC.owns(
            ref.architecture.self_contained({})
        )

    @classmethod
    def load(
        cls,
        ref: ModelRef,
        args: dict[str, Any],
        preprocessing: Preprocessing,
        options: ModelOptions,
    ) -> LoadedDetector:
        if (head := HeadSpec.stored_in(ref)) is None:
            raise InputError(f"{ref.weights} has no head for boxes. Train it on boxes first.")
        if options.crop_ratio not in (None, 1):
            raise InputError(
                "crop_ratio has no effect on boxes, which may lie anywhere in an image."
            )
        given, longest = getattr(options, "detection", PredictConfig()), None
        facts = ModelFacts.parse(ref.card.task_args) if ref.card else None
        if facts is None:
            args = ref.architecture.self_contained(args)
            is_as_published = not (given.tiles or options.image_size)
            longest = published_longest_side(ref.architecture.name) if is_as_published else None
            fit = "squash" if preprocessing.fit == "squash" else "pad"
            # Every detector's image processor has this filter, and few say so in their files.
            changes = {"fit": fit, "interpolation": options.interpolation or "bilinear"}
            preprocessing = preprocessing.model_copy(update=changes | {"crop_ratio": 1.0})
        module = build_model(ref, args, preprocessing.image_size, head, pretrained=facts is None)
        if facts:
            load_detector(module, ref, head, head)
        scale = given.scale or (facts.usual_scale if facts else 1)
        return LoadedDetector(
            module,
            preprocessing,
            ref.suits_channels_last,
            head.classes,
            framing=Framing(preprocessing, scale if given.tiles else None, longest),
            ids=facts.ids if facts else range(len(head.classes)),
            threshold=module.threshold.item() if given.threshold is None else given.threshold,
        )

    @classmethod
    def benchmark(
        cls, ref: ModelRef, args: dict[str, Any], size: ImageSize, count: int
    ) -> tuple[nn.Module, list[Tensor]]:
        args = ref.architecture.self_contained(ref.stored_args() | args)
        fresh = HeadSpec("own" if SPEC.owns(args) else "light", None, ("object",))
        return build_model(ref, args, size, HeadSpec.stored_in(ref) or fresh, pretrained=False), []

    def evaluate(self, samples: DetectionSamples) -> Evaluation:
        model = self.model
        samples = in_classes(samples, self._ids, "The model")
        scores = self.run_evaluation(
            self._task, WholeImages(samples.images, model.framing, samples)
        )
        ranking = Ranking(scores.totals | scores.rows)
        classes, sizes = ranking.per_class(model.classes, model.threshold), ranking.by_size()
        details = {"per_class": classes, "per_size": sizes, "threshold": model.threshold}
        by_size = ", ".join(f"{name} {percent(ap)}" for name, ap in sizes.items())
        notes = [f"mAP by size: {by_size}.", threshold_note(model.threshold)]
        return Evaluation(scores.metrics, details, class_table(classes), notes)

    def predict(self, inputs: PredictInputs) -> Iterator[DetectionPrediction]:
        images, model = WholeImages(inputs.images, self.model.framing), self.model
        for index, found, error in self.run_dataset(
            images, partial(self._task.detect, model.module)
        ):
            if error is not None or not np.isfinite(found).all():
                yield DetectionPrediction(images.name(index), error=error or "the model gives NaN")
                continue
            shown = found[found[:, CONFIDENCE] >= model.threshold]
            yield DetectionPrediction(
                images.name(index),
                boxes=shown[:, :4],
                labels=tuple(model.classes[int(label)] for label in shown[:, CLASS]),
                confidences=tuple(shown[:, CONFIDENCE].tolist()),
            )

    def response(self, prediction: Prediction) -> DetectionResponse:
        assert isinstance(prediction, DetectionPrediction)
        return DetectionResponse(
            boxes=prediction.boxes.tolist(),
            labels=[*prediction.labels],
            confidences=[*prediction.confidences],
        )

    def write(
        self, predictions: Iterable[Prediction], inputs: PredictInputs, out: Path | None
    ) -> Path | None:
        answers = cast(Iterable[DetectionPrediction], predictions)
        if out is None or out.suffix.lower() == ".csv" or is_json_lines(out):
            records = (
                r | inputs.flag_of(each.unfamiliar) for each in answers for r in each.records()
            )
            return write_records(records, out, self.number_format)
        if out.suffix.lower() == ".json":
            return write_coco_results(filter(_is_read, answers), self._ids, out)
        if out.suffix and not out.is_dir():
            raise InputError(f"{out} should be a folder, or end in .csv, .jsonl or .json.")
        names, text = out / "classes.txt", "".join(f"{one_line(n)}\n" for n in self.model.classes)
        if names.is_file() and names.read_bytes().splitlines() != text.encode().splitlines():
            raise InputError(f"{names} lists other classes than the model's. Choose another --out.")
        write_drawings(self._drawings(answers, inputs), out)
        write_text(names, text)
        return out

    def export_spec(self) -> ExportSpec:
        if self.model.framing.longest_side:
            log.warning(
                "An export takes one size, so it answers as `predict` does with --image-size, "
                "and not at each image's own shape."
            )
        metadata = {
            "classes": json.dumps(self.model.classes),
            "threshold": str(self.model.threshold),
            "outputs": (
                "boxes as x0, y0, x1, y1 in the input's pixels, the surest first; keep those whose "
                "confidence reaches 'threshold'"
            ),
        }
        return ExportSpec(
            final_boxes,
            ("boxes", "labels", "confidences"),
            metadata,
            difference=difference,
            script=Path(__file__).with_name("standalone.py"),
            stand_in=ExportedDetector,
        )

    def colours(self) -> Sequence[Colour]:
        return class_colours(len(self.model.classes))

    @property
    def _ids(self) -> dict[str, int]:
        return dict(zip(self.model.classes, self.model.ids, strict=True))

    def _drawings(
        self, answers: Iterable[DetectionPrediction], inputs: PredictInputs
    ) -> Iterator[Drawing]:
        for index, each in enumerate(answers):
            if each.error is None:
                yield each.drawing(inputs.images.open(index), self.model.classes)
            else:
                yield Drawing((each.path, each.error), "", {})


def _is_read(prediction: Prediction) -> bool:
    if prediction.error is not None:
        log.warning(f"{prediction.path} is left out: {prediction.error}.")
    return prediction.error is None
