"""Runs a model that draws the mask of what a sentence refers to."""

from collections.abc import Iterator, Mapping
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from foveal.data.samples import Samples
from foveal.errors import InputError
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import Evaluation, Prediction, Predictor
from foveal.reporting.pictures import overlay
from foveal.settings import resolved
from foveal.tasks.referring.dataset import SentenceDataset, tokenize
from foveal.tasks.referring.samples import ReferringSamples
from foveal.tasks.referring.task import Referring, mask_at
from foveal.training.auto import masks_that_fit


class ReferringPredictor(Predictor):
    def score(self, samples: Samples, subset: str | None) -> Evaluation:
        if subset is not None:
            raise InputError("classes has no effect on masks. Use --categories.")
        assert isinstance(samples, ReferringSamples)
        source = SentenceDataset(
            samples, self.opened.preprocessing, resolved(self.opened.tokenizer)
        )
        return Evaluation(self._evaluate(Referring(self._normalize), source).metrics)

    def predictions(self, queries: PredictInputs) -> Iterator[Prediction]:
        task, tokenizer = Referring(self._normalize), resolved(self.opened.tokenizer)

        def segment(batch: Mapping[str, Tensor]) -> Tensor:
            words = tokenize(tokenizer, [queries.texts[index] for index in batch["label"].tolist()])
            words = {name: tensor.to(self._group.device) for name, tensor in words.items()}
            return task.segment(self.opened.module, {**batch, **words})[0]

        for index, logits, error in self._each(self._plain(queries), segment):
            path, text = queries.images.name(index), queries.texts[index]
            if error is not None or np.isnan(logits).any():
                yield Prediction(path, error=error or "the model gives NaN", text=text)
            else:
                image = np.asarray(queries.images.open(index))
                mask = mask_at(torch.from_numpy(logits), image.shape[:2]).numpy()
                yield Prediction(path, picture=overlay(image, mask), text=text, mask=mask)

    def embeddings(self, queries: PredictInputs) -> NoReturn:
        raise InputError("This model's features depend on a sentence, so images have no embedding.")

    def _in_a_pass(self) -> int:
        return masks_that_fit(self.opened.preprocessing.image_size)
