"""Builds a segmentation model, and loads a classifier's weights or a whole model's into it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from foveal.data.config import ImageSize
from foveal.errors import InputError
from foveal.models.backbone import as_backbone
from foveal.models.create import load_into
from foveal.models.dense import DenseModel
from foveal.models.probe import backbone_tensors
from foveal.models.ref import ModelRef, use_channels_last
from foveal.models.weight_files import read_backbone
from foveal.tasks.segmentation import SPEC
from foveal.tasks.segmentation.config import Head, ModelFacts
from foveal.tasks.segmentation.models.hub import HubSegmenter
from foveal.tasks.segmentation.models.segmenter import LightSegmenter, UperNet

log = logging.getLogger(__name__)

_CLASSIFIER, _PYRAMID = "decode_head.conv_seg.weight", "decode_head.psp_modules.0.1.conv.weight"


class Decoder(NamedTuple):
    head: Head
    width: int | None
    classes: tuple[str, ...]

    @classmethod
    def stored_in(cls, ref: ModelRef) -> Self | None:
        """That of foveal's model folder or of mmsegmentation's file, whose classes are numbers."""
        if card := ref.card:
            if card.task != SPEC.name:
                return None
            facts = ModelFacts.parse(card.task_args)
            return cls(facts.head, facts.head_width, card.classes)
        if ref.file_to_load is None or not ref.tensors.keys() >= {_CLASSIFIER, _PYRAMID}:
            return None
        count, width = ref.tensors[_CLASSIFIER].shape[:2]
        return cls("upernet", width, tuple(map(str, range(count))))


def implied_args(ref: ModelRef) -> dict[str, Any]:
    """InternImage-T has layer scales in its segmentation file, though its classifier has none."""
    is_bare = ref.card is None and ref.file_to_load is not None
    is_scaled = is_bare and "backbone.levels.0.blocks.0.gamma1" in ref.tensors
    return {"layer_scale": 1.0} if is_scaled else {}


def build_model(
    ref: ModelRef, args: Mapping[str, Any], size: ImageSize, decoder: Decoder, pretrained: bool
) -> HubSegmenter | LightSegmenter | UperNet:
    """With the weights that `ref` names, unless they are a segmentation model's."""
    name, count = ref.architecture.name, len(decoder.classes)
    file = None if Decoder.stored_in(ref) else ref.file_to_load
    model: HubSegmenter | LightSegmenter | UperNet
    if decoder.head == "own":
        if "config" not in args:
            raise InputError(f"'{name}' has no head of its own for masks. Use light or upernet.")
        try:
            model = HubSegmenter(name if pretrained else None, size, count, **args)
        except (ValueError, TypeError) as error:
            raise InputError(f"'{name}' cannot be built: {error}") from error
        if file:
            load_into(model.network, name, read_backbone(file), ref.weights)
    else:
        body = ref.architecture.build({**args, "num_classes": 0}, pretrained)
        if file:
            load_into(body, name, read_backbone(file), ref.weights)
        kind = UperNet if decoder.head == "upernet" else LightSegmenter
        model = kind(as_backbone(body, name, size), size, count, decoder.width)
    if ref.suits_channels_last:
        use_channels_last(model)
    return model


def load_segmenter(model: nn.Module, ref: ModelRef, stored: Decoder, wanted: Decoder) -> bool:
    """Loads as much as fits, and returns whether that was everything."""
    name, tensors = ref.architecture.name, ref.tensors
    if (stored.head, stored.width) != (wanted.head, wanted.width):
        _load_backbone(model, ref, tensors)
        return False
    if ref.card is None:  # Its classes have no names to match.
        return load_into(model, name, tensors, ref.weights)
    rows = _rows(stored.classes, wanted.classes)
    if max(rows) < 0:
        return load_into(model, name, tensors, ref.weights, "fresh")
    return load_into(model, name, tensors, ref.weights, rows=rows) and min(rows) >= 0


def _load_backbone(model: nn.Module, ref: ModelRef, tensors: dict[str, Tensor]) -> None:
    if not (isinstance(model, DenseModel) and (own := backbone_tensors(tensors))):
        raise InputError(f"{ref.weights} has another head, and no backbone that fits this one.")
    log.info(f"{ref.weights} has another head, so only its backbone is used.")
    load_into(model.backbone, ref.architecture.name, own, ref.weights)


def _rows(stored: Sequence[str], wanted: Sequence[str]) -> list[int]:
    rows = {name: row for row, name in enumerate(stored)}
    return [rows.get(name, -1) for name in wanted]
