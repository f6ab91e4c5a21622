"""Adapts a stored run to the hardware that resumes it."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from foveal.config.fields import Fields
from foveal.config.run_folder import HARDWARE
from foveal.engine.memory import largest_divisor
from foveal.errors import InputError
from foveal.files import read_json
from foveal.training.auto import has_bf16

log = logging.getLogger(__name__)

HARDWARE_FIELDS = ["device", "precision", "workers", "micro_batch"]

_EFFECTS = {
    "device": "so the result will differ a little from an unbroken run's",
    "precision": "so the result will differ a little from an unbroken run's",
    "micro_batch": "and with it BatchNorm's statistics and the draws of dropout and mixing",
}


def automatic_fields(run: Path, stored: Fields) -> list[str]:
    """The hardware fields that foveal chose for the run, because the user left them unset."""
    try:
        recorded = read_json(run / HARDWARE).get("automatic")
    except InputError:
        recorded = None
    if isinstance(recorded, list):
        return [name for name in HARDWARE_FIELDS if name in recorded]
    # Without the record: a GPU is what foveal chooses, but the CPU may have been asked for.
    return HARDWARE_FIELDS if stored.get("device") in ("cuda", "mps") else []


def on_this_hardware(
    stored: Fields,
    fields: Fields,
    given: Fields,
    automatic: Sequence[str],
    device: torch.device,
    processes: int,
) -> Fields:
    """The `fields` to resume with, with automatic ones unset where they no longer suit."""
    fields, stale = dict(fields), {"workers"}
    if not stored["device"].startswith(device.type):
        fields["device"] = given.get("device", device.type)
        stale |= {"precision", "micro_batch"}
    if fields["precision"] == "bf16" and not has_bf16(device):
        stale.add("precision")
    if "micro_batch" not in given:
        fields["micro_batch"] = largest_divisor(
            fields["batch_size"] // processes, fields["micro_batch"]
        )
    return {k: v for k, v in fields.items() if not (k in stale and k in automatic)}


def announce_changes(before: Fields, after: Fields, device: torch.device) -> None:
    for name, effect in _EFFECTS.items():
        if before[name] != after[name]:
            words = name.replace("_", "-")
            log.warning(f"The {words} changes from {before[name]} to {after[name]}, {effect}.")
    if after["precision"] == "bf16" and device.type != "mps" and not has_bf16(device):
        faster = "fp16" if device.type == "cuda" else "fp32"
        log.warning(f"This device has to emulate bf16, which is slow. Try --precision {faster}.")
