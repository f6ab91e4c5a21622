"""`foveal predict`: each answer is written as soon as it is known."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.config.options import AnswerConfig, PredictOptions
from foveal.config.recipe import refuse_foreign_fields
from foveal.errors import InputError
from foveal.inference.inputs import Paths, PredictInputs, find_inputs
from foveal.inference.load import load_predictor
from foveal.inference.predictor import Predictor
from foveal.inference.writers import write_embeddings


def predict(
    source: str,
    paths: Sequence[str],
    texts: Sequence[str],
    options: PredictOptions,
    out: Path | None,
    features: bool,
) -> Path | None:
    """Returns the file or folder that it wrote, if any."""
    predictor = load_predictor(source, options)
    if features and out is not None:
        if texts or options.top_k > 1:
            raise InputError("text and top_k have no effect on features.")
        return write_embeddings(
            out, predictor.embed(find_inputs(paths, (), False, options.columns, options.encoding))
        )
    inputs = inputs_for(predictor, paths, texts, options)
    return predictor.write(predictor.predict(inputs), inputs, out)


def inputs_for(
    predictor: Predictor[Any], paths: Paths, texts: Sequence[str], config: AnswerConfig
) -> PredictInputs:
    refuse_foreign_fields(config, predictor.spec)
    inputs = find_inputs(
        paths, texts, "text" in predictor.spec.uses, config.columns, config.encoding
    )
    images = inputs.images.with_decoding(predictor.model.preprocessing.decoding)
    return inputs._replace(images=images, top_k=config.top_k)
