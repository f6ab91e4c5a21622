from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.fields import to_fields, to_settings
from foveal.config.options import CheckOptions
from foveal.config.recipe import refuse_foreign_fields, with_data_sections
from foveal.errors import InputError
from foveal.files import to_json
from foveal.registry import get_spec
from foveal.reporting.console import say
from foveal.reporting.text import one_line, print_table

if TYPE_CHECKING:
    from foveal.audit.findings import Findings
    from foveal.data.check import Checked

_LINES = 10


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
    options = to_settings(kind, fields)
    if not command.deep and (command.out or command.device):
        raise InputError("--out and --device have no effect without --deep.")
    if command.overwrite and command.out is None:
        raise InputError("--overwrite has no effect without --out.")
    with ExitStack() as guards:
        for path in _outputs(command.out):
            from foveal.inference.overwrite import guarding

            guards.enter_context(guarding(path, command.overwrite, [], [command.data]))
        _check(command, options, fields)


def _check(command: Check, options: CheckOptions, fields: dict[str, Any]) -> None:
    with starting():
        from foveal.config.task_choice import TaskChoice, task_of_data
        from foveal.data.check import check
        from foveal.data.pixel_range import choose_decoding, describe_decoding
        from foveal.data.reader import open_reader
        from foveal.data.run_data import RunData

    data = command.data
    task = TaskChoice(options.task, "as given") if options.task else task_of_data(data, fields)
    refuse_foreign_fields(options, spec := get_spec(task.name))
    reader = open_reader(spec, fields, task.survey)
    found = reader.find(data)
    decoding, refusal = options.decoding, None
    try:  # These steps refuse what train would, which is said after the findings.
        train, _ = RunData.of(reader, data, found.splits).split_as_new_run(None, None)
        decoding = choose_decoding(train.images, decoding)
    except InputError as error:
        refusal = error
    checked = check(found, reader, decoding)
    images, counts, sizes, problems, usable = checked
    if not command.json:
        print(f"layout: {found.layout}", one_line(f"task: {spec.name} ({task.reason})"), sep="\n")
        if decoding.has_decoding:
            print("pixels:", describe_decoding(decoding))
        split, samples = max(found.splits.items(), key=lambda item: item[0] == "train")
        _print_checked(checked, split, reader.describe(samples))
    listed = [{"path": each.path, "reason": each.reason} for each in problems]
    result = {"splits": counts, "problems": listed, "layout": found.layout, "sizes": sizes}
    result |= {"task": spec.name, "images": images} | to_fields(decoding)
    if command.deep and sizes:
        from foveal.training.deep_check import check_deeply, write_findings

        findings = check_deeply(usable, reader, decoding, command.device)
        result |= findings.as_json()
        if not command.json:
            _print_findings(findings)
        if command.out is not None:
            page, table = _outputs(command.out)
            write_findings(findings, data, page, table)
            say(f"Wrote {page} and {table}")
    if command.json:
        print(to_json(result))
    if fatal := [problem for problem in problems if problem.is_fatal]:
        raise InputError(f"The data cannot be used until this is fixed. {fatal[0]}")
    if not sizes:
        cause = f" {problems[-1]}" if problems else ""
        raise InputError(f"The data cannot be used, because none of its images can be read.{cause}")
    if refusal is not None:
        raise refusal


def _outputs(out: Path | None) -> list[Path]:
    """The page and the table."""
    if out is None:
        return []
    if out.suffix.lower() in (".html", ".csv") and not out.is_dir():
        return [
            out if out.suffix.lower() == end else out.with_suffix(end) for end in (".html", ".csv")
        ]
    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a folder, or a name that ends in .html.")
    return [out / "check.html", out / "suspects.csv"]


def _print_checked(checked: "Checked", split: str, lines: Sequence[str]) -> None:
    images, counts, sizes, problems, _ = checked
    print("sizes:", ", ".join(f"{name} {w} x {h}" for name, (w, h) in sizes.items()), end="\n\n")
    names = sorted({name for own in counts.values() for name in own})
    rows = [[name, *(str(own.get(name, 0)) for own in counts.values())] for name in names]
    print_table([["", *counts], *rows, ["(images)", *map(str, images.values())]])
    if lines:
        print(f"\nin {split}:", *map(one_line, lines), sep="\n")
    print(f"\nproblems: {len(problems) or 'none'}")
    for problem in problems:
        print(one_line(str(problem)))


def _print_findings(findings: "Findings") -> None:
    errors, copies, outliers = findings
    sections = {
        "likely label errors": [
            f"{image.path}: labelled '{image.label}', but looks like '{suggested}'"
            for image, suggested, _ in errors
        ],
        "sets of near-duplicates": [", ".join(i.path for i in each.images) for each in copies],
        "outliers": [each.image.path for each in outliers],
    }
    for title, lines in sections.items():
        print(f"\n{title}: {len(lines) or 'none'}", *map(one_line, lines[:_LINES]), sep="\n")
        if len(lines) > _LINES:
            print("... add --out FOLDER to see them all, with pictures")
