"""The model folder on disk: model.safetensors beside config.json."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from foveal.errors import InputError
from foveal.files import (
    read_json,
    replacing,
    require_format,
    require_shallow,
    write_json,
    write_text,
)
from foveal.tensor_files import CHECKSUM, checksum_of, read_safetensors, write_safetensors

FORMAT = 2
"""The newest that is read. A folder is written in the oldest format that can hold it."""
WEIGHTS = "model.safetensors"
FROZEN = "frozen.safetensors"
CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
FROZEN_BESIDE = {"foveal_frozen": FROZEN}
"""The metadata of a weights file that holds only the tensors that train."""


@dataclass(frozen=True)
class FrozenWeights:
    """Tensors that never change in a run, so that its folders can share one file of them."""

    tensors: dict[str, Tensor]
    shared: tuple[Path, os.stat_result] | None = None
    """A file that holds them, and its identity when it was written."""

    def write(self, path: Path) -> None:
        """Make a hard link to the shared file, or where that fails a file of its own."""
        if self.shared is not None:
            source, identity = self.shared
            with suppress(OSError):
                path.hardlink_to(source)
                if os.path.samestat(path.stat(), identity):
                    return
            path.unlink(missing_ok=True)
        write_safetensors(path, self.tensors, {CHECKSUM: checksum_of(self.tensors)})


def write_model_folder(
    folder: Path,
    weights: dict[str, Tensor],
    config: Mapping[str, Any],
    files: Mapping[str, str],
    frozen: FrozenWeights | None = None,
) -> None:
    """`weights` are the whole model, or with `frozen` the rest of it."""
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        write_text(folder / name, text)
    if frozen is not None:
        with replacing(folder / FROZEN) as scratch:
            frozen.write(scratch)
    # Inside the file, the checksum is replaced in the same rename as the weights.
    metadata = {CHECKSUM: checksum_of(weights)} | (FROZEN_BESIDE if frozen else {})
    with replacing(folder / WEIGHTS) as scratch:
        write_safetensors(scratch, weights, metadata)
    write_json(folder / CONFIG, {"format": 2 if frozen else 1, **config})


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read and verify a safetensors file, with the frozen tensors beside it if it has any."""
    tensors, metadata = read_safetensors(path)
    if not metadata.items() >= FROZEN_BESIDE.items():
        return tensors
    if not (frozen := path.with_name(FROZEN)).is_file():
        raise InputError(f"{frozen} is missing. It holds the backbone, so copy the whole folder.")
    return read_safetensors(frozen)[0] | tensors


def is_intact(folder: Path) -> bool:
    try:
        return "format" in read_json(folder / CONFIG) and bool(read_weights(folder / WEIGHTS))
    except InputError:
        return False


def find_model_folder(path: Path) -> Path | None:
    """The folder itself, or a run's best model, or its last if none has been scored yet."""
    for folder in (path, path / "best", path / "last"):
        if (folder / CONFIG).is_file() and "format" in read_json(folder / CONFIG):
            return folder
    return None


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    require_shallow(config, folder / CONFIG)
    require_format(folder, config.pop("format"), FORMAT)
    return config
