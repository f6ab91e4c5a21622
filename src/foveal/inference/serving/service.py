"""The model's side of the server: uploaded images in, JSON out."""

import io
import logging
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.data.images.raster import is_about_limits
from foveal.data.stores.memory import ImagesInMemory
from foveal.engine.memory import is_out_of_memory
from foveal.errors import InputError, RunError, first_line
from foveal.files import to_json
from foveal.inference.inputs import PredictInputs
from foveal.inference.predict import answers
from foveal.inference.predictor import Prediction, Predictor
from foveal.inference.responses import Response
from foveal.inference.serving.options import ServeOptions
from foveal.reporting.pictures import as_data_uri

log = logging.getLogger(__name__)

NAME = "An upload"
"""Every image's name. The one that the client gave is never used."""
PREVIEW_SIDE = 1024


class Upload(NamedTuple):
    content: bytes
    text: str | None = None
    wants_preview: bool = False


class Reply(NamedTuple):
    status: int
    json: str

    @classmethod
    def refusal(cls, status: int, detail: str) -> "Reply":
        return cls(status, to_json({"detail": detail}))


class Preview(Response):
    """The image as it was read, with any mask drawn on it."""

    image: str
    """A data URI, shrunk to fit 1024 pixels."""
    width: int
    """Before it was shrunk."""
    height: int
    """Before it was shrunk."""


def refusal_for(reason: str) -> tuple[int, str]:
    """The status and the message for a file that gets no prediction."""
    return 413 if is_about_limits(reason) else 422, f"The file gets no answer: {reason}."


class Service:
    """Predicts on one image when it is made, which warms the model up and shows that it works."""

    def __init__(self, predictor: Predictor[Any], options: ServeOptions) -> None:
        self.predictor, self.options = predictor, options
        self.takes_text = "text" in predictor.spec.uses
        self.example = self._try_model()
        self.failure: str | None = None
        """Why the model has stopped working, if it has."""

    def answer(self, uploads: Sequence[Upload]) -> Iterator[Reply]:
        inputs = self._inputs(uploads)
        for index, prediction in enumerate(answers(self.predictor, inputs)):
            if prediction.error is not None:
                yield Reply.refusal(*refusal_for(prediction.error))
                continue
            fields = self.predictor.response(prediction).model_dump()
            if inputs.unfamiliar:
                fields["unfamiliar"] = prediction.unfamiliar
            if uploads[index].wants_preview:
                fields["preview"] = self._preview(prediction, inputs, index).model_dump()
            yield Reply(200, to_json(fields))

    def answer_error(self, error: Exception) -> Reply:
        """For an upload on which `answer` raised."""
        if isinstance(error, InputError):
            return Reply.refusal(422, str(error))
        if is_out_of_memory(error):
            log.warning("Out of memory on a single image.")
            return Reply.refusal(503, "The server ran out of memory. Try a smaller image.")
        if self.failure is None:
            for line in "".join(traceback.format_exception(error)).splitlines():
                log.error(line)
            try:
                self._try_model()
            except Exception as again:  # As every call does after a fault on a GPU.
                self.failure = first_line(again)
        return Reply.refusal(500, "The model failed. The server's terminal says why.")

    def _inputs(self, uploads: Sequence[Upload]) -> PredictInputs:
        images = ImagesInMemory([NAME] * len(uploads), [each.content for each in uploads])
        return PredictInputs(
            images.with_decoding(self.predictor.model.preprocessing.decoding),
            [each.text for each in uploads if each.text is not None],
            top_k=self.options.top_k if "top_k" in self.predictor.spec.uses else 1,
            unfamiliar=self.options.unfamiliar,
            overlays=False,
        )

    def _try_model(self) -> Response:
        noise, file = np.random.default_rng(0).integers(256, size=(64, 64, 3)), io.BytesIO()
        Image.fromarray(noise.astype(np.uint8)).save(file, "JPEG")
        upload = Upload(file.getvalue(), "the object" if self.takes_text else None)
        [prediction] = answers(self.predictor, self._inputs([upload]))
        if prediction.error is not None:
            raise RunError(f"The model fails on a test image: {prediction.error}.")
        return self.predictor.response(prediction)

    def _preview(self, prediction: Prediction, inputs: PredictInputs, index: int) -> Preview:
        drawn = prediction.picture
        image = inputs.images.open(index) if drawn is None else Image.fromarray(drawn)
        width, height = image.size
        if drawn is None and prediction.mask is not None:
            # Drawn after shrinking, which is quicker and keeps the outlines.
            image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
            mask = Image.fromarray(prediction.mask).resize(image.size, Image.Resampling.NEAREST)
            image = Image.fromarray(self.predictor.overlay(np.asarray(image), np.asarray(mask)))
        return Preview(image=as_data_uri(image, PREVIEW_SIDE), width=width, height=height)
