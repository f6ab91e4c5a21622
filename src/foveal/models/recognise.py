"""Guesses which architecture a state dict is for, to name it where another was asked for."""

import re
import sys
import warnings
from collections.abc import Mapping
from itertools import zip_longest

import torch
from torch import Tensor, nn

from foveal.errors import InputError
from foveal.heads import head_keys
from foveal.models.architectures import find_architecture
from foveal.models.renaming import in_own_layout
from foveal.models.variants import VARIANTS

_TIMM_NAMES_TRIED = 16
_SIZE_SUFFIX = re.compile(r"_(stride)?\d+$")


def recognise(stored: dict[str, Tensor], asked_for: str) -> str | None:
    """Tries timm's relatives of the model asked for, and foveal's variants."""
    vectors = [(key, len(tensor)) for key, tensor in stored.items() if tensor.ndim == 1]
    names = [] if asked_for in VARIANTS else _timm_relatives(asked_for.partition(".")[0])
    names += [
        name
        for name, variant in VARIANTS.items()
        if variant.signature_key
        and any(
            key.endswith(variant.signature_key[0]) and length == variant.signature_key[1]
            for key, length in vectors
        )
    ]
    at_another_size = None
    for name in names:
        if (model := _skeleton(name)) is not None and _fits(model, stored):
            if _table_rows(model.state_dict()) == _table_rows(stored):
                return name
            at_another_size = at_another_size or name
    return at_another_size


def variant_with_table(model: nn.Module, name: str, stored: dict[str, Tensor]) -> str | None:
    """The variant of another stride or size whose position table has the stored one's size."""
    rows, name = _table_rows(stored), name.partition(".")[0]
    if rows in (None, _table_rows(model.state_dict())):
        return None
    stem = _SIZE_SUFFIX.sub("", name)
    known = VARIANTS if name in VARIANTS else _timm_names(f"{stem}*")
    siblings = [other for other in known if _SIZE_SUFFIX.sub("", other) == stem]
    tables = {other: built for other in siblings if (built := _skeleton(other)) is not None}
    matches = [other for other, built in tables.items() if _table_rows(built.state_dict()) == rows]
    return None if name in matches else next(iter(matches), None)


def _timm_relatives(name: str) -> list[str]:
    """Those that differ in one word come first, as vit_base_patch16_224 does from vit_small's."""
    family, words = re.split(r"[^a-z]", name)[0], name.split("_")

    def distance(other: str) -> tuple[int, int]:
        return sum(a != b for a, b in zip_longest(words, other.split("_"))), len(other)

    return sorted(_timm_names(f"{family}[0-9_]*"), key=distance)[:_TIMM_NAMES_TRIED]


def _timm_names(pattern: str) -> list[str]:
    return list(sys.modules["timm"].list_models([pattern])) if "timm" in sys.modules else []


def _skeleton(name: str) -> nn.Module | None:
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return find_architecture(name).build({})
    except InputError:
        return None


def _table_rows(tensors: Mapping[str, Tensor]) -> int | None:
    tables = (tensor for key, tensor in tensors.items() if key.endswith("pos_embed"))
    return next((table.shape[1] for table in tables if table.ndim == 3), None)


def _fits(model: nn.Module, stored: dict[str, Tensor]) -> bool:
    wanted, head = model.state_dict(), head_keys(model)
    parts = {key.partition(".")[0] for key in wanted if key not in head}
    shapes = [
        {
            key: tensor.shape
            for key, tensor in tensors.items()
            if key.endswith("weight") and key not in head and key.partition(".")[0] in parts
        }
        for tensors in (wanted, in_own_layout(model, stored))
    ]
    return shapes[0] == shapes[1]
