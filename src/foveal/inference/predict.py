"""`foveal predict`: each answer is written as soon as it is known."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.config.options import AnswerConfig, PredictOptions
from foveal.config.recipe import refuse_foreign_fields
from foveal.errors import InputError
from foveal.inference.familiarity import FILE
from foveal.inference.inputs import Paths, PredictInputs, find_inputs
from foveal.inference.predictor import Prediction, Predictor
from foveal.inference.writers import is_json_lines, write_embeddings

log = logging.getLogger(__name__)


def predict(
    predictor: Predictor[Any],
    paths: Sequence[str],
    texts: Sequence[str],
    options: PredictOptions,
    out: Path | None,
    features: bool,
) -> Path | None:
    """Returns the file or folder that it wrote, if any."""
    if features and out is not None:
        if texts or options.top_k > 1 or options.unfamiliar or options.interval:
            raise InputError("text, top_k, unfamiliar and interval have no effect on features.")
        return write_embeddings(
            out, predictor.embed(find_inputs(paths, (), False, options.columns, options.encoding))
        )
    inputs = inputs_for(predictor, paths, texts, options)
    predictions = answers(predictor, inputs)
    if inputs.unfamiliar and not (out and (out.suffix.lower() == ".csv" or is_json_lines(out))):
        predictions = _naming_unfamiliar(predictions)
    return predictor.write(predictions, inputs, out)


def answers(predictor: Predictor[Any], inputs: PredictInputs) -> Iterator[Prediction]:
    if not inputs.unfamiliar:
        return predictor.predict(inputs)
    if predictor.familiarity is None:
        raise InputError(
            f"This model cannot tell unfamiliar images: it has no {FILE} for these weights at this "
            "image size and preprocessing. A run of classes, numbers, masks or boxes puts one in "
            "best/ when it finishes, if it has ten validation images."
        )
    is_unfamiliar = predictor.familiarity().is_unfamiliar
    return (
        each if each.error else replace(each, unfamiliar=is_unfamiliar(embedding))
        for each, embedding in predictor.predict_and_embed(inputs)
    )


def _naming_unfamiliar(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """For outputs that have no column to say it in."""
    for each in predictions:
        if each.unfamiliar:
            log.warning(f"{each.path} is unlike the training images.")
        yield each


def inputs_for(
    predictor: Predictor[Any], paths: Paths, texts: Sequence[str], config: AnswerConfig
) -> PredictInputs:
    refuse_foreign_fields(config, predictor.spec)
    inputs = find_inputs(
        paths, texts, "text" in predictor.spec.uses, config.columns, config.encoding
    )
    images = inputs.images.with_decoding(predictor.model.preprocessing.decoding)
    return inputs._replace(
        images=images, **config.model_dump(include={"top_k", "unfamiliar", "interval"})
    )
