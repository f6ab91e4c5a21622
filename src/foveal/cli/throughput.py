from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.config.options import ThroughputOptions
from foveal.data.config import as_shape
from foveal.files import to_json
from foveal.reporting.text import speed


@dataclass
class Throughput:
    """
    foveal throughput resnet18 --batch-size 64
    """

    source: Positional[str]
    """A model's name, a model folder or a run folder."""

    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object and nothing else."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("throughput", arguments, Throughput, ThroughputOptions)
    options = ThroughputOptions.parse(fields)

    with starting():
        from foveal.inference.throughput import measure_throughput

    result = measure_throughput(command.source, options)
    print(to_json(result) if command.json else _in_words(result))


def _in_words(result: dict[str, Any]) -> str:
    height, width = as_shape(result["image_size"])
    lines = [f"input      {height}x{width} pixels, batch size {result['batch_size']:,}"]
    lines += [f"{n:11}{speed(result[f'{n}_images_per_second'])}" for n in ("inference", "training")]
    if result["peak_memory_mb"]:
        lines.append(f"memory     {result['peak_memory_mb']:,.0f} MB at the peak")
    return "\n".join(lines)
