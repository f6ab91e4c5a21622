"""A trained model, opened to evaluate and predict."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from foveal.data.images import PathLike
from foveal.data.layouts import read_splits
from foveal.data.splits import split_to_score
from foveal.recipes.fields import flatten
from foveal.recipes.labelling import Labeller, Prediction, open_labeller
from foveal.recipes.options import InferenceOptions


class Model:
    """What `foveal.load` returns."""

    def __init__(self, labeller: Labeller) -> None:
        self._labeller = labeller

    @property
    def module(self) -> nn.Module:
        """The plain module, which takes normalised images."""
        return self._labeller.opened.module

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self._labeller.opened.classes

    def predict(self, paths: PathLike | Iterable[PathLike]) -> list[Prediction]:
        """One prediction for each file, and for each image below each folder."""
        return list(self._labeller.predictions(paths))

    def evaluate(
        self, data: PathLike, split: str | None = None, classes: PathLike | None = None
    ) -> dict[str, float]:
        """The scores of `foveal eval`: on `split`, else val, else test, else every sample."""
        samples = split_to_score(read_splits(os.fspath(data)), split)
        return self._labeller.score(samples, None if classes is None else os.fspath(classes))


def load(source: PathLike, /, **options: Any) -> Model:
    """Open a model folder, a run folder's best model, or a model name with `weights`.

    Args:
        source: The folder or the name.
        **options: The flags that `eval` and `predict` share: `weights`, `model` (to name your own
            architecture again), `device`, `precision`, `batch_size`, `workers`, and so on.
    """
    return Model(open_labeller(os.fspath(source), InferenceOptions.parse(flatten(options))))
