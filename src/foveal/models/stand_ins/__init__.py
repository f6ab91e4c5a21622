"""The forward passes of the library models that foveal trains by default, in plain torch.

Importing timm or Transformers takes longer than importing torch, and far longer than answering
for an image. A stand-in loads the same stored weights and gives the same bits. It cannot train.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from foveal.errors import InputError
from foveal.models.architectures import Architecture, is_users_own
from foveal.models.config import ModelConfig
from foveal.models.hub_backbone import HubClassifier
from foveal.models.stand_ins.dinov2 import Dinov2, Dinov2Config
from foveal.models.stand_ins.resnet import RESNETS, ResNet
from foveal.registry import BUILTIN

# They change nothing outside training.
_TRAINING_ARGS = {"drop_rate", "drop_path_rate"}


class StandIn(Architecture):
    """Builds the one stored model that it was found for, with any number of classes."""

    def __init__(self, name: str, factory: Callable[[int], nn.Module]) -> None:
        super().__init__(name)
        self._factory = factory

    def _build(self, options: dict[str, Any], pretrained: bool) -> nn.Module:
        return self._factory(options["num_classes"])


def find_stand_in(card: ModelConfig) -> StandIn | None:
    """None if the model has any argument that only its library can honour."""
    name, args = card.architecture, card.model_args.keys() - _TRAINING_ARGS
    # Another task's code may use any part of the library's model.
    if card.task not in BUILTIN or is_users_own(name):
        return None
    if (layout := RESNETS.get(name.partition(".")[0])) and not args:
        return StandIn(name, partial(ResNet, *layout))
    if not name.startswith("hf:") or args != {"config"}:
        return None
    try:
        config = Dinov2Config.of(card.model_args["config"])
    except InputError:
        return None
    return StandIn(name, lambda count: HubClassifier(Dinov2(config), count))
