from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.config.options import ModelOptions
from foveal.reporting.console import say


@dataclass
class Export:
    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""
    format: Literal["onnx"] = "onnx"
    """The kind of file."""
    out: Path | None = None
    """The file to write. Default: model.onnx."""
    overwrite: FlagCreatePairsOff[bool] = False
    """Let --out replace a file that belongs to a data set or to a run."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("export", arguments, Export, ModelOptions)
    options, out = ModelOptions.parse(fields), command.out or Path(f"model.{command.format}")

    with starting():
        from foveal.inference.export import export_onnx
        from foveal.inference.overwrite import guarding

    with guarding(out, command.overwrite, [command.source]):
        difference = export_onnx(command.source, options, out)
    say(f"Wrote {out}. In onnxruntime it differs from the model by {difference:.1g}.")
