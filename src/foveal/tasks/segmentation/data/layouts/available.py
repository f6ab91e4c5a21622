"""Which layouts a data set has."""

from collections.abc import Callable
from functools import partial

from foveal.data.survey.annotations import YOLO
from foveal.data.survey.survey import Survey
from foveal.errors import InputError
from foveal.tasks.segmentation.data.layouts.coco import coco_source, find_coco_files
from foveal.tasks.segmentation.data.layouts.labelme import (
    has_labelme_outlines,
    labelme_source,
    renumber_converted,
)
from foveal.tasks.segmentation.data.layouts.pairs import Pairs, paired_source
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.layouts.yolo import yolo_source
from foveal.tasks.segmentation.mask_config import MaskConfig

LAYOUTS = ("labelme", "masks", "coco", "yolo")
"""Best first. Masks that were converted from LabelMe's files may each number the classes anew."""


def find_layouts(
    survey: Survey, pairs: Pairs, options: MaskConfig
) -> dict[str, Callable[[], Source]]:
    """A function that reads each, by its value of --layout."""
    found: dict[str, Callable[[], Source]] = {}
    if has_labelme_outlines(survey):
        found["labelme"] = partial(labelme_source, survey, pairs.photos)
    if pairs.masks:
        found["masks"] = partial(_from_files, survey, pairs)
    if files := find_coco_files(survey):
        found["coco"] = partial(coco_source, survey, files)
    if YOLO in survey.annotations.box_formats:
        found["yolo"] = partial(yolo_source, survey, pairs.photos)
    for name in ("classes", "mask_suffix", "mask_folder"):
        if found and getattr(options, name):
            if "masks" not in found:
                raise InputError(
                    f"segmentation.{name} is for mask files, and none is found in {survey.path}."
                )
            return {"masks": found["masks"]}
    return found


def _from_files(survey: Survey, pairs: Pairs) -> Source:
    renumber_converted(source := paired_source(survey, pairs))
    return source
