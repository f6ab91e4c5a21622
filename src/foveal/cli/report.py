from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.errors import InputError
from foveal.reporting.console import say
from foveal.reporting.text import print_table


@dataclass
class Report:
    runs: Positional[list[Path]]
    """A run folder, or several to compare."""
    out: Path | None = None
    """The HTML file. Default: the run's report.html, or comparison.html."""
    overwrite: FlagCreatePairsOff[bool] = False
    """Let --out replace a file that belongs to a data set or to a run."""


def run(arguments: Sequence[str]) -> None:
    command, _ = parse("report", arguments, Report)
    if not command.runs:
        raise InputError("Name a run folder, or several to compare: foveal report runs/a runs/b")

    from foveal.config.run_folder import REPORT
    from foveal.inference.overwrite import guarding
    from foveal.reporting.page import differing_settings, outcome_rows
    from foveal.training.run_report import read_record, write_report

    runs = [read_record(path) for path in dict.fromkeys(command.runs)]
    own = command.runs[0].expanduser() / REPORT if len(runs) == 1 else None
    out = command.out or own or Path("comparison.html")
    is_own = own is not None and out.resolve() == own.resolve()
    with nullcontext() if is_own else guarding(out, command.overwrite, command.runs):
        write_report(runs, out)
    print_table([["", *(run.name for run in runs)], *outcome_rows(runs), *differing_settings(runs)])
    say(f"Wrote {out}")
