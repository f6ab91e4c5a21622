from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.errors import InputError
from foveal.reporting.console import say
from foveal.reporting.text import print_table

# More do not fit side by side, and are shown as a sweep is.
_MOST_COLUMNS = 6


@dataclass
class Report:
    """
    foveal report runs/a
    foveal report runs/a runs/b --out comparison.html
    """

    runs: Positional[list[Path]]
    """A run folder, several to compare, or a sweep's folder."""
    out: Path | None = None
    """The HTML file. Default: the folder's report.html, or comparison.html for several."""
    overwrite: FlagCreatePairsOff[bool] = False
    """Let --out replace a file that belongs to a data set or to a run."""


def run(arguments: Sequence[str]) -> None:
    command, _ = parse("report", arguments, Report)
    if not command.runs:
        raise InputError("Name a run folder, or several to compare: foveal report runs/a runs/b")

    from foveal.config.run_folder import REPORT, SWEEP
    from foveal.inference.overwrite import guarding

    paths = list(dict.fromkeys(command.runs))
    own = paths[0].expanduser() / REPORT if len(paths) == 1 else None
    out = command.out or own or Path("comparison.html")
    is_own = own is not None and out.resolve() == own.resolve()
    with nullcontext() if is_own else guarding(out, command.overwrite, command.runs):
        if own and (own.parent / SWEEP).is_file():
            _report_sweep(own.parent, None if is_own else out)
        else:
            _report_runs(paths, out)
    say(f"Wrote {out}")


def _report_sweep(folder: Path, elsewhere: Path | None) -> None:
    from foveal.reporting.ranking import Ranking
    from foveal.reporting.sweep_page import sweep_page
    from foveal.training.run_report import write_page
    from foveal.training.sweep.results import print_ranking, read_sweep, write_results

    entries = read_sweep(folder)
    if elsewhere is None:
        ranking = write_results(folder, entries)
    else:
        ranking = Ranking(entries)
        write_page(sweep_page(str(folder), ranking, elsewhere.parent), elsewhere)
    print_ranking(ranking)


def _report_runs(paths: Sequence[Path], out: Path) -> None:
    from foveal.reporting.page import differing_settings, outcome_rows
    from foveal.reporting.sweep_page import sweep_page
    from foveal.training.run_report import read_record, write_page, write_report
    from foveal.training.sweep.results import print_ranking, rank_runs, run_folders

    runs = [read_record(path) for path in run_folders(paths)]
    ranking = rank_runs(runs)
    if ranking and len(runs) > _MOST_COLUMNS:
        write_page(sweep_page("Runs compared", ranking, out.parent), out)
    else:
        write_report(runs, out, ranking)
        names = ["", *(run.name for run in runs)]
        print_table([names, *outcome_rows(runs), *differing_settings(runs)])
    if ranking:
        print_ranking(ranking)
