"""Reads a file of `torch.save` without running its code, whatever lies beside the tensors."""

import pickle
import pickletools
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

# The format before torch 1.6: a magic number, a version, the system's sizes, and the content.
_LEGACY_PICKLES = 4


class _Inert:
    """Stands in for a class or function that a pickle names, and does nothing."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _Fillable(_Inert):
    """Gives a dictionary where it is called without data, as the subclasses of dict are.

    The unpickler fills only real dictionaries, and settings are often a yacs node or an EasyDict.
    """

    def __new__(cls, *args: object) -> Any:
        has_data = any(not isinstance(arg, type | None) for arg in args)
        return super().__new__(cls) if has_data else OrderedDict()


def unpickle(path: Path) -> Any:
    """torch's restricted unpickler, told to read the settings saved beside weights as nothing."""
    names = _named_globals(path)
    # A dictionary cannot take every state, such as that of an object with slots.
    with suppress(TypeError, ValueError, pickle.UnpicklingError):
        return _load(path, [(_Fillable, name) for name in names])
    return _load(path, [(_Fillable if "yacs" in name else _Inert, name) for name in names])


def _load(path: Path, stand_ins: list[Any]) -> Any:
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _named_globals(path: Path) -> list[str]:
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:
        return [
            str(name).replace("__builtin__", "builtins").replace(" ", ".")
            for _ in range(_LEGACY_PICKLES)
            for opcode, name, _ in pickletools.genops(file)
            if opcode.name == "GLOBAL"
        ]
