"""A trained model, opened to evaluate and predict."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from foveal.data.images import PathLike
from foveal.data.layouts import read_splits
from foveal.data.splits import split_to_score
from foveal.recipes.fields import flatten
from foveal.recipes.options import InferenceOptions
from foveal.recipes.runners import Prediction, Runner, open_runner


class Model:
    """What `foveal.load` returns."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def module(self) -> nn.Module:
        """The plain module, which takes normalised images."""
        return self._runner.opened.module

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits; none after pre-training alone."""
        return self._runner.opened.classes

    def predict(self, paths: PathLike | Iterable[PathLike]) -> list[Prediction]:
        """One prediction for each file, and for each image below each folder."""
        return list(self._runner.predictions(paths))

    def embed(self, paths: PathLike | Iterable[PathLike]) -> dict[str, NDArray[np.float32]]:
        """Each image's features, by its path. One that cannot be read is named and left out."""
        return self._runner.embeddings(paths)

    def evaluate(
        self, data: PathLike, split: str | None = None, classes: PathLike | None = None
    ) -> dict[str, float]:
        """The scores of `foveal eval`: on `split`, else val, else test, else every sample."""
        samples = split_to_score(read_splits(os.fspath(data), labelled=bool(self.classes)), split)
        return self._runner.score(samples, None if classes is None else os.fspath(classes))


def load(source: PathLike, /, **options: Any) -> Model:
    """Open a model folder, a run folder's best model, or a model name with `weights`.

    Args:
        source: The folder or the name.
        **options: The flags that `eval` and `predict` share: `weights`, `model` (to name your own
            architecture again), `device`, `precision`, `batch_size`, `workers`, and so on.
    """
    return Model(open_runner(os.fspath(source), InferenceOptions.parse(flatten(options))))
