"""Runs an opened model over images: to score it, to predict, or to embed them."""

from foveal.config.options import InferenceOptions
from foveal.distributed import DistContext
from foveal.engine.dist_init import RankInfo, find_device
from foveal.inference.load import load_model
from foveal.inference.predictor import Predictor
from foveal.tasks.classification.predict import ClassificationPredictor
from foveal.tasks.mae.predict import MaePredictor
from foveal.tasks.referring.predict import ReferringPredictor

_RUNNERS: dict[str, type[Predictor]] = {
    "classification": ClassificationPredictor,
    "mae": MaePredictor,
    "referring": ReferringPredictor,
}


def open_runner(
    source: str, options: InferenceOptions, group: DistContext | None = None
) -> Predictor:
    group = group or DistContext(find_device(options.device, RankInfo()))
    opened = load_model(source, options)
    return _RUNNERS[opened.task](opened, options, group)
