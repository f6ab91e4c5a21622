"""Reads and writes safetensors files, with a checksum of the tensors in their metadata."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from foveal.errors import InputError, first_line

CHECKSUM = "foveal_sha256"
_METADATA_START = 8 + len('{"__metadata__":')


def checksum_of(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_safetensors(
    path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    metadata = {"format": "pt", **(metadata or {})}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        # The system's error number survives only in the message.
        if match := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise
    # safetensors writes through a private temporary file, which teammates could not read.
    path.chmod(usual_mode)
    _order_metadata(path, metadata)


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata, after verifying the checksum if there is one."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error
    if CHECKSUM in metadata and metadata[CHECKSUM] != checksum_of(tensors):
        raise InputError(
            f"{path} is damaged: its weights do not match their checksum. Copy it again. "
            "In a run whose checkpoint is intact, `foveal resume RUN` restores it."
        )
    return tensors, metadata


def _order_metadata(path: Path, metadata: Mapping[str, str]) -> None:
    """Rewrite the metadata in a fixed order, so that equal weights give equal files."""
    ordered = json.dumps(metadata, separators=(",", ":")).encode()
    with path.open("r+b") as file:
        file.seek(_METADATA_START)
        if sorted(file.read(len(ordered))) == sorted(ordered):
            file.seek(_METADATA_START)
            file.write(ordered)
