from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import named_task, parse
from foveal.config.fields import to_fields, to_settings
from foveal.config.options import CheckOptions
from foveal.config.recipe import refuse_foreign_fields, with_data_sections
from foveal.errors import InputError
from foveal.files import to_json
from foveal.registry import get_spec
from foveal.reporting.text import one_line, print_table


@dataclass
class Check:
    data: Positional[str]
    """A folder, a table or an archive."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object and nothing else."""


def run(arguments: Sequence[str]) -> None:
    kind = with_data_sections(CheckOptions, named_task(arguments))
    command, fields = parse("check", arguments, Check, kind)
    options, data = to_settings(kind, fields), command.data

    from foveal.config.task_choice import TaskChoice, task_of_data
    from foveal.data.check import check
    from foveal.data.pixel_range import choose_decoding, describe_decoding
    from foveal.data.reader import open_reader
    from foveal.data.run_data import RunData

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
    images, counts, sizes, problems = check(found, reader, decoding)
    if command.json:
        listed = [{"path": each.path, "reason": each.reason} for each in problems]
        result = {"splits": counts, "problems": listed, "layout": found.layout, "sizes": sizes}
        print(to_json(result | {"task": spec.name, "images": images} | to_fields(decoding)))
    else:
        print(f"layout: {found.layout}", one_line(f"task: {spec.name} ({task.reason})"), sep="\n")
        if decoding.has_decoding:
            print("pixels:", describe_decoding(decoding))
        print(
            "sizes:", ", ".join(f"{name} {w} x {h}" for name, (w, h) in sizes.items()), end="\n\n"
        )
        names = sorted({name for own in counts.values() for name in own})
        rows = [[name, *(str(own.get(name, 0)) for own in counts.values())] for name in names]
        print_table([["", *counts], *rows, ["(images)", *map(str, images.values())]])
        split, samples = max(found.splits.items(), key=lambda item: item[0] == "train")
        if lines := reader.describe(samples):
            print(f"\nin {split}:", *map(one_line, lines), sep="\n")
        print(f"\nproblems: {len(problems) or 'none'}")
        for problem in problems:
            print(one_line(str(problem)))
    if fatal := [problem for problem in problems if problem.is_fatal]:
        raise InputError(f"The data cannot be used until this is mended. {fatal[0]}")
    if not sizes:
        cause = f" {problems[-1]}" if problems else ""
        raise InputError(f"The data cannot be used, because none of its images can be read.{cause}")
    if refusal is not None:
        raise refusal
