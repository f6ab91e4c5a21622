from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.config.options import CheckOptions
from foveal.errors import InputError
from foveal.files import to_json
from foveal.reporting.tables import one_line, print_table


@dataclass
class Check:
    data: Positional[str]
    """A folder, a table or an archive."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object and nothing else."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("check", arguments, Check, CheckOptions)
    options = CheckOptions.parse(fields)

    from foveal.training.check import check_data

    layout, counts, sizes, problems = check_data(command.data, options)
    if command.json:
        listed = [{"path": each.path, "reason": each.reason} for each in problems]
        print(to_json({"splits": counts, "problems": listed, "layout": layout, "sizes": sizes}))
    else:
        print(f"layout: {layout}")
        print(
            "sizes:", ", ".join(f"{name} {w} x {h}" for name, (w, h) in sizes.items()), end="\n\n"
        )
        classes = sorted({name for own in counts.values() for name in own})
        rows = [[name, *(str(own.get(name, 0)) for own in counts.values())] for name in classes]
        totals = ["(all)", *(str(sum(own.values())) for own in counts.values())]
        print_table(["class", *counts], [*rows, totals])
        print(f"\nproblems: {len(problems) or 'none'}")
        for problem in problems:
            print(one_line(str(problem)))
    if fatal := [problem for problem in problems if problem.is_fatal]:
        raise InputError(f"The data cannot be used until this is mended. {fatal[0]}")
    if not sizes:
        raise InputError("The data cannot be used, because none of its images can be read.")
