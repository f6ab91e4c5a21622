"""Turns the arguments of `foveal.train` into the plain fields that a recipe file could hold."""

from foveal.config.fields import Fields, flatten, overlay
from foveal.config.recipe import Recipe
from foveal.config.recipe_files import find_recipe, read_recipe
from foveal.data.frames.frame import has_frames
from foveal.data.frames.store import path_of_data
from foveal.errors import InputError, as_path, require_type

_PLACES = ("out", "exclude", "weights", "distill.teacher", "distill.weights")
# These are opened before the fields are checked.
_TEXTS = dict.fromkeys(_PLACES, "a name or a path") | {
    "task": "a task's name, or 'package.module:SPEC'",
    "model": "a model's name or folder (foveal.Trainer takes a module)",
}


def recipe_fields(recipe: object) -> Fields:
    if isinstance(recipe, Recipe):
        return flatten(recipe.model_dump(exclude_unset=True))
    if has_frames(recipe):
        raise InputError("The first argument is a recipe. Name the data: foveal.train(data=...).")
    takes = "a foveal.Recipe, a preset's name or a TOML file's path"
    return {} if recipe is None else read_recipe(find_recipe(as_path("recipe", recipe, takes)))


def given_fields(base: Fields, nested: Fields) -> Fields:
    """The fields by their dotted names, with a stored frame's path in the place of the frame."""
    data = {name: nested[name] for name in ("data", "val_data") if nested.get(name) is not None}
    fields = flatten({name: value for name, value in nested.items() if name not in data})
    for name, takes in _TEXTS.items():
        require_type(name, fields.get(name), str | None, takes)
    reading = overlay(base, fields)
    return fields | {name: path_of_data(name, value, reading) for name, value in data.items()}
