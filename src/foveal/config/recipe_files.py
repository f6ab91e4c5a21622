"""Recipes as TOML: the presets, the user's own, and the one stored in a run."""

import re
import tomllib
from pathlib import Path

import tomli_w

from foveal.config.fields import Fields, flatten, nest
from foveal.errors import InputError, suggestion
from foveal.files import nested_too_deeply, read_text, require_format, require_shallow
from foveal.registry import builtin_specs

FORMAT = 1


def presets() -> dict[str, Path]:
    folders = [spec.presets for spec in builtin_specs().values() if spec.presets]
    return dict(sorted((path.stem, path) for each in folders for path in each.glob("*.toml")))


def find_recipe(name: str) -> Path:
    """A preset's name, or the path of a file."""
    path = presets().get(name, Path(name).expanduser())
    if path.is_dir():
        raise InputError(
            f"'{name}' is a folder, not a recipe. To train on its images use --data {name}; "
            f"to continue a run, foveal resume {name}."
        )
    if not path.is_file():
        raise InputError(
            f"'{name}' is neither a preset nor a file.{suggestion(name, presets())} "
            "`foveal recipes` lists the presets."
        )
    return path


def read_recipe(path: Path) -> Fields:
    # Old Macs end lines with CR, and pages that recipes are copied from put hard spaces round "=".
    text = re.sub(r"\r\n?", "\n", read_text(path))
    text = re.sub(r"(?m)^[\w.\s]*(=[ \xa0]*)?", lambda key: key[0].replace("\xa0", " "), text)
    try:
        nested = tomllib.loads(text)
    except RecursionError:
        raise nested_too_deeply(path) from None
    except ValueError as error:
        hint = " Put Windows paths in 'single quotes'." if "\\" in str(error) else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from error
    require_shallow(nested, path)
    require_format(path, nested.pop("format", FORMAT), FORMAT)
    return flatten(nested)


def to_toml(fields: Fields) -> str:
    return tomli_w.dumps({"format": FORMAT, **nest(dict(sorted(fields.items())))})
