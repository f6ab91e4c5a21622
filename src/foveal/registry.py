"""Finds tasks by name: foveal's own, those of installed packages, and the user's."""

import sys
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from foveal.errors import InputError, first_line, listing, suggestion
from foveal.spec import TaskSpec

BUILTIN = {
    "classification": "foveal.tasks.classification:SPEC",
    "detection": "foveal.tasks.detection:SPEC",
    "mae": "foveal.tasks.mae:SPEC",
    "referring": "foveal.tasks.referring:SPEC",
    "regression": "foveal.tasks.regression:SPEC",
    "segmentation": "foveal.tasks.segmentation:SPEC",
}
DEFAULT_TASK = next(iter(BUILTIN))


def installed_tasks() -> dict[str, str]:
    """Where each task's spec is. Other packages add theirs as entry points in "foveal.tasks"."""
    others = {point.name: point.value for point in entry_points(group="foveal.tasks")}
    return BUILTIN | {name: place for name, place in others.items() if name not in BUILTIN}


@cache
def builtin_specs() -> dict[str, TaskSpec]:
    return {name: import_named(place) for name, place in BUILTIN.items()}


def get_spec(name: str) -> TaskSpec:
    """The installed task of this name, or the spec at package.module:SPEC, which it imports."""
    if name in BUILTIN:
        return builtin_specs()[name]
    known = installed_tasks()
    if ":" not in name and name not in known:
        hint = suggestion(name, known) or f" There are {listing(known, 9)}."
        raise InputError(f"There is no task '{name}'.{hint}")
    spec = import_named(known.get(name, name), "task")
    if not isinstance(spec, TaskSpec):
        raise InputError(f"The task '{name}' is not a foveal.plugin.TaskSpec.")
    if (
        spec.name in BUILTIN
        or not spec.name.isidentifier()
        or (name in known and name != spec.name)
    ):
        raise InputError(f"The task '{name}' cannot have the name '{spec.name}'. Rename its spec.")
    return spec


def stored_spec(name: str, origin: object, given: str | None = None) -> TaskSpec:
    """The task that a model folder names. It imports only an installed one, or the `given` one."""
    if given is None and name not in BUILTIN and name not in installed_tasks():
        raise InputError(
            f"{origin} is a model for the task '{name}', which is not installed. Install it, "
            "upgrade foveal, or if it is your own, name it again: --task package.module:SPEC"
        )
    spec = get_spec(given or name)
    if spec.name != name:
        raise InputError(f"{origin} is a model for the task '{name}', not '{spec.name}'.")
    return spec


def spec_of_model(architecture: str) -> TaskSpec | None:
    """The task that this architecture is made for, if it suits only one."""
    specs = builtin_specs().values()
    return next((s for s in specs if any(fnmatchcase(architecture, p) for p in s.models)), None)


def import_named(name: str | type, kind: str = "class") -> Any:
    """Import package.module:attribute. This runs its code, so never pass a name from a model."""
    if not isinstance(name, str):
        return name
    module, _, attribute = name.partition(":")
    # As under `python -m`: an installed command does not look in the working directory.
    if not module.startswith("foveal.") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"The {kind} '{name}' cannot be imported: {first_line(error)}. Name it as "
            "package.module:attribute, installed or under the working directory."
        ) from error
