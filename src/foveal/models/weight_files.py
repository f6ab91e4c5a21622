"""Reads the tensors out of a weights file, however it was wrapped, without running its code."""

import logging
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.errors import InputError, first_line, listing, suggestion
from foveal.files import read_json, require_shallow
from foveal.model_folder import CONFIG, WEIGHTS, find_model_folder, read_weights
from foveal.models.config import ModelConfig
from foveal.models.hub import WEIGHT_FILES, download
from foveal.models.mae.key_maps import card_from_transformers
from foveal.models.probe import backbone_tensors

log = logging.getLogger(__name__)

_WRAPPERS = ("model", "state_dict", "model_state_dict", "module", "model_ema", "state_dict_ema")


class WeightFile(NamedTuple):
    path: Path
    card: ModelConfig | None


def find_weights(weights: str) -> WeightFile:
    """`weights` is a file, a model folder, a run folder, another folder, or hf:ORG/NAME."""
    is_remote = weights.startswith("hf:")
    path = download(weights.removeprefix("hf:")) if is_remote else Path(weights).expanduser()
    if path.is_file():
        in_model_folder = path.name == WEIGHTS and find_model_folder(path.parent) == path.parent
        return WeightFile(path, ModelConfig.read(path.parent) if in_model_folder else None)
    if not path.is_dir():
        raise InputError(
            f"The weights '{weights}' do not exist.{suggestion(weights, ['pretrained', 'none'])} "
            "Give pretrained, none, a file, a folder or hf:ORG/NAME."
        )
    folder = find_model_folder(path)
    if folder == path / "last":
        lack = f"{CONFIG} is missing from its best/" if (path / "best").exists() else "no best/ yet"
        log.warning(f"Using the last weights of {path}, not the best: {lack}.")
    for name in WEIGHT_FILES:
        if (file := (folder or path) / name).is_file():
            return WeightFile(file, describe_folder(folder or path))
    others = [file for file in path.iterdir() if file.suffix in (".pth", ".pt", ".safetensors")]
    if folder is None and len(others) == 1:
        return WeightFile(others[0], None)
    raise InputError(f"{folder or path} holds no {WEIGHT_FILES[0]}. Name the weights file itself.")


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        content = read_weights(path) if _is_safetensors(path) else _unpickle(path)
    except InputError:
        raise
    except (
        pickle.UnpicklingError,
        RuntimeError,
        OSError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        raise InputError(
            f"{path} is damaged, or holds more than plain tensors: {_reason(error)}"
        ) from error
    while isinstance(content, Mapping) and (
        key := next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
    ):
        content = content[key]
    entries = content if isinstance(content, Mapping) else {}
    tensors = {str(name): value for name, value in entries.items() if isinstance(value, Tensor)}
    if not tensors:
        raise InputError(
            f"{path} holds no state dictionary, only: {listing(entries) or 'an object'}."
        )
    return tensors


def read_backbone(file: WeightFile) -> dict[str, Tensor]:
    """The tensors to start a new model from. A probe's head is of no use to one."""
    tensors = read_tensors(file.path)
    return backbone_tensors(tensors) if file.card and file.card.probe != "none" else tensors


def describe_folder(folder: Path) -> ModelConfig | None:
    """What the folder's config.json says, if foveal or Transformers' ViTMAE wrote it."""
    if find_model_folder(folder) == folder:
        return ModelConfig.read(folder)
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    require_shallow(config, folder / CONFIG)
    return (
        ModelConfig.parse(card_from_transformers(config))
        if config.get("model_type") == "vit_mae"
        else None
    )


class _Inert:
    """Stands in for a class or function that a pickle names, and does nothing."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{" or path.suffix == ".safetensors"


def _unpickle(path: Path) -> Any:
    """torch's restricted unpickler, told to read the settings saved beside weights as nothing."""
    names = ["argparse.Namespace", "yacs.config.CfgNode"]
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # The unpickler fills only real dictionaries, and a yacs node is filled like one.
    stand_ins: list[Any] = [(OrderedDict if "yacs" in name else _Inert, name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _reason(error: Exception) -> str:
    """torch's message begins by advising to turn the safety off; the cause comes later."""
    return first_line(Exception(str(error).rpartition("WeightsUnpickler error:")[2] or repr(error)))
