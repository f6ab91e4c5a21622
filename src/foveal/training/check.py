"""`foveal.check` and `foveal check`: what is in the data, and what is wrong with it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.config.fields import Fields, flatten, to_fields, to_settings
from foveal.config.options import CheckOptions
from foveal.config.recipe import refuse_foreign_fields, with_data_sections
from foveal.config.task_choice import TaskChoice, task_of_data
from foveal.data.check import Checked
from foveal.data.check import check as look_through
from foveal.data.frames.store import path_of_data
from foveal.data.images.decode import PathLike
from foveal.data.pixel_range import choose_decoding, describe_decoding
from foveal.data.problems import Problems
from foveal.data.reader import open_reader
from foveal.data.run_data import RunData
from foveal.errors import InputError, as_path, require_type
from foveal.inference.overwrite import guarding
from foveal.registry import get_spec
from foveal.reporting.console import say, showing_notices
from foveal.reporting.text import one_line, table_lines

if TYPE_CHECKING:
    from foveal.audit.findings import Findings

_LINES = 10


class DataReport(dict[str, Any]):
    """What `foveal check --json` prints. Its keys are attributes too, and it shows as a summary."""

    _summary = ""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The report has no '{name}', only {', '.join(self)}.")
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    def __repr__(self) -> str:
        return self._summary.rstrip("\n")


class UnusableData(InputError):
    """Data that could be looked through, but not trained on. `report` has all that was found."""

    report: DataReport


def check(
    data: Any,
    *,
    deep: bool = False,
    out: PathLike | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> DataReport:
    """Read every image, and report the layout, the task, the counts and the problems.

    Args:
        data: A folder, a table or an archive, a pandas DataFrame or a Hugging Face data set.
        deep: Also find likely wrong labels, near-duplicates and outliers.
        out: With `deep`: a folder, or a .html or .csv name, for a page and a table of those.
        device: With `deep`: cpu, cuda, cuda:N or mps.
        overwrite: Let `out` replace a file that belongs to a data set or to a run.
        **options: The other flags of `foveal check`: `task`, `columns`, `layout`, and so on.

    Raises:
        InputError: `train` would refuse the data. If it could be read, `report` has the findings.
    """
    for name, flag in {"deep": deep, "overwrite": overwrite}.items():
        require_type(name, flag, bool, "True or False")
    require_type("device", device, str | None, "a name such as 'cuda:0'")
    page = None if out is None else Path(as_path("out", out)).expanduser()
    with showing_notices(True):
        try:
            return check_data(data, flatten(options), deep, page, device, overwrite, _LINES)
        except UnusableData as error:
            error.add_note(f"\n{error.report}")
            raise


def check_data(
    data: Any,
    fields: Fields,
    deep: bool,
    out: Path | None,
    device: str | None,
    overwrite: bool,
    most_problems: int | None = None,
    show: Callable[[str], None] = lambda line: None,
) -> DataReport:
    """`show` gets each line of the summary as soon as it is known."""
    options = to_settings(with_data_sections(CheckOptions, fields.get("task")), fields)
    if not deep and (out or device):
        raise InputError("--out and --device have no effect without --deep.")
    if overwrite and out is None:
        raise InputError("--overwrite has no effect without --out.")
    data, report = path_of_data("data", data, fields), DataReport()

    def tell(*lines: str) -> None:
        report._summary += "".join(f"{one_line(line)}\n" for line in lines)
        for line in lines:
            show(one_line(line))

    with ExitStack() as guards:
        for path in (outputs := _outputs(out)):
            guards.enter_context(guarding(path, overwrite, [], [data]))
        task = TaskChoice(options.task, "as given") if options.task else task_of_data(data, fields)
        refuse_foreign_fields(options, spec := get_spec(task.name))
        reader = open_reader(spec, fields, task.survey)
        found = reader.find(data)
        decoding, refusal = options.decoding, None
        try:  # These steps refuse what train would, which is said after the findings.
            train, _ = RunData.of(reader, data, found.splits).split_as_new_run(None, None)
            decoding = choose_decoding(train.images, decoding)
        except InputError as error:
            refusal = str(error)
        images, counts, sizes, problems, usable = checked = look_through(found, reader, decoding)
        tell(f"layout: {found.layout}", f"task: {spec.name} ({task.reason})")
        if decoding.has_decoding:
            tell(f"pixels: {describe_decoding(decoding)}")
        split, samples = max(found.splits.items(), key=lambda item: item[0] == "train")
        tell(*_count_lines(checked, split, reader.describe(samples)))
        tell(*_problem_lines(problems, most_problems))
        listed = [{"path": each.path, "reason": each.reason} for each in problems]
        report.update(splits=counts, problems=listed, layout=found.layout)
        report.update(sizes={name: [*size] for name, size in sizes.items()})
        report.update({"task": spec.name, "images": images} | to_fields(decoding))
        if deep and sizes:
            from foveal.training.deep_check import check_deeply, write_findings

            findings = check_deeply(usable, reader, decoding, device)
            report.update(findings.as_json())
            tell(*_finding_lines(findings))
            if outputs:
                write_findings(findings, data, *outputs)
                say(f"Wrote {outputs[0]} and {outputs[1]}")
        if reason := _why_unusable(checked) or refusal:
            unusable = UnusableData(reason)
            unusable.report = report
            raise unusable
    return report


def _why_unusable(checked: Checked) -> str | None:
    if fatal := [problem for problem in checked.problems if problem.is_fatal]:
        return f"The data cannot be used until this is fixed. {fatal[0]}"
    if not checked.sizes:
        cause = f" {checked.problems[-1]}" if checked.problems else ""
        return f"The data cannot be used, because none of its images can be read.{cause}"
    return None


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


def _count_lines(checked: Checked, split: str, described: Sequence[str]) -> Iterator[str]:
    images, counts, sizes, _, _ = checked
    yield "sizes: " + ", ".join(f"{name} {w} x {h}" for name, (w, h) in sizes.items())
    yield ""
    names = sorted({name for own in counts.values() for name in own})
    rows = [[name, *(str(own.get(name, 0)) for own in counts.values())] for name in names]
    yield from table_lines([["", *counts], *rows, ["(images)", *map(str, images.values())]])
    if described:
        yield from ("", f"in {split}:", *described)


def _problem_lines(problems: Problems, most: int | None) -> Iterator[str]:
    yield from ("", f"problems: {len(problems) or 'none'}", *map(str, problems[:most]))
    if most is not None and len(problems) > most:
        yield "... the report's `problems` has them all"


def _finding_lines(findings: "Findings") -> Iterator[str]:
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
        yield from ("", f"{title}: {len(lines) or 'none'}", *lines[:_LINES])
        if len(lines) > _LINES:
            yield "... add --out FOLDER to see them all, with pictures"
