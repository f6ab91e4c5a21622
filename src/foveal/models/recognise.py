"""Guesses which architecture a state dict is for, to improve the error on a mismatch."""

import re
import sys
import warnings

import torch
from torch import Tensor

from foveal.errors import InputError
from foveal.heads import head_keys
from foveal.models.architectures import find_architecture
from foveal.models.variants import VARIANTS
from foveal.models.weights import in_own_layout

_TIMM_NAMES_TRIED = 12


def recognise(stored: dict[str, Tensor], asked_for: str) -> str | None:
    """Tries foveal's variants, and timm's shortest names in the family of the one asked for."""
    vectors = [(key, len(tensor)) for key, tensor in stored.items() if tensor.ndim == 1]
    names = [
        name
        for name, variant in VARIANTS.items()
        if variant.signature_key
        and any(
            key.endswith(variant.signature_key[0]) and length == variant.signature_key[1]
            for key, length in vectors
        )
    ]
    if "timm" in sys.modules and asked_for not in VARIANTS:
        family = re.split(r"[^a-z]", asked_for)[0]
        relatives = sys.modules["timm"].list_models([f"{family}[0-9_]*"])
        names += sorted(relatives, key=len)[:_TIMM_NAMES_TRIED]
    return next((name for name in names if _fits(stored, name)), None)


def _fits(stored: dict[str, Tensor], name: str) -> bool:
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model = find_architecture(name).build({})
    except InputError:
        return False
    wanted, head = model.state_dict(), head_keys(model)
    stored = in_own_layout(model, stored)
    shapes = [
        {
            key: tensor.shape
            for key, tensor in tensors.items()
            if key.endswith(("weight", "pos_embed")) and key not in head
        }
        for tensors in (wanted, stored)
    ]
    return shapes[0] == shapes[1]
