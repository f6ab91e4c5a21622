"""The model folder on disk: model.safetensors beside config.json."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from foveal.files import read_json, replacing, require_format, write_json, write_text

FORMAT = 1
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
TOKENIZER = "tokenizer.json"


def write_model_folder(
    folder: Path, weights: dict[str, Tensor], config: Mapping[str, Any], files: Mapping[str, str]
) -> None:
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        write_text(folder / name, text)
    with replacing(folder / WEIGHTS) as scratch:
        write_tensors(scratch, weights)
    write_json(folder / CONFIG, {"format": FORMAT, **config})


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        # The system's error number survives only in the message.
        if match := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise
    # safetensors writes through a private temporary file, which teammates could not read.
    path.chmod(usual_mode)


def find_model_folder(path: Path) -> Path | None:
    """The folder itself, or a run's best model, or its last if none has been scored yet."""
    for folder in (path, path / "best", path / "last"):
        if (folder / CONFIG).is_file() and "format" in read_json(folder / CONFIG):
            return folder
    return None


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    require_format(folder, config.pop("format"), FORMAT)
    return config
