"""Loads and runs models that give one vector for each image, such as logits or numbers."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from foveal.config.options import ModelOptions
from foveal.data.config import Preprocessing
from foveal.data.reader import S
from foveal.data.stores.base import Images
from foveal.errors import InputError
from foveal.heads import main_output
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import ExportSpec, LoadedModel, Prediction, Predictor, StandIn
from foveal.models.create import load_into
from foveal.models.embedding import recording_embeddings
from foveal.models.fused_probe import build_probe
from foveal.models.ref import ModelRef, blaming_size, count_outputs, use_channels_last


class Explanation(NamedTuple):
    caption: str
    effect: Callable[[Tensor], Tensor]
    """From the outputs for partly hidden copies of the image, how much each hidden part matters."""


class PooledPredictor(Predictor[S]):
    """Opens what a `PooledBuilder` has trained. A subclass gives `evaluate` and `predict`."""

    @classmethod
    def load(
        cls,
        ref: ModelRef,
        args: dict[str, Any],
        preprocessing: Preprocessing,
        options: ModelOptions,
    ) -> LoadedModel:
        config, name, size = ref.card, ref.architecture.name, preprocessing.image_size
        if config is None:
            raise InputError(f"{ref.weights} does not name its outputs. Give its model folder.")
        count = len(config.classes)
        module = ref.architecture.build(args | {"num_classes": count * (config.probe == "none")})
        if config.probe != "none":
            with blaming_size(name, size):
                module = build_probe(module, config.probe, size, count)
        load_into(module, name, ref.tensors, ref.weights, head="required")
        if ref.suits_channels_last:
            use_channels_last(module)
        count_outputs(module, name, size)
        return LoadedModel(
            module,
            preprocessing,
            ref.suits_channels_last,
            config.classes,
            config.task_args,
            calibration=config.calibration,
        )

    def export_spec(self) -> ExportSpec:
        metadata = {"outputs": json.dumps(self.model.classes)}
        return ExportSpec(
            lambda module, images: main_output(module(images)),
            ("outputs",),
            metadata,
            stand_in=lambda file: StandIn(lambda images: file(images)[0]),
        )

    def output_names(self) -> Sequence[str]:
        return self.model.classes

    def explanation(self, outputs: Tensor, column: int | None) -> Explanation:
        """For one of an image's outputs, or by default the one that is its answer."""
        column = column or 0
        caption = f"{self.output_names()[column]} {outputs[column]:.4g}"
        return Explanation(caption, lambda hidden: (hidden[:, column] - outputs[column]).abs())

    def predict_and_embed(self, inputs: PredictInputs) -> Iterator[tuple[Prediction, Tensor]]:
        rows = deque[Tensor]()
        with recording_embeddings(self.model.module) as passes:
            for prediction in self.predict(inputs):
                while passes:
                    rows.extend(passes.pop(0).cpu())
                yield prediction, rows.popleft()

    def outputs(self, images: Images) -> Iterator[tuple[int, NDArray[np.float32], str | None]]:
        """Yield each image's index, the model's outputs, and the reason if they are of no use."""
        module = self.model.module
        for index, row, error in self.run_batches(
            images, lambda batch: main_output(module(self.normalize(batch["image"]))).float()
        ):
            yield index, row, error or (None if np.isfinite(row).all() else "the model gives NaN")
