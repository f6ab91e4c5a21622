"""Loads a referring model, scores it and draws the masks that sentences refer to."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from foveal.config.options import ModelOptions
from foveal.data.config import ImageSize, Preprocessing
from foveal.data.images.decode import Pixels
from foveal.data.images.masks import Bitmap
from foveal.errors import InputError
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import (
    Evaluation,
    ExportSpec,
    LoadedModel,
    Prediction,
    Predictor,
    StandIn,
)
from foveal.inference.resources import samples_that_fit
from foveal.inference.responses import Response, png_uri
from foveal.inference.writers import Drawing, write_drawings
from foveal.models.cgformer.parts import find_text
from foveal.models.create import load_into
from foveal.models.ref import ModelRef, use_channels_last
from foveal.reporting.pictures import overlay
from foveal.tasks.referring import ReferringConfig
from foveal.tasks.referring.dataset import SentenceDataset, tokenize
from foveal.tasks.referring.samples import ReferringSamples
from foveal.tasks.referring.task import Referring, mask_at

_EXAMPLES = ("the man in red", "a small dog on the left of the table", "cup")


@dataclass(frozen=True)
class LoadedWithTokenizer(LoadedModel):
    tokenizer: Tokenizer = field(kw_only=True)


class ReferringResponse(Response):
    text: str
    """The sentence that was sent."""
    mask: str
    """A data URI of a grey PNG at the upright image's size: 255 on the object, and 0 elsewhere."""


class ReferringPredictor(Predictor[ReferringSamples]):
    model: LoadedWithTokenizer

    @classmethod
    def load(
        cls,
        ref: ModelRef,
        args: dict[str, Any],
        preprocessing: Preprocessing,
        options: ModelOptions,
    ) -> LoadedWithTokenizer:
        name, stored = ref.architecture.name, ref.card
        if ref.file is None:
            raise InputError(f"Only the parts of '{name}' are pretrained. Train it on masks first.")
        if preprocessing.crop_ratio != 1:
            raise InputError("crop_ratio has no effect on masks, which cover the whole image.")
        if stored and args["text_encoder"] != stored.model_args["text_encoder"]:
            raise InputError(f"text_encoder has no effect, because {ref.weights} has its own.")
        config = ReferringConfig.parse(stored.task_args if stored else {})
        text = find_text(name, args, ref.file, config.text_length)
        module = ref.architecture.build(args | {"text_encoder": text.config})
        load_into(module, name, ref.tensors, ref.weights)
        use_channels_last(module)
        return LoadedWithTokenizer(module, preprocessing, tokenizer=text.tokenizer)

    @classmethod
    def batch_size(cls, preprocessing: Preprocessing, device: torch.device) -> int:
        """The mask head works at the image's full size, and takes some four times the memory."""
        return samples_that_fit(preprocessing.shape, 4)

    @classmethod
    def benchmark(
        cls, ref: ModelRef, args: dict[str, Any], size: ImageSize, count: int
    ) -> tuple[nn.Module, list[Tensor]]:
        config = ReferringConfig.parse(ref.card.task_args if ref.card else {})
        ones = torch.ones(count, config.text_length, dtype=torch.int64)
        return ref.architecture.build(ref.stored_args() | args), [ones, ones]

    def evaluate(self, samples: ReferringSamples) -> Evaluation:
        dataset = SentenceDataset(samples, self.model.preprocessing, self.model.tokenizer)
        scores = self.run_evaluation(Referring(self.normalize), dataset)
        return Evaluation(scores.metrics, {"per_class": []})

    def predict(self, inputs: PredictInputs) -> Iterator[Prediction]:
        task = Referring(self.normalize)

        def segment(batch: Mapping[str, Tensor]) -> Tensor:
            texts = [inputs.texts[index] for index in batch["label"].tolist()]
            words = tokenize(self.model.tokenizer, texts)
            words = {name: tensor.to(self.dist.device) for name, tensor in words.items()}
            return task.segment(self.model.module, {**batch, **words})[0]

        for index, logits, error in self.run_batches(inputs.images, segment):
            path, text = inputs.images.name(index), inputs.texts[index]
            if error is not None or np.isnan(logits).any():
                yield Prediction(path, error=error or "the model gives NaN", text=text)
            else:
                image = np.asarray(inputs.images.open(index))
                mask = mask_at(torch.from_numpy(logits), image.shape[:2]).numpy()
                picture = self.overlay(image, mask) if inputs.overlays else None
                yield Prediction(path, picture=picture, text=text, mask=mask)

    def overlay(self, image: Pixels, mask: Bitmap) -> Pixels:
        return overlay(image, mask)

    def response(self, prediction: Prediction) -> Response:
        assert prediction.text is not None
        assert prediction.mask is not None
        return ReferringResponse(
            text=prediction.text, mask=png_uri(prediction.mask * np.uint8(255))
        )

    @property
    def serving_batch_size(self) -> int:
        return 1 if self.model.module.eval_noise else super().serving_batch_size

    def write(
        self, predictions: Iterable[Prediction], inputs: PredictInputs, out: Path | None
    ) -> Path:
        return write_drawings(map(_drawing, predictions), out or Path("masks"))

    def embed(self, inputs: PredictInputs) -> NoReturn:
        raise InputError("This model's features depend on a sentence, so images have no embedding.")

    def export_spec(self) -> ExportSpec:
        if self.model.module.eval_noise:
            raise InputError(
                "Random answers cannot be checked. Give --model-args eval_noise=false."
            )
        tokenizer = self.model.tokenizer
        return ExportSpec(
            lambda module, *inputs: module(*inputs).logits,
            ("logits",),
            {"tokenizer": tokenizer.to_str()},
            lambda count: tokenize(tokenizer, _EXAMPLES[:count]),
            script=Path(__file__).with_name("standalone.py"),
            stand_in=_stand_in,
            dataset=lambda samples: SentenceDataset(samples, self.model.preprocessing, tokenizer),
        )


def _stand_in(file: Callable[..., list[Tensor]]) -> StandIn:
    def forward(*inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        (logits,) = file(*inputs)
        return logits, [logits] * 3  # Only the loss reads the groups, and it is not reported.

    return StandIn(forward)


def _drawing(each: Prediction) -> Drawing:
    words = "-".join(re.findall(r"\w+", each.text or ""))
    # File names are limited in bytes.
    stem = f"{Path(each.path).stem}-{words}".encode(errors="replace")[:200].decode(errors="ignore")
    if each.mask is None or each.picture is None:
        return Drawing((each.path, each.text, each.error), stem, {})
    pictures = {"": each.mask * np.uint8(255), "-overlay": each.picture}
    return Drawing((each.path, each.text), stem, pictures)
