from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.config.options import ThroughputOptions
from foveal.files import to_json
from foveal.reporting.text import format_values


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
    print(to_json(result) if command.json else format_values(result))
