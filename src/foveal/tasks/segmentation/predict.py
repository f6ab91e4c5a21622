"""Loads a segmentation model, scores it, and writes masks and overlays."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.config.options import InferenceOptions, ModelOptions
from foveal.data.config import AugmentConfig, ImageSize, Preprocessing
from foveal.data.images.codes import Colour
from foveal.data.images.decode import Pixels
from foveal.data.reader import Reader
from foveal.distributed import DistContext
from foveal.errors import InputError, listing
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import (
    Evaluation,
    ExportSpec,
    LoadedModel,
    Prediction,
    Predictor,
    StandIn,
)
from foveal.inference.responses import Response, png_uri
from foveal.inference.writers import Drawing, write_drawings
from foveal.models.dense import resize
from foveal.models.ref import ModelRef
from foveal.spec import TaskSpec
from foveal.tasks.segmentation.config import OVERLAP, ModelFacts, SegmentationConfig, TileConfig
from foveal.tasks.segmentation.data.legend import IGNORE, Legend
from foveal.tasks.segmentation.data.reader import SegmentationReader
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.datasets import TileDataset, Tiles, WholeImages
from foveal.tasks.segmentation.models.create import (
    Decoder,
    build_model,
    implied_args,
    load_segmenter,
)
from foveal.tasks.segmentation.pictures import overlay, palette_image
from foveal.tasks.segmentation.scores import class_table, per_class
from foveal.tasks.segmentation.task import Segmentation
from foveal.tasks.segmentation.tiling import Tiling

log = logging.getLogger(__name__)

_FAR_SMALLER = 4
# As mmsegmentation scores its ADE20K models.
_PUBLISHED_SIDE = 512


@dataclass(frozen=True)
class LoadedSegmenter(LoadedModel):
    tiling: Tiling = field(kw_only=True)
    legend: Legend = field(kw_only=True)
    facts: ModelFacts | None = field(kw_only=True)
    """None for a bare file of weights."""


class MaskClass(Response):
    index: int
    """Its value in the mask."""
    label: str
    """Its name."""
    color: str
    """Its colour in the mask's palette, as #rrggbb."""
    pixels: int
    """How many pixels it covers."""


class SegmentationResponse(Response):
    mask: str
    """A data URI of a palette PNG at the upright image's size. Its values are class indices."""
    classes: list[MaskClass]
    """Those that are in the mask, the largest first."""


