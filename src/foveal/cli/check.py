from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.options import CheckOptions
from foveal.config.recipe import with_data_sections
from foveal.files import to_json


@dataclass
class Check:
    """
    foveal check photos/
    foveal check photos/ --deep --out findings/
    """

    data: Positional[str]
    """A folder, a table or an archive."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object and nothing else."""
    deep: FlagCreatePairsOff[bool] = False
    """Also find likely wrong labels, near-duplicates and outliers, with a pretrained backbone."""
    out: Path | None = None
    """With --deep: a folder, or a .html or .csv name, for a page and a table of the findings."""
    device: str | None = None
    """With --deep: cpu, cuda, cuda:N or mps."""
    overwrite: FlagCreatePairsOff[bool] = False
    """Let --out replace a file that belongs to a data set or to a run."""


def run(arguments: Sequence[str]) -> None:
    kind = with_data_sections(CheckOptions, named_task(arguments))
    command, fields = parse("check", arguments, Check, kind)
    with starting():
        from foveal.training.check import UnusableData, check_data

    flags = command.deep, command.out, command.device, command.overwrite
    check = partial(check_data, command.data, fields, *flags)
    if not command.json:
        check(show=print)
        return
    try:
        print(to_json(check()))
    except UnusableData as error:
        print(to_json(error.report))
        raise
