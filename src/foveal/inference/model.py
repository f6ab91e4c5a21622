"""A trained model, opened to evaluate and predict."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from foveal.config.fields import flatten, to_settings
from foveal.config.options import AnswerConfig, InferenceOptions, ScoringConfig
from foveal.config.recipe import data_options, refuse_foreign_fields, with_model_sections
from foveal.data.frames.store import path_to_score
from foveal.data.images.decode import PathLike
from foveal.errors import as_path, require_type
from foveal.inference.display import Predictions
from foveal.inference.evaluate import read_split, score
from foveal.inference.inputs import Paths, find_inputs
from foveal.inference.load import load_predictor
from foveal.inference.predict import answers, inputs_for
from foveal.inference.predictor import Prediction, Predictor
from foveal.inference.previews import Source


class Model:
    """What `foveal.load` returns."""

    def __init__(self, predictor: Predictor[Any]) -> None:
        self._predictor = predictor

    @property
    def module(self) -> nn.Module:
        """The plain module, which takes normalised images."""
        return self._predictor.model.module

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes or the targets, in the order of the module's outputs."""
        return self._predictor.model.classes

    def predict(
        self,
        paths: Paths,
        text: str | Sequence[str] = (),
        top_k: int = 1,
        *,
        unfamiliar: bool | None = None,
    ) -> list[Prediction]:
        """Return one prediction for each file, each image below a folder and each row of a table.

        `paths` also takes PIL images, arrays, tensors, bytes and binary files, singly or in a list,
        and a pandas DataFrame or a Hugging Face data set, for an answer to each row.
        The `path` of such an image is "<image N>", where N counts the call's images from 0.

        A model that reads text gives one for each image and each sentence in `text`. A
        classifier's `top` holds its `top_k` likeliest labels. Each says whether its image is
        `unfamiliar` if the model can tell: True insists on that, and False spares the work.
        """
        texts = _sentences(text)
        if unfamiliar is None:
            unfamiliar = self._predictor.familiarity_if_any() is not None
        config = AnswerConfig.parse({"top_k": top_k, "unfamiliar": unfamiliar})
        inputs, model = inputs_for(self._predictor, paths, texts, config), self._predictor.model
        colours = [*zip(model.classes, self._predictor.colours(), strict=False)]
        source = Source(model.preprocessing.decoding, colours)
        return Predictions.of(answers(self._predictor, inputs), inputs.images, source)

    def embed(self, paths: Paths) -> dict[str, NDArray[np.float32]]:
        """Return each image's features, by the `path` that `predict` gives it.

        One that cannot be read is left out.
        """
        return self._predictor.embed(find_inputs(paths, (), False, {}))

    def evaluate(
        self, data: Any, split: str | None = None, classes: PathLike | None = None, **options: Any
    ) -> dict[str, float]:
        """Return the metrics of `foveal eval`: on `split`, else val, else test, else all.

        `data` is a path, a pandas DataFrame or a Hugging Face data set. `options` are the flags
        that say how to read it, such as `columns`.
        """
        config = ScoringConfig.parse({"split": split, "classes": classes})
        spec, fields = self._predictor.spec, flatten(options)
        refuse_foreign_fields(to_settings(data_options(spec), fields), spec)
        with path_to_score(data, fields) as path:
            samples = read_split(self._predictor, path, config.split, fields)
            return score(self._predictor, samples, config).metrics


def load(source: PathLike, /, **options: Any) -> Model:
    """Open a model folder, a run folder's best model, or a model name with `weights`.

    Args:
        source: The folder or the name.
        **options: The flags that `eval` and `predict` share: `weights`, `weights_key`, `model`
            and `task` (to name your own again), `device`, `precision`, `batch_size`, and so on.
    """
    source = as_path("source", source, "a run, a model folder or a model's name")
    kind = with_model_sections(InferenceOptions, options.get("task"))
    return Model(load_predictor(source, to_settings(kind, flatten(options))))


def _sentences(text: object) -> list[str]:
    given = [] if text is None else [text] if isinstance(text, str | bytes) else text
    texts: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    for each in texts:
        require_type("text", each, str, "a sentence or a list of sentences")
    return texts
