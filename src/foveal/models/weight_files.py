"""Reads the tensors out of a weights file, however it was wrapped, without running its code."""

import logging
import pickle
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from foveal.errors import InputError, first_line, suggestion
from foveal.files import read_json, require_shallow
from foveal.model_folder import CONFIG, WEIGHTS, find_model_folder, read_weights
from foveal.models.config import ModelConfig
from foveal.models.hub import WEIGHT_FILES, download
from foveal.models.mae.key_maps import card_from_transformers
from foveal.models.pickles import unpickle
from foveal.models.probe import backbone_tensors
from foveal.models.weight_sets import choose_set

log = logging.getLogger(__name__)


class WeightFile(NamedTuple):
    path: Path
    card: ModelConfig | None
    key: str | None = None
    """The set of weights to take, if the file holds several."""


def find_weights(weights: str, key: str | None = None) -> WeightFile:
    """`weights` is a file, a model folder, a run folder, another folder, or hf:ORG/NAME."""
    file = _locate(weights)
    if file.card is not None:
        refuse_key(key, f"on {weights}, which holds one set of weights")
    return file._replace(key=key)


def refuse_key(key: str | None, condition: str = "unless weights names a checkpoint") -> None:
    if key is not None:
        raise InputError(f"weights_key has no effect {condition}.")


def _locate(weights: str) -> WeightFile:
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


def read_tensors(path: Path, key: str | None = None) -> dict[str, Tensor]:
    try:
        content = read_weights(path) if _is_safetensors(path) else unpickle(path)
    except InputError:
        raise
    except (
        pickle.UnpicklingError,
        RuntimeError,
        OSError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
    ) as error:
        raise InputError(
            f"{path} is damaged, or holds more than plain tensors: {_reason(error)}"
        ) from error
    return choose_set(content, key, str(path))


def read_backbone(file: WeightFile) -> dict[str, Tensor]:
    """The tensors to start a new model from. A probe's head is of no use to one."""
    tensors = read_tensors(file.path, file.key)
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


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{" or path.suffix == ".safetensors"


def _reason(error: Exception) -> str:
    """torch's message begins by advising to turn the safety off; the cause comes later."""
    return first_line(Exception(str(error).rpartition("WeightsUnpickler error:")[2] or repr(error)))
