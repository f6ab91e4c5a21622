"""A trained model, opened to evaluate and predict."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from foveal.config.fields import flatten
from foveal.config.options import AnswerConfig, InferenceOptions
from foveal.data.images.decode import PathLike
from foveal.inference.evaluate import read_for
from foveal.inference.inputs import Paths, find_inputs
from foveal.inference.predict import ask
from foveal.inference.predictor import Prediction, Predictor
from foveal.inference.runners import open_runner


class Model:
    """What `foveal.load` returns."""

    def __init__(self, runner: Predictor) -> None:
        self._runner = runner

    @property
    def module(self) -> nn.Module:
        """The plain module, which takes normalised images."""
        return self._runner.opened.module

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits; none after pre-training alone."""
        return self._runner.opened.classes

    def predict(
        self, paths: Paths, text: str | Sequence[str] = (), top_k: int = 1
    ) -> list[Prediction]:
        """One prediction for each file, each image below a folder and each row of a table.

        A model that draws masks gives one for each image and each sentence in `text`. A
        classifier's `top` holds its `top_k` likeliest labels.
        """
        texts = [text] if isinstance(text, str) else text
        options = AnswerConfig.parse({"top_k": top_k})
        return list(self._runner.predictions(ask(self._runner, paths, texts, options)))

    def embed(self, paths: Paths) -> dict[str, NDArray[np.float32]]:
        """Each image's features, by its path. One that cannot be read is named and left out."""
        return self._runner.embeddings(find_inputs(paths, (), False, {}))

    def evaluate(
        self, data: PathLike, split: str | None = None, classes: PathLike | None = None
    ) -> dict[str, float]:
        """The scores of `foveal eval`: on `split`, else val, else test, else every sample."""
        samples = read_for(self._runner.opened, os.fspath(data), split, {})
        return self._runner.score(samples, None if classes is None else os.fspath(classes)).metrics


def load(source: PathLike, /, **options: Any) -> Model:
    """Open a model folder, a run folder's best model, or a model name with `weights`.

    Args:
        source: The folder or the name.
        **options: The flags that `eval` and `predict` share: `weights`, `model` (to name your own
            architecture again), `device`, `precision`, `batch_size`, `workers`, and so on.
    """
    return Model(open_runner(os.fspath(source), InferenceOptions.parse(flatten(options))))
