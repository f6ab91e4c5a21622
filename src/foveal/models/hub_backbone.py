"""A Transformers vision backbone under a linear head."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from foveal.data.config import Preprocessing
from foveal.errors import InputError
from foveal.models.layers import linear_head
from foveal.models.resizing import deterministic_resizing
from foveal.models.transformers_parts import (
    fetching,
    instantiate,
    is_architecture,
    locate,
    parse_config,
)

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_LAYER = re.compile(r"(?:^|\.)(?:layers?|stages|blocks)\.(\d+)\.")
# They name layers that a change of depth may remove, and only Transformers' own heads read them.
_STAGE_ENTRIES = ("stage_names", "out_features", "out_indices")


class HubClassifier(nn.Module):
    """A linear head on the mean of the last features, concatenated with the class token if any."""

    def __init__(self, backbone: Any, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        takes = inspect.signature(self.backbone.forward).parameters
        self._options = (
            {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        )
        names = [name for name, _ in self.backbone.named_parameters()]
        has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in names)
        own = self.backbone.config
        self._special_tokens = has_class_token + getattr(own, "num_register_tokens", 0)
        self._depth = 1 + max((int(m[1]) for m in map(_LAYER.search, names) if m), default=0)
        width = getattr(own, "hidden_size", None) or own.hidden_sizes[-1]
        self.head = linear_head(width * (1 + has_class_token), num_classes)
        if hasattr(own, "patch_size") and not hasattr(own, "depths"):
            self.feature_info = [{"reduction": own.patch_size}] * self._depth

    def forward(self, images: Tensor) -> Tensor:
        tokens = self._tokens(images)
        features = tokens[:, self._special_tokens :].mean(1)
        if self._special_tokens:
            features = torch.cat([tokens[:, 0], features], 1)
        logits: Tensor = self.head(features)
        return logits

    def forward_intermediates(self, images: Tensor, *_: object, **__: object) -> list[Tensor]:
        return [self._tokens(images).mT]

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Returns each stage's or layer's output as NCHW, without class and register tokens."""
        return self.layers_of(images)[1]

    def layers_of(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each layer's class token, if the model has one, and its feature map."""
        config, options = self.backbone.config, self._options | {"output_hidden_states": True}
        if config.model_type == "swin":
            options["output_hidden_states_before_downsampling"] = True
        with deterministic_resizing():
            output = self.backbone(images, **options)
        hidden = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
        states: list[Tensor] = list(hidden[1:])  # The first is the embedding.
        if states[-1].ndim == 4:
            return [], states
        states[-1] = output.last_hidden_state  # The same, after the final norm.
        rows, columns = (side // config.patch_size for side in images.shape[2:])
        maps = [state[:, -rows * columns :].mT.unflatten(2, (rows, columns)) for state in states]
        return [state[:, 0] for state in states if self._special_tokens], maps

    def get_classifier(self) -> nn.Module:
        return self.head

    def no_weight_decay(self) -> set[str]:
        return {"*_token", "*_tokens", "*position_embedding*"}

    def layer_number(self, name: str) -> int:
        if found := _LAYER.search(name):
            return int(found[1]) + 1
        return 0 if "embed" in name else self._depth + 1

    def _tokens(self, images: Tensor) -> Tensor:
        with deterministic_resizing():
            last: Tensor = self.backbone(images, **self._options).last_hidden_state
        return last if last.ndim == 3 else last.flatten(2).mT


def build_classifier(
    origin: str | None, config: Mapping[str, Any], num_classes: int = 0, **changes: Any
) -> HubClassifier:
    """Builds the backbone with Transformers, and a fresh head.

    Args:
        origin: The repository or folder to take weights from; None for fresh ones.
        **changes: Entries of the backbone's config, such as `num_hidden_layers`.
    """
    return HubClassifier(_backbone(origin, config, changes), num_classes)


def published_preprocessing(name: str) -> Preprocessing:
    found = _processor(name)
    resized, cropped = (_side(found.get(key)) for key in ("size", "crop_size"))
    is_square = "height" in found["size"] if isinstance(found.get("size"), dict) else True
    size = cropped if cropped and found.get("do_center_crop", True) else resized or 224
    fields = {
        "image_size": size,
        "crop_ratio": found.get("crop_pct") or size / (resized or size),
        "fit": "squash" if is_square and not cropped and not found.get("crop_pct") else "center",
        "interpolation": _FILTERS.get(found.get("resample", 3), "bicubic"),
        "mean": found.get("image_mean"),
        "std": found.get("image_std"),
    }
    if found.get("do_normalize") is False:
        fields |= {"mean": (0, 0, 0), "std": (1, 1, 1)}
    return Preprocessing.parse({key: value for key, value in fields.items() if value is not None})


def published_longest_side(name: str) -> int | None:
    """The limit on the longer side, if its images are resized by the shorter and not cropped."""
    found = _processor(name)
    size = found.get("size")
    return size.get("longest_edge") if isinstance(size, Mapping) else found.get("max_size")


def _processor(name: str) -> dict[str, Any]:
    with fetching(name) as library:
        folder = locate(name, ["preprocessor_config.json", "processor_config.json"])
        return dict(library.ImageProcessingMixin.get_image_processor_dict(folder)[0])


def _side(size: int | Mapping[str, int] | None) -> int | None:
    return (size.get("shortest_edge") or size.get("height")) if isinstance(size, Mapping) else size


def changed_config(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    published = parse_config(stored)
    if unknown := [k for k in changes if not (is_architecture(k) and hasattr(published, k))]:
        raise ValueError(f"its config has no entry '{unknown[0]}'")
    return parse_config({**stored, **changes})


def _backbone(origin: str | None, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    from transformers import MODEL_MAPPING

    if "vision_config" in stored:  # The image half of a model such as CLIP.
        stored = {"model_type": f"{stored['model_type']}_vision_model", **stored["vision_config"]}
    if changes:
        stored = {key: value for key, value in stored.items() if key not in _STAGE_ENTRIES}
    config = changed_config(stored, changes)
    if config.model_type == "vit_mae":
        raise InputError("This is a masked autoencoder. Give it to --weights, not to --model.")
    kind: Any = MODEL_MAPPING.get(type(config), None)
    if getattr(kind, "main_input_name", None) != "pixel_values" or config.is_encoder_decoder:
        raise InputError(f"A model of type '{config.model_type}' is not a vision backbone.")
    return instantiate(kind, config, origin)
