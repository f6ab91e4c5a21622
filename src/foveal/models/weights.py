"""Loads a state dict into a model strictly, with errors that say what does not match."""

import logging
import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from foveal.errors import InputError, listing
from foveal.heads import head_keys, head_layers
from foveal.models.hub import fetch, reaching_hub
from foveal.models.layers import resize_grid
from foveal.models.renaming import in_own_layout
from foveal.models.weight_files import read_tensors

log = logging.getLogger(__name__)

Head = Literal["required", "if it fits", "fresh"]

# Buffers that some versions of a model store and others compute.
_DERIVED = ("mask", "index", "_idxs", "coords_table", "position_ids", "num_batches_tracked")


class StateDictMismatch(InputError):
    """The weights are of another model."""


def load_weights(
    model: nn.Module, stored: dict[str, Tensor], origin: str, head: Head = "if it fits"
) -> bool:
    """Loads the weights, and returns whether their head was loaded too.

    Only the head may be left fresh, and only a position table may be resized.
    """
    wanted = model.state_dict()
    stored = in_own_layout(model, stored, origin)
    own_head = head_keys(model)
    fits = all(key in stored and stored[key].shape == wanted[key].shape for key in own_head)
    is_fresh = bool(own_head) and (head == "fresh" or (head == "if it fits" and not fits))
    if is_fresh:
        log.info(f"{origin} has no head for these classes, so the head starts fresh.")
        stored |= {key: wanted[key] for key in own_head}
    for key, tensor in wanted.items():
        if key.endswith("num_batches_tracked"):
            stored.setdefault(key, tensor)
        elif key.endswith("pos_embed") and key in stored and stored[key].shape != tensor.shape:
            stored[key] = _resized_table(stored[key], tensor, model, origin)

    missing = [key for key in wanted if key not in stored]
    misshapen = [
        f"{key} is {tuple(stored[key].shape)}, not {tuple(tensor.shape)}"
        for key, tensor in wanted.items()
        if key in stored and stored[key].shape != tensor.shape
    ]
    # Extra blocks mean a deeper variant, whose first layers would otherwise load silently.
    parts = {key.partition(".")[0] for key in wanted.keys() - own_head}
    known = wanted.keys() | dict(model.named_buffers()).keys()
    extra = [key for key in stored if key not in known]
    # A model with no classes has an Identity where the stored head belongs.
    layers = head_layers(model)
    heads = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
    deeper = [
        key
        for key in extra
        if key.partition(".")[0] in parts and not (key.endswith(_DERIVED) or key.startswith(heads))
    ]
    if missing or misshapen or deeper:
        faults = {"Missing": missing, "Of another shape": misshapen, "Left over": deeper}
        details = " ".join(f"{kind}: {listing(keys, 3)}." for kind, keys in faults.items() if keys)
        raise StateDictMismatch(f"{origin} does not fit this model. {details}")
    if extra:
        log.info(f"The model has no use for these tensors of {origin}: {listing(extra, 3)}.")
    model.load_state_dict({key: stored[key] for key in wanted})
    return not is_fresh


def no_pretrained_weights(name: str) -> InputError:
    return InputError(f"'{name}' has no pretrained weights. Give --weights a file, a run, or none.")


def create_pretrained_timm(name: str, options: dict[str, Any]) -> nn.Module:
    """Points timm at a cached file. Left to itself, it asks the hub every time."""
    import timm

    published = timm.get_pretrained_cfg(name)
    if published is None or not published.has_weights:
        raise no_pretrained_weights(name)
    overlay: dict[str, Any] = {}
    with reaching_hub(f"the pretrained weights of '{name}'"):
        if published.hf_hub_id:
            file = published.hf_hub_filename or "pytorch_model.bin"
            safe = file.replace("pytorch_model", "model").replace(".bin", ".safetensors")
            path = fetch(published.hf_hub_id, [safe, file])
            if path.suffix in (".safetensors", ".npz"):
                overlay = {"file": str(path), "custom_load": path.suffix == ".npz"}
            else:  # Older timm would unpickle it without limits.
                overlay = {"state_dict": read_tensors(path)}
        model: Any = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    for key in overlay:  # They are for loading only, and tensors would stay in memory.
        model.pretrained_cfg.pop(key, None)
    return model  # type: ignore[no-any-return]


def with_head_rows(
    model: nn.Module, stored: dict[str, Tensor], origin: str, rows: list[int]
) -> dict[str, Tensor]:
    """Cuts the stored head down to these rows. A row of -1 keeps the model's initial values."""
    wanted = model.state_dict()
    stored = in_own_layout(model, stored, origin)
    for key in head_keys(model):
        if key in stored and stored[key].shape[1:] == wanted[key].shape[1:]:
            if max(rows) >= len(stored[key]):
                raise InputError(
                    f"The stored head has {len(stored[key])} rows, so no row {max(rows)}."
                )
            stored[key] = torch.stack(
                [
                    stored[key][row] if row >= 0 else fresh
                    for row, fresh in zip(rows, wanted[key], strict=False)
                ]
            )
    return stored


def stored_class_count(model: nn.Module, stored: dict[str, Tensor]) -> int | None:
    """Counts the stored head's classes, if `model` is of the same architecture."""
    stored = in_own_layout(model, stored)
    return next((len(stored[key]) for key in reversed(head_keys(model)) if key in stored), None)


def _resized_table(table: Tensor, wanted: Tensor, model: nn.Module, origin: str) -> Tensor:
    """Resizes a square position table to the model's grid. Returns any other tensor unchanged."""
    if table.ndim != 3 or wanted.ndim != 3 or table.shape[2] != wanted.shape[2]:
        return table
    old, side = math.isqrt(table.shape[1]), math.isqrt(wanted.shape[1])
    rows, columns = getattr(getattr(model, "patch_embed", None), "grid_size", None) or (side, side)
    tokens = table.shape[1] - old**2
    if tokens != wanted.shape[1] - rows * columns:
        return table
    log.info(f"The position table of {origin} is resized from {old}x{old} to {rows}x{columns}.")
    patches = resize_grid(table[:, tokens:], (rows, columns), antialias=True)
    return torch.cat([table[:, :tokens], patches], 1)
