"""Loads a masked autoencoder, scores it and draws its reconstructions."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from foveal.config.options import ModelOptions
from foveal.data.config import Preprocessing
from foveal.data.samples import Samples
from foveal.errors import InputError
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import Evaluation, ExportSpec, LoadedModel, Prediction, Predictor
from foveal.inference.responses import Response, png_uri
from foveal.inference.writers import Drawing, write_drawings
from foveal.models.create import load_into
from foveal.models.embedding import embed
from foveal.models.mae.autoencoder import MaskedAutoencoder
from foveal.models.mae.key_maps import has_decoder
from foveal.models.ref import ModelRef, is_autoencoder
from foveal.models.weights import stored_class_count
from foveal.tasks.mae import MaeConfig
from foveal.tasks.mae.task import MaskedModelling

log = logging.getLogger(__name__)


class MaeResponse(Response):
    picture: str
    """A data URI of a PNG: the image, its visible patches and its reconstruction, side by side."""


class MaePredictor(Predictor[Samples]):
    @classmethod
    def recognizes(cls, ref: ModelRef) -> bool:
        if ref.file is None or not is_autoencoder(ref.architecture.name):
            return False
        with torch.device("meta"):
            classifier = ref.architecture.build({"num_classes": 1})
        return has_decoder(ref.tensors) or not stored_class_count(classifier, dict(ref.tensors))

    @classmethod
    def load(
        cls,
        ref: ModelRef,
        args: dict[str, Any],
        preprocessing: Preprocessing,
        options: ModelOptions,
    ) -> LoadedModel:
        given = options.model_dump(include=set(MaeConfig.model_fields), exclude_none=True)
        if not has_decoder(ref.tensors):
            args = {k: v for k, v in args.items() if not k.startswith("decoder")} | {
                "num_classes": 0
            }
        else:
            args |= {"decoder": True}
            if ref.card is None and "normalize_targets" not in given:
                log.warning(
                    "The weights don't say what they predict, so it is taken to be plain pixels. "
                    "Facebook's main weights need --normalize-targets."
                )
        module = ref.architecture.build(args)
        load_into(module, ref.architecture.name, ref.tensors, ref.weights, head="required")
        stored = ref.card.task_args if ref.card else {}
        return LoadedModel(module, preprocessing, task_args=stored | given)

    def evaluate(self, samples: Samples) -> Evaluation:
        scores = self.run_evaluation(self._task(), self.dataset(samples.images))
        return Evaluation(scores.metrics, {"per_class": []})

    def predict(self, inputs: PredictInputs) -> Iterator[Prediction]:
        task = self._task()
        if task.config.normalize_targets:
            log.info(
                "This model predicts patches without their brightness and contrast. The pictures "
                "guess those from the visible patches nearby, and use nothing that was hidden."
            )
        for index, picture, error in self.run_batches(
            inputs.images, lambda batch: task.draw(self.model.module, batch)
        ):
            path = inputs.images.name(index)
            yield Prediction(path, error=error, picture=None if error else picture)

    def response(self, prediction: Prediction) -> Response:
        assert prediction.picture is not None
        return MaeResponse(picture=png_uri(prediction.picture))

    @property
    def serving_batch_size(self) -> int:
        """An image's place in the batch decides which patches are hidden."""
        return 1

    def write(
        self, predictions: Iterable[Prediction], inputs: PredictInputs, out: Path | None
    ) -> Path:
        drawings = (
            Drawing(
                (p.path, p.error), Path(p.path).stem, {} if p.picture is None else {"": p.picture}
            )
            for p in predictions
        )
        return write_drawings(drawings, out or Path("reconstructions"))

    def export_spec(self) -> ExportSpec:
        return ExportSpec(embed, ("features",))

    def _task(self) -> MaskedModelling:
        module = self.model.module
        if not isinstance(module, MaskedAutoencoder):
            raise InputError(
                "These weights have no decoder and no classifier, so there is nothing to draw or "
                "score. They can be fine-tuned, probed, or asked for --features."
            )
        config = MaeConfig.parse(self.model.task_args)
        return MaskedModelling(self.normalize, config, module.patch_count)