class SegmentationPredictor(Predictor[SegmentationSamples]):
    model: LoadedSegmenter
    passes_whole_batches = False

    def __init__(
        self, spec: TaskSpec, model: LoadedSegmenter, options: InferenceOptions, dist: DistContext
    ) -> None:
        super().__init__(spec, model, options, dist)
        weights = torch.ones(len(model.classes))
        self._task = Segmentation(self.normalize, model.tiling, self._batch_size, weights)
        if model.tiling.config.tiles:
            self._batch_size = 1

    @classmethod
    def recognizes(cls, ref: ModelRef) -> bool:
        return Decoder.stored_in(ref) is not None

    @classmethod
    def load(
        cls,
        ref: ModelRef,
        args: dict[str, Any],
        preprocessing: Preprocessing,
        options: ModelOptions,
    ) -> LoadedSegmenter:
        if (decoder := Decoder.stored_in(ref)) is None:
            raise InputError(f"{ref.weights} has no decoder for masks. Train it on masks first.")
        if options.crop_ratio not in (None, 1):
            raise InputError("crop_ratio has no effect on masks, which cover the whole image.")
        facts = ModelFacts.parse(ref.card.task_args) if ref.card else None
        changes: dict[str, Any] = {"crop_ratio": 1.0, "fit": "squash"}
        if facts is None:
            size = changes["image_size"] = options.image_size or _PUBLISHED_SIDE
            changes["interpolation"] = options.interpolation or "bilinear"
            args = implied_args(ref) | args | ref.architecture.size_options(size)
        preprocessing = preprocessing.model_copy(update=changes)
        given = getattr(options, "segmentation", TileConfig())
        published = TileConfig(tiles=True, shorter_side=min(preprocessing.shape), overlap=OVERLAP)
        tiling = Tiling(
            preprocessing, facts.tiling_with(given) if facts else published.changed_by(given)
        )
        module = build_model(ref, args, preprocessing.image_size, decoder, pretrained=False)
        load_segmenter(module, ref, decoder, decoder)
        return LoadedSegmenter(
            module,
            preprocessing,
            ref.suits_channels_last,
            decoder.classes,
            tiling=tiling,
            legend=Legend.parse(facts.legend) if facts else Legend.of_names(decoder.classes),
            facts=facts,
        )

    @classmethod
    def benchmark(
        cls, ref: ModelRef, args: dict[str, Any], size: ImageSize, count: int
    ) -> tuple[nn.Module, list[Tensor]]:
        decoder = Decoder.stored_in(ref) or Decoder("light", None, ("background", "object"))
        return build_model(ref, ref.stored_args() | args, size, decoder, pretrained=False), []

    def adapt(self, reader: Reader[SegmentationSamples]) -> Reader[SegmentationSamples]:
        assert isinstance(reader, SegmentationReader)
        if self.model.facts is None and "0" in reader.options.ignore:  # As in ADE20K.
            return reader.with_legend(Legend.of_names(self.model.classes, first=1))
        return reader.with_legend(self.model.legend)

    def evaluate(self, samples: SegmentationSamples) -> Evaluation:
        model, names = self.model, samples.legend.names
        if names != model.classes:
            raise InputError(
                f"The model has the classes {listing(model.classes)}, and the masks "
                f"{listing(names)}."
            )
        task = replace(self._task, unscored=_ignored_classes(model.legend, samples.legend))
        scores = self.run_evaluation(task, WholeImages(samples.images, model.tiling, samples))
        classes = per_class(scores.totals["confusion"], names)
        classes = [each for row, each in enumerate(classes) if row not in task.unscored]
        return Evaluation(scores.metrics, {"per_class": classes}, class_table(classes))

    def predict(self, inputs: PredictInputs) -> Iterator[Prediction]:
        images, has_warned = WholeImages(inputs.images, self.model.tiling), False
        segment = partial(self._task.segment, self.model.module)
        for index, classes, error in self.run_dataset(images, segment):
            path, mask = images.name(index), classes.numpy()
            if error is not None or mask.max() == IGNORE:
                yield Prediction(path, error=error or "the model gives NaN")
                continue
            has_warned = has_warned or self._warn_if_shrunk(path, mask.size)
            picture = None
            if inputs.overlays:
                picture = self.overlay(np.asarray(inputs.images.open(index)), mask)
            yield Prediction(path, picture=picture, mask=mask)

    def overlay(self, image: Pixels, mask: Pixels) -> Pixels:
        return overlay(image, mask, self.model.legend)

    def response(self, prediction: Prediction) -> Response:
        assert prediction.mask is not None
        mask = palette_image(prediction.mask.view(np.uint8), self.model.legend)
        rows = zip(self.model.classes, self.model.legend.colours, mask.histogram(), strict=False)
        found = [
            MaskClass(index=index, label=label, color=f"#{bytes(colour).hex()}", pixels=pixels)
            for index, (label, colour, pixels) in enumerate(rows)
            if pixels
        ]
        found.sort(key=lambda each: -each.pixels)
        return SegmentationResponse(mask=png_uri(mask), classes=found)

    def write(
        self, predictions: Iterable[Prediction], inputs: PredictInputs, out: Path | None
    ) -> Path:
        return write_drawings(map(self._drawing, predictions), out or Path("masks"))

    def export_spec(self) -> ExportSpec:
        tiling = self.model.tiling
        with torch.no_grad():
            blank = torch.zeros(1, 3, *tiling.preprocessing.shape, device=self.dist.device)
            stride = tiling.tile[0] // self.model.module(blank).shape[3]

        def stand_in(file: Callable[[Tensor], list[Tensor]]) -> StandIn:
            from foveal.tasks.segmentation.standalone import coarse

            return StandIn(lambda x: torch.from_numpy(coarse(file(x)[0].numpy(), stride)))

        metadata = {
            "stride": str(stride),
            "classes": json.dumps(self.model.classes),
            "palette": json.dumps(self.model.legend.colours),
        }
        if (config := tiling.config).tiles:
            metadata["tiles"] = config.model_dump_json(exclude_none=True, exclude={"tiles"})
            metadata["resize"] = (
                "the image as 'tiles' says; then cut it into overlapping tiles of the input's "
                "size, with black outside, and average the logits where they overlap"
            )
        return ExportSpec(
            lambda module, images: resize(module(images), images.shape[2:]),
            ("logits",),
            metadata,
            script=Path(__file__).with_name("standalone.py"),
            stand_in=stand_in,
            dataset=lambda samples: TileDataset(
                Tiles(samples, tiling), AugmentConfig(crop="none", flip=0), SegmentationConfig()
            ),
        )

    def colours(self) -> Sequence[Colour]:
        return self.model.legend.colours

    def _drawing(self, each: Prediction) -> Drawing:
        stem = Path(each.path).stem
        if each.mask is None or each.picture is None:
            return Drawing((each.path, each.error), stem, {})
        mask = palette_image(each.mask.view(np.uint8), self.model.legend)
        return Drawing((each.path,), stem, {"": mask, "-overlay": each.picture})

    def _warn_if_shrunk(self, path: str, pixels: int) -> bool:
        facts, tiling = self.model.facts, self.model.tiling
        if facts is None or tiling.config.tiles:
            return False
        factor = facts.usual_scale * math.sqrt(pixels / math.prod(tiling.tile))
        if factor >= _FAR_SMALLER:
            log.warning(
                f"{path} is shrunk {factor:.0f} times as much as the training images were. If it "
                "shows a wider scene, and not the same in more pixels, give --segmentation.tiles."
            )
        return factor >= _FAR_SMALLER


def _ignored_classes(model: Legend, data: Legend) -> tuple[int, ...]:
    """The model's classes whose pixels the data ignores."""
    return tuple(
        row
        for row, (name, values) in enumerate(zip(model.names, model.values, strict=True))
        if not data.values[row] and (name in data.ignored_names or {*values} & {*data.ignored})
    )
