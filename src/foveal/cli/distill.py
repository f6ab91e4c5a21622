from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.fields import flatten
from foveal.config.recipe import recipe_class
from foveal.config.recipe_files import to_toml
from foveal.reporting.text import print_table

_NOT_FLAGS = [f"distill.{name}" for name in ("teacher", "weights", "model_args", "unlabelled")]
_NOT_FLAGS += ["model", "budget", "data"]  # They are below, as their defaults are not train's.
_COMMON = ("image_size", "out", "distill.alpha", "device", "devices")


@dataclass
class Distill:
    """
    foveal distill runs/a --model resnet18 --out runs/small
    foveal distill runs/a --unlabelled more/ --budget 30
    """

    run: Positional[Path]
    """The teacher: a run folder, or a model folder with --data."""
    model: str | None = None
    """The student: a timm name, or any other model of foveal train. Default: resnet18."""
    budget: float | None = None
    """The time for the whole command. Default: 10, without --epochs or --steps."""
    data: str | None = None
    """The labelled images. Default: the teacher's, read and split as in its run."""
    unlabelled: str | None = None
    """A folder or a table of more images, which need no labels."""
    teacher_model: str | None = None
    """For a teacher that is a model of your own: its package.module:factory."""


def run(arguments: Sequence[str]) -> None:
    kind = recipe_class(named_task(arguments))
    command, fields = parse("distill", arguments, Distill, kind, _NOT_FLAGS, _COMMON)
    fields |= flatten({"model": command.model, "budget": command.budget, "data": command.data})
    fields |= flatten({"distill.unlabelled": command.unlabelled})

    with starting():
        from foveal.engine.dist_init import rank_from_launcher
        from foveal.training.distillation.comparison import compare
        from foveal.training.distillation.student import student_fields
        from foveal.training.train import train

    teacher, rank = command.run.expanduser(), rank_from_launcher()
    student = train(**student_fields(teacher, fields, command.teacher_model))
    if student.status == "planned":
        print(to_toml(student.settings), end="")
    elif rank is None or rank.rank == 0:
        print_table(compare(teacher, student, command.teacher_model))
