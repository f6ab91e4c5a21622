from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.config.options import InferenceOptions
from foveal.errors import InputError
from foveal.reporting.console import say


@dataclass
class Explain:
    """
    foveal explain runs/a cat.jpg --out why/
    """

    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""
    images: Positional[list[str]]
    """Image files, folders to search for them, and tables that name them."""
    out: Path = Path("explanations")
    """The folder for the pictures."""
    label: str | None = None
    """The class or the target to explain. Default: the likeliest class, or the first target."""


def run(arguments: Sequence[str]) -> None:
    unused = ("mask_ratio", "normalize_targets")
    command, fields = parse("explain", arguments, Explain, InferenceOptions, unused)
    options = InferenceOptions.parse(fields)
    if not command.images:
        raise InputError("Name the images to explain: foveal explain MODEL IMAGES")

    with starting():
        from foveal.inference.explain import explain

    say(f"Wrote {explain(command.source, command.images, options, command.label, command.out)}")
