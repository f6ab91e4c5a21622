"""Decides the task from the data, when nothing else names it."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from foveal.config.fields import Fields
from foveal.data.reader import (
    Evidence,
    Match,
    Reader,
    builtin_owner,
    existing_path,
    keeps_readings,
    open_reader,
    settings_of,
)
from foveal.data.stamps import stamp_of
from foveal.data.survey.kept import kept
from foveal.data.survey.survey import Survey
from foveal.data.tables.read import TABLE_SUFFIXES
from foveal.errors import InputError, first_line
from foveal.registry import BUILTIN, DEFAULT_TASK, get_spec, installed_tasks
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)

_LONG_TABLE_BYTES = 2**18


class TaskChoice(NamedTuple):
    name: str
    reason: str
    survey: Survey | None = None
    """The data's, if that decided."""


def task_of_data(
    data: str, fields: Fields, has_model: bool = False, preferred: str | None = None
) -> TaskChoice:
    """The task whose reader fits the data best.

    Args:
        has_model: A general model is named, which rules out tasks that need their own.
        preferred: The task of the starting weights. It beats the default if it fits at all.
    """
    if owner := builtin_owner(data):
        return TaskChoice(owner.name, f"the task of {data}")
    survey = Survey(existing_path(data))
    specs = [spec for spec in _loadable_specs() if not (has_model and spec.models)]
    found = _evidence(survey, {spec.name: open_reader(spec, fields, survey) for spec in specs})
    best = max(match for match, _ in found.values())
    winners = [name for name, (match, _) in found.items() if match == best]
    if preferred in winners or (
        best == Match.DEFAULT and found.get(preferred or "", Evidence()).match == Match.ON_REQUEST
    ):
        name = preferred or DEFAULT_TASK
        hint = f"; --task {winners[0]} would work too" * (name not in winners)
        return TaskChoice(name, f"the task of the starting weights{hint}", survey)
    if len(winners) > 1:
        raise InputError(f"{data} suits {' and '.join(winners)} equally. Choose one with --task.")
    hints = [
        f"{reason}, so --task {name} would work too"
        for name, (match, reason) in found.items()
        if match == Match.ON_REQUEST and best == Match.DEFAULT
    ]
    return TaskChoice(winners[0], "; ".join([found[winners[0]].reason, *hints]), survey)


def _evidence(survey: Survey, readers: dict[str, Reader[Any]]) -> dict[str, Evidence]:
    """It is kept if the samples will be too, as the data then need not be listed at all."""

    def detect() -> dict[str, tuple[int, str]]:
        found = {name: reader.detect(survey.path) for name, reader in readers.items()}
        return {name: (int(match), reason) for name, (match, reason) in found.items()}

    def is_worth_keeping(found: dict[str, tuple[int, str]]) -> bool:
        if not keeps_readings(readers[max(found, key=found.__getitem__)]):
            return False
        sizes = (stamp_of(str(file.path))[0] for file in survey.files(TABLE_SUFFIXES))
        return survey.is_large or sum(sizes) >= _LONG_TABLE_BYTES

    # Another package's task may look at more than the survey knows of.
    if readers.keys() <= BUILTIN.keys():
        found = kept(
            survey, f"task {[*map(settings_of, readers.values())]}", detect, is_worth_keeping
        )
    else:
        found = detect()
    return {name: Evidence(Match(match), reason) for name, (match, reason) in found.items()}


def _loadable_specs() -> Iterator[TaskSpec]:
    for name in installed_tasks():
        try:
            yield get_spec(name)
        except Exception as error:
            if name in BUILTIN:
                raise
            log.warning(f"The installed task '{name}' is skipped: {first_line(error)}")
