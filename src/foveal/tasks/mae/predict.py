"""Runs a masked autoencoder."""

import logging
from collections.abc import Iterator

from foveal.data.samples import Samples
from foveal.errors import InputError
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import Evaluation, Prediction, Predictor
from foveal.models.mae.autoencoder import MaskedAutoencoder
from foveal.tasks.mae.config import MaeConfig
from foveal.tasks.mae.task import MaskedModelling

log = logging.getLogger(__name__)


class MaePredictor(Predictor):
    def score(self, samples: Samples, subset: str | None) -> Evaluation:
        if subset is not None:
            raise InputError("classes has no effect on a model pre-trained without labels.")
        source = self._plain(PredictInputs(samples.images))
        return Evaluation(self._evaluate(self._task(), source).metrics)

    def predictions(self, queries: PredictInputs) -> Iterator[Prediction]:
        task = self._task()
        if task.config.normalize_targets:
            log.info(
                "This model predicts patches without their brightness and contrast. The pictures "
                "guess those from the visible patches nearby, and use nothing that was hidden."
            )
        for index, picture, error in self._each(
            self._plain(queries), lambda batch: task.draw(self.opened.module, batch)
        ):
            path = queries.images.name(index)
            yield Prediction(path, error=error, picture=None if error else picture)

    def _task(self) -> MaskedModelling:
        module = self.opened.module
        if not isinstance(module, MaskedAutoencoder):
            raise InputError(
                "These weights have no decoder and no classifier, so there is nothing to draw or "
                "score. They can be fine-tuned, probed, or asked for --features."
            )
        config = MaeConfig.parse(self.opened.task_args)
        return MaskedModelling(self._normalize, config, module.patch_count)
