"""Train vision models with PyTorch. The names here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foveal.models.timm_entries import register_with_timm
from foveal.version import __version__

if TYPE_CHECKING:
    from foveal import ops, plugin
    from foveal.config.recipe import Recipe
    from foveal.data.images.decode import read_image
    from foveal.errors import InputError, RunError
    from foveal.inference.export.api import export
    from foveal.inference.model import load
    from foveal.models.create import create_model
    from foveal.protocols import Hook, Task
    from foveal.training.check import check
    from foveal.training.train import train
    from foveal.training.trainer import Trainer

__all__ = [
    "Hook",
    "InputError",
    "Recipe",
    "RunError",
    "Task",
    "Trainer",
    "__version__",
    "check",
    "create_model",
    "export",
    "load",
    "ops",
    "plugin",
    "read_image",
    "train",
]

# Imported on first use: torch takes seconds to load, and `foveal --help` needs none of it.
_HOMES = {
    "Hook": "protocols",
    "InputError": "errors",
    "RunError": "errors",
    "Task": "protocols",
    "Trainer": "training.trainer",
    "check": "training.check",
    "create_model": "models.create",
    "export": "inference.export.api",
    "load": "inference.model",
    "read_image": "data.images.decode",
    "train": "training.train",
}


register_with_timm()


def __getattr__(name: str) -> Any:
    if name in ("ops", "plugin"):
        return import_module(f"foveal.{name}")
    if name == "Recipe":
        return import_module("foveal.config.recipe").recipe_class()
    if name not in _HOMES:
        raise AttributeError(f"module 'foveal' has no attribute {name!r}")
    return getattr(import_module(f"foveal.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
