"""Makes the files that are pushed. Each is written anew, so nothing travels that is not named."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from foveal.errors import InputError
from foveal.files import read_json, read_text
from foveal.model_folder import (
    CONFIG,
    FROZEN,
    TOKENIZER,
    find_model_folder,
    read_weights,
    write_model_folder,
)
from foveal.models.architectures import is_users_own
from foveal.models.config import ModelConfig
from foveal.models.hub import revisions
from foveal.models.weight_files import find_weights
from foveal.settings import resolved
from foveal.sharing.card import CARD, OWN_MODEL, write_card
from foveal.sharing.origin import find_origin

LOCAL_MODEL = "hf:(local)"
"""Stands for a Transformers model from a folder. Its config is stored, so any name will do."""

# The threshold is of no use without the training images' embeddings, which stay behind.
_DROPPED = ("unfamiliar_above", "_name_or_path")
_NAMES = ("classes", "label_names", "names", "ignored_names")
"""Entries that hold the names of classes, which may look like anything."""
_PATH = re.compile(
    r"[/\\]|^~|\.(pth?|bin|ckpt|safetensors|np[yz]|pkl|h5|onnx|json|ya?ml|toml|txt|csv|py"
    r"|jpe?g|png|tiff?)$",
    re.IGNORECASE,
)


def write_package(source: str, out: Path, repository: str, licence: str | None) -> list[str]:
    """Writes a model folder with a card. Returns the names of the source's files that it lacks."""
    if find_model_folder(path := Path(source).expanduser()) is None:
        state = "holds no trained model" if path.exists() else "does not exist"
        raise InputError(f"{source} {state}. Give a model folder or a run folder.")
    file = find_weights(str(path))
    if file.card is None:
        raise InputError(
            f"{source} holds the weights of a foveal.Trainer's model, which foveal.load cannot "
            "open, so it is not pushed."
        )
    folder, stored = file.path.parent, read_json(file.path.with_name(CONFIG))
    config = _without_dropped(stored) | {"architecture": _public_name(file.card)}
    for entry, text in _texts(config | {"architecture": None, "revisions": None}, ""):
        is_own_argument = is_users_own(file.card.architecture) and entry.startswith("model_args")
        if _PATH.search(text) or (is_own_argument and _is_here(text)):
            raise InputError(
                f"{folder / CONFIG} would give away a path or a file name: {entry} is '{text}'. "
                "Copy the folder, change that entry in the copy, and push the copy."
            )
    texts = {TOKENIZER: read_text(folder / TOKENIZER)} if (folder / TOKENIZER).is_file() else {}
    if "text_encoder" in file.card.model_args and not texts:
        raise InputError(f"{folder / TOKENIZER} is missing, and the model cannot do without it.")
    # With a frozen backbone's tensors among the rest, so no file of an earlier push is ever read.
    write_model_folder(out, read_weights(file.path), config, texts)
    public = resolved(ModelConfig.read(out))
    write_card(out / CARD, repository, public, folder, find_origin(folder, file.card), licence)
    sent = {FROZEN, *(each.name for each in out.iterdir())}
    return sorted(each.name for each in folder.iterdir() if each.name not in sent)


def _public_name(config: ModelConfig) -> str:
    """The architecture, unless it names a module or a folder of the user's."""
    name = config.architecture
    if is_users_own(name):
        return OWN_MODEL
    place = name.removeprefix("hf:")
    is_public = place == name or place in config.revisions or place in revisions([place])
    return name if is_public else LOCAL_MODEL


def _without_dropped(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_dropped(item) for key, item in value.items() if key not in _DROPPED}
    return [*map(_without_dropped, value)] if isinstance(value, list) else value


def _texts(value: Any, entry: str) -> Iterator[tuple[str, str]]:
    """Each string but the classes' names, and each key that is no identifier, with its entry."""
    if isinstance(value, str):
        yield entry, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, entry)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if not key.isidentifier():
                yield f"a key of {entry}", key
            if key not in _NAMES or entry.startswith("model_args"):
                yield from _texts(item, f"{entry}.{key}".lstrip("."))


def _is_here(name: str) -> bool:
    """The user's own factory may take a bare name for a folder in the working directory."""
    return any(each.name == name for each in Path.cwd().iterdir())
