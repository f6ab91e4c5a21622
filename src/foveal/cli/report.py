from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.errors import InputError
from foveal.reporting.console import say
from foveal.reporting.tables import print_table


@dataclass
class Report:
    runs: Positional[list[Path]]
    """A run folder, or several to compare."""
    out: Path | None = None
    """The HTML file; the run's report.html, or comparison.html, if open."""


def run(arguments: Sequence[str]) -> None:
    command, _ = parse("report", arguments, Report)
    if not command.runs:
        raise InputError("Name a run folder, or several to compare: foveal report runs/a runs/b")

    from foveal.recipes.reports import read_record, write_report
    from foveal.reporting.page import differing_settings, outcome_rows

    runs = [read_record(path) for path in dict.fromkeys(command.runs)]
    path = write_report(runs, command.out)
    print_table(["", *(run.name for run in runs)], outcome_rows(runs) + differing_settings(runs))
    say(f"Wrote {path}")
