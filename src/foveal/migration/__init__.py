"""Turns a command line or a YAML file of Vim, InternImage, MAE or CGFormer into a recipe."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from foveal.config.fields import Fields, flatten, to_settings
from foveal.config.recipe import recipe_class
from foveal.errors import InputError
from foveal.migration import cgformer, internimage, mae, vim
from foveal.migration.legacy_args import LegacyArgs
from foveal.migration.yaml_files import read_yaml


class Migration(NamedTuple):
    fields: Fields
    notices: list[str]
    """Messages about settings that were dropped or changed their meaning."""


def migrate(source: str, flags: Sequence[str], processes: int = 1) -> Migration:
    """Translate `source`, a YAML file or the name of the script that took `flags`."""
    legacy, fields = _translate(source, list(flags), processes)
    fields = flatten(fields)
    try:
        to_settings(recipe_class(), fields)
    except InputError as error:
        raise InputError(f"These settings make no valid recipe. {error}") from None
    return Migration(fields, legacy.notices())


def _translate(source: str, flags: list[str], processes: int) -> tuple[LegacyArgs, Fields]:
    name = PurePosixPath(source.replace("\\", "/").lower()).name
    given = {flag.partition("=")[0] for flag in flags}
    if name.endswith((".yaml", ".yml")):
        if cgformer.recognises(read_yaml(source)):
            return cgformer.translate(["--config", source, *flags], processes)
        return internimage.translate(["--cfg", source, *flags], processes)
    stem = name.removesuffix(".py")
    if (phase := stem.removeprefix("main_")) in mae.PHASES:
        return mae.translate(phase, flags, processes)
    if stem in ("train", "cgformer"):
        return cgformer.translate(flags, processes)
    if stem == "internimage" or (stem == "main" and "--cfg" in given):
        return internimage.translate(flags, processes)
    if stem in ("main", "vim"):
        return vim.translate(flags, processes)
    raise InputError(
        f"'{source}' is neither a YAML file nor one of the scripts: main.py (Vim's, or with --cfg "
        "InternImage's), main_pretrain.py, main_finetune.py, main_linprobe.py and train.py."
    )
