"""Builds a detector, and loads a classifier's weights or a whole detector's into it."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from torch import nn

from foveal.data.config import ImageSize, as_shape
from foveal.errors import InputError
from foveal.models.backbone import as_backbone
from foveal.models.create import load_into
from foveal.models.dense import DenseModel
from foveal.models.probe import backbone_tensors
from foveal.models.ref import ModelRef, use_channels_last
from foveal.models.transformers_parts import fetch_labels
from foveal.models.weight_files import read_backbone
from foveal.tasks.detection import SPEC
from foveal.tasks.detection.config import Head, ModelFacts
from foveal.tasks.detection.data.samples import places_of
from foveal.tasks.detection.models.dense_loss import STRIDES
from foveal.tasks.detection.models.detector import Detector
from foveal.tasks.detection.models.hub import HubDetector
from foveal.tasks.detection.models.light import LightDetector

log = logging.getLogger(__name__)

GRID = STRIDES[-1]


class HeadSpec(NamedTuple):
    head: Head
    width: int | None
    classes: tuple[str, ...]

    @classmethod
    def stored_in(cls, ref: ModelRef) -> Self | None:
        """That of foveal's model folder, or of a published Transformers detector."""
        if card := ref.card:
            if card.task != SPEC.name:
                return None
            facts = ModelFacts.parse(card.task_args)
            return cls(facts.head, facts.head_width, card.classes)
        if ref.weights == "pretrained" and SPEC.owns(ref.architecture.self_contained({})):
            return cls("own", None, fetch_labels(ref.architecture.name))
        return None


def build_model(
    ref: ModelRef, args: Mapping[str, Any], size: ImageSize, head: HeadSpec, pretrained: bool
) -> Detector:
    """With the weights that `ref` names, unless they are those of foveal's detector."""
    name, count = ref.architecture.name, len(head.classes)
    file = None if ref.card and ref.card.task == SPEC.name else ref.file_to_load
    model: Detector
    if head.head == "own":
        if not SPEC.owns(args):
            raise InputError(f"'{name}' has no head of its own for boxes. Use the light one.")
        try:
            model = HubDetector(name if pretrained else None, size, count, **args)
        except (ValueError, TypeError) as error:
            raise InputError(f"'{name}' cannot be built: {error}") from error
        if file:
            load_into(model.network, name, read_backbone(file), ref.weights)
    else:
        _require_grid(size)
        body = ref.architecture.build({**args, "num_classes": 0}, pretrained)
        if file:
            load_into(body, name, read_backbone(file), ref.weights)
        model = LightDetector(as_backbone(body, name, size), size, count, head.width)
    if ref.suits_channels_last:
        use_channels_last(model)
    return model


def load_detector(model: Detector, ref: ModelRef, stored: HeadSpec, wanted: HeadSpec) -> bool:
    """Loads as much of foveal's detector as fits, and returns whether that was everything."""
    if (stored.head, stored.width) == (wanted.head, wanted.width):
        return take_weights(model, ref.tensors, ref, stored, wanted)
    if not (isinstance(model, DenseModel) and (own := backbone_tensors(ref.tensors))):
        raise InputError(f"{ref.weights} has another head, and no backbone that fits this one.")
    log.info(f"{ref.weights} has another head, so only its backbone is used.")
    load_into(model.backbone, ref.architecture.name, own, ref.weights)
    return False


def take_weights(
    model: nn.Module, tensors: Mapping[str, Any], ref: ModelRef, stored: HeadSpec, wanted: HeadSpec
) -> bool:
    """Each class that was known keeps its rows. Returns whether all were."""
    rows, own, tensors = places_of(wanted.classes, stored.classes), model.state_dict(), {**tensors}
    counts = len(stored.classes), len(wanted.classes)
    for key in own.keys() & tensors.keys() if stored.classes != wanted.classes else ():
        old, new = tensors[key], own[key]
        is_by_class = any(part in key for part in ("class", "score")) and old.ndim
        if is_by_class and len(old) - counts[0] == len(new) - counts[1] in (0, 1):
            tensors[key] = new = new.clone()
            new[counts[1] :] = old[counts[0] :]  # A last row stands for no object.
            for at, row in enumerate(rows):
                new[at] = old[row] if row >= 0 else new[at]
    load_into(model, ref.architecture.name, tensors, ref.weights, "required")
    return min(rows) >= 0


def _require_grid(size: ImageSize) -> None:
    if any(side % GRID for side in as_shape(size)):
        height, width = (max(1, round(side / GRID)) * GRID for side in as_shape(size))
        raise InputError(
            f"In detection the sides of image_size are multiples of {GRID}. "
            f"Use {height if height == width else f'{height}x{width}'}."
        )
