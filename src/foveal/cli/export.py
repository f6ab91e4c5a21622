from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.config.options import ExportConfig, ExportOptions
from foveal.reporting.console import say
from foveal.reporting.text import number, print_table

if TYPE_CHECKING:
    from foveal.inference.export.quantize import Measures


@dataclass
class Export:
    """
    foveal export runs/a --out model.onnx
    foveal export runs/a --quantize int8    # a quarter of the size
    """

    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""
    out: Path | None = None
    """The file to write, ending in .onnx or .pt2. Default: model.onnx."""
    overwrite: FlagCreatePairsOff[bool] = False
    """Let --out replace a file that belongs to a data set or to a run."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse(
        "export", arguments, Export, ExportOptions, common=[*ExportConfig.model_fields]
    )
    ExportOptions.parse(fields)  # Refuses a bad value before torch is imported.

    with starting():
        from foveal.inference.export.api import export

    done = export(command.source, command.out, overwrite=command.overwrite, **fields)
    if done.before and done.after:
        names = [name for name in done.after.metrics if name != "count"]
        rows = [_row("fp32", done.before, names), _row("int8", done.after, names)]
        print_table([["", *names, "size", "latency"], *rows])
        say(f"Wrote {done.path}.")
    else:
        say(f"Wrote {done.path}. Its outputs differ from the model's by {done.difference:.1g}.")
    if done.script:
        say(f"To run it without foveal: python {done.script} IMAGE")


def _row(title: str, measures: "Measures", names: list[str]) -> list[str]:
    scores = [number(measures.metrics[name]) for name in names]
    return [title, *scores, f"{measures.size / 1e6:.1f} MB", f"{measures.latency * 1e3:.1f} ms"]
