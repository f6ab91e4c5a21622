"""`foveal explain`: where a model looks, and which training images it is reminded of."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.config.options import EvalOptions, InferenceOptions
from foveal.data.images.decode import UnreadableImage
from foveal.data.loading.dataset import Request, evenly_spread
from foveal.data.samples import Samples
from foveal.data.stores.base import Images
from foveal.data.transforms.paired import draw_view
from foveal.engine.precision import autocast
from foveal.errors import InputError, first_line, listing, suggestion
from foveal.heads import main_output
from foveal.inference.evaluate import find_samples
from foveal.inference.familiarity import Familiarity
from foveal.inference.heat_map import heat_map
from foveal.inference.inputs import find_inputs
from foveal.inference.load import load_predictor
from foveal.inference.pooled import PooledPredictor
from foveal.inference.writers import Drawing, write_drawings
from foveal.models.embedding import embed, recording_embeddings
from foveal.reporting.pictures import captioned_row, with_heat

log = logging.getLogger(__name__)

_NEIGHBOURS, _MOST_EMBEDDED = 4, 512


def explain(
    source: str, paths: Sequence[str], options: InferenceOptions, label: str | None, out: Path
) -> Path:
    predictor = load_predictor(source, options, only_answers=True)
    if not isinstance(predictor, PooledPredictor):
        raise InputError(
            f"{source} is a model for {predictor.spec.title}, and only classifiers and regressors "
            "are explained. `foveal predict` draws its answers."
        )
    names = predictor.output_names()
    if label is not None and label not in names:
        hint = suggestion(label, names) or f" It has {listing(names)}."
        raise InputError(f"The model has no output '{label}'.{hint}")
    decoding = predictor.model.preprocessing.decoding
    images = find_inputs(paths, (), False, {}).images.with_decoding(decoding)
    explainer = _Explainer(
        source, predictor, options, None if label is None else names.index(label)
    )
    return write_drawings((explainer.draw(images, index) for index in range(len(images))), out)


class _Explainer:
    def __init__(
        self,
        source: str,
        predictor: PooledPredictor[Any],
        options: InferenceOptions,
        column: int | None,
    ) -> None:
        self._predictor, self._options, self._column = predictor, options, column
        self._training: tuple[Samples, Familiarity] | None = None
        try:
            train = find_samples(source, EvalOptions(split="train"), predictor)
        except InputError as error:
            log.info(f"No training images are shown. {first_line(error).partition('. Give')[0]}")
        else:
            self._training = train, predictor.familiarity_if_any() or self._embed(train)

    def draw(self, images: Images, index: int) -> Drawing:
        predictor, path = self._predictor, images.name(index)
        try:
            image = images.open(index)
        except UnreadableImage as error:
            return Drawing((path, error.reason), "", {})
        preprocessing, device = predictor.model.preprocessing, predictor.dist.device
        view = draw_view(image.size, preprocessing)
        pixels = (
            predictor.dataset(images)
            .load(Request(np.array([index]), np.zeros(1, np.uint64)))
            .batch["image"]
        )
        normalized = predictor.normalize(pixels.to(device))
        with recording_embeddings(predictor.model.module) as passes:
            outputs = self._outputs(normalized)[0]
        if not outputs.isfinite().all():
            return Drawing((path, "the model gives NaN"), "", {})
        caption, effect = predictor.explanation(outputs, self._column)
        size = self._options.batch_size or predictor.batch_size(preprocessing, device)
        heat = heat_map(lambda hidden: effect(self._outputs(hidden)), normalized, size)
        grey = Image.fromarray(view.inverse_mask((255 * heat).round().byte().numpy()))
        panels = [(image, caption), (with_heat(image, grey), "what the answer rests on")]
        picture = captioned_row([*panels, *self._neighbours(passes[0])])
        return Drawing((path, caption), Path(path).stem, {"": picture, "-heat": grey})

    @torch.no_grad()
    def _outputs(self, images: Tensor) -> Tensor:
        with autocast(images.device, self._options.precision):
            return main_output(self._predictor.model.module(images)).float().cpu()  # type: ignore[no-any-return]

    def _neighbours(self, embedding: Tensor) -> Iterator[tuple[Image.Image, str]]:
        if self._training is None:
            return
        train, familiarity = self._training
        images = train.images.with_decoding(self._predictor.model.preprocessing.decoding)
        for index in familiarity.most_alike(embedding, _NEIGHBOURS):
            name = Path(images.name(index)).name
            yield images.open(index), f"trained as {train.label_of(index)}\n{name}"

    def _embed(self, train: Samples) -> Familiarity:
        """For a model that has stored no embeddings."""
        predictor, chosen = self._predictor, evenly_spread(len(train), _MOST_EMBEDDED)
        found = predictor.run_batches(
            train.images.take(chosen),
            lambda batch: embed(
                predictor.model.module, predictor.normalize(batch["image"])
            ).float(),
        )
        rows = {chosen[index]: row for index, row, error in found if error is None}
        return Familiarity(torch.from_numpy(np.stack([*rows.values()])), torch.tensor([*rows]))
