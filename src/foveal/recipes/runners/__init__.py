"""Runs an opened model over images: to score it, to predict, or to embed them."""

from foveal.engine.joining import Place, find_device
from foveal.group import Group
from foveal.recipes.opening import open_model
from foveal.recipes.options import InferenceOptions
from foveal.recipes.runners.base import Runner
from foveal.recipes.runners.labeller import Labeller
from foveal.recipes.runners.reconstructor import Reconstructor
from foveal.recipes.runners.segmenter import Segmenter

_RUNNERS: dict[str, type[Runner]] = {
    "classification": Labeller,
    "mae": Reconstructor,
    "referring": Segmenter,
}


def open_runner(source: str, options: InferenceOptions, group: Group | None = None) -> Runner:
    group = group or Group(find_device(options.device, Place()))
    opened = open_model(source, options)
    return _RUNNERS[opened.task](opened, options, group)
