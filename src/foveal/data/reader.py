"""The part of a task that recognises its data and reads it. Imports no torch."""

import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from enum import IntEnum
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from foveal.data import disk_cache
from foveal.data.config import DataConfig
from foveal.data.problems import Problem, Problems
from foveal.data.samples import Groups, Samples
from foveal.data.stores.archives import ArchivedImages
from foveal.data.stores.files import ImageFiles
from foveal.data.stores.parquet import ParquetImages
from foveal.data.survey.kept import kept
from foveal.data.survey.survey import Survey
from foveal.errors import InputError, suggestion
from foveal.registry import BUILTIN, builtin_specs, import_named
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Samples)

# For each field, what the name of a layout that it changes holds.
_EFFECTIVE_ON = {
    "columns": "table",
    "encoding": "table|list|archives",
    "label_pattern": "names|archives",
    "layout": "^(?!built in)",
}


class Match(IntEnum):
    """How well data fits a task. The best match decides, and a tie is refused."""

    NO = 0
    ON_REQUEST = 1
    """The task would work, and is offered in a hint."""
    DEFAULT = 2
    LIKELY = 3
    CERTAIN = 4


class Evidence(NamedTuple):
    match: Match = Match.NO
    reason: str = ""
    """A clause for the plan, such as "the data holds masks"."""


class Found(NamedTuple, Generic[S]):
    layout: str
    splits: dict[str, S]
    """Data with no split of its own is all "train"."""
    problems: Problems


class Reader(ABC, Generic[S]):
    """Only `read` is required. `options` is an instance of the spec's `data_config`."""

    _kept_samples: type[Samples] | None = None
    """The kind of its samples, if `read` learns of the data only through the survey. A large
    reading is then kept between commands."""

    def __init__(
        self, spec: TaskSpec, fields: Mapping[str, Any], survey: Survey | None = None
    ) -> None:
        """Takes the fields that concern reading from among a recipe's, by their dotted names.

        `survey` is the one that the task was chosen by, so that nothing is listed twice.
        """
        self.spec, self._fields, self._survey = spec, fields, survey
        self.config = DataConfig.parse(
            {n: fields[n] for n in DataConfig.model_fields if n in fields}
        )
        self.options: Any = spec.data_config and spec.data_config.parse(
            {
                n: fields[k]
                for n in spec.data_config.model_fields
                if (k := f"{spec.name}.{n}") in fields
            }
        )

    @abstractmethod
    def read(self, path: Path, problems: Problems) -> tuple[str, Mapping[str, S]]:
        """Return the layout's name and the splits, and note bad rows and files in `problems`."""

    def detect(self, path: Path) -> Evidence:
        """Say, from a quick look, whether the data is for this task."""
        return Evidence()

    def survey(self, path: Path) -> Survey:
        """What lies under the path."""
        return self._survey if self._survey and self._survey.path == path else Survey(path)

    def every_split(self, path: Path) -> Iterable[S]:
        """The splits of every way to read the data, among which a stored run finds its own."""
        return ()

    def prepare(self, layout: str, splits: Mapping[str, Any]) -> Mapping[str, S]:
        """Apply the options to the splits, which may also be those of a built-in data set."""
        return splits

    def require_trainable(self, data: str, train: S) -> None:
        """Refuse training data from which nothing could be learnt."""

    def check(self, usable: Mapping[str, S], problems: Problems) -> None:
        """Note further problems of the readable samples, for `foveal check`."""

    def describe(self, samples: S) -> list[str]:
        """Lines on how the targets were read, for `foveal check`."""
        return []

    def val_share(self, train: S) -> float:
        """The fraction to hold out where the data has no validation split."""
        return 0.2 if len(train) < 10_000 else 0.1

    def like(self, train: S) -> Self:
        """A reader for validation data that lies apart from this training data."""
        return self

    def align(self, val: S, train: S) -> S:
        """Give the validation samples the classes or the columns of the training samples."""
        return val

    def with_fields(self, **fields: Any) -> Self:
        return type(self)(self.spec, {**self._fields, **fields}, self._survey)

    def find(self, data: str, describe: Callable[[Problems], str] = Problems.in_full) -> Found[S]:
        """Read the data and collect its problems. `describe` words them if nothing is usable."""
        problems = Problems()
        try:
            if data in self.spec.datasets:
                layout, splits = "built in", import_named(self.spec.datasets[data])()
                for name in self.options.model_dump(exclude_defaults=True) if self.options else ():
                    raise InputError(f"{self.spec.name}.{name} has no effect on built-in data.")
            else:
                layout, splits = self._read_or_recall(existing_path(data), problems)
        except MemoryError as error:
            raise InputError(
                f"Out of memory while reading {data}. Use a machine with more, or save the images "
                "as files in class folders, which are read one at a time."
            ) from error
        splits = self.prepare(layout, splits)
        for name, words in _EFFECTIVE_ON.items():
            if getattr(self.config, name) and not re.search(words, layout):
                raise InputError(f"{name} has no effect on {data}, which is {layout}.")
        for notice in (problem for problem in problems if problem.is_notice):
            log.warning(notice)
        problems = Problems(problem for problem in problems if not problem.is_notice)
        if not any(splits.values()):
            raise InputError(f"{data} holds no usable sample.\n{describe(problems)}".strip())
        # An empty split stays, or another would be scored in its place.
        return Found(layout, dict(splits), problems)

    def splits(self, data: str) -> dict[str, S]:
        """Read the data, and print its problems in brief."""
        found = self.find(data, Problems.in_brief)
        found.problems.announce()
        return found.splits

    def _read_or_recall(self, path: Path, problems: Problems) -> tuple[str, Mapping[str, S]]:
        if not (self._kept_samples and keeps_readings(self)):
            return self.read(path, problems)
        reader = copy(self)
        reader._survey = survey = self.survey(path)

        def read() -> tuple[str, dict[str, S], list[Problem]]:
            layout, splits = reader.read(path, own := Problems())
            return layout, dict(splits), list(own)

        layout, splits, noted = kept(
            survey,
            f"samples {settings_of(self)}",
            read,
            lambda found: sum(map(len, found[1].values())) >= disk_cache.MANY,
            (self._kept_samples, ImageFiles, ArchivedImages, ParquetImages, Groups, Problem),
        )
        problems += noted
        return layout, splits


def keeps_readings(reader: Reader[Any]) -> bool:
    """Another package's subclass may read more than its survey knows of."""
    return reader._kept_samples is not None and reader.spec.name in BUILTIN


def settings_of(reader: Reader[Any]) -> str:
    """All that it goes by, besides the data."""
    given = sorted(name for name in reader._fields if name.startswith(f"{reader.spec.name}."))
    own = {k: v for k, v in vars(reader).items() if k not in ("spec", "_fields", "_survey")}
    return ascii((type(reader), own, given))


def open_reader(
    spec: TaskSpec, fields: Mapping[str, Any], survey: Survey | None = None
) -> Reader[Any]:
    return import_named(spec.reader)(spec, fields, survey)  # type: ignore[no-any-return]


def builtin_owner(data: str) -> TaskSpec | None:
    """The first task that has a built-in data set of this name."""
    return next((spec for spec in builtin_specs().values() if data in spec.datasets), None)


def existing_path(data: str) -> Path:
    if owner := builtin_owner(data):
        raise InputError(f"{data} is for {owner.title}: --task {owner.name}")
    path = Path(data).expanduser()
    try:
        exists = path.exists()
    except OSError as error:
        raise InputError(f"The data '{data}' cannot be read: {error.strerror}.") from error
    if not exists and path.parent.parent == disk_cache.frames_folder():
        raise InputError(
            f"{data} held a copy of a DataFrame or a Hugging Face data set, and has been deleted. "
            "To store it again, give the same data to foveal.train or foveal.check in Python."
        )
    if not exists:
        builtin = [name for spec in builtin_specs().values() for name in spec.datasets]
        hint = suggestion(str(path), [*builtin, *map(str, path.parent.glob("*"))])
        raise InputError(
            f"The data '{data}' does not exist. Give --data a folder with one subfolder of "
            f"images per class, or a table.{hint}"
        )
    return path


def absolute_name(data: str) -> str:
    """A name for the data that holds from any working directory, for a run to store."""
    if data.startswith("builtin:"):
        return data
    path = os.path.realpath(Path(data).expanduser())
    try:
        path.encode()
    except UnicodeEncodeError as error:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise InputError(
            f"The path {shown} is not valid UTF-8, so a run's recipe.toml cannot store it. "
            "Rename it, or move the data."
        ) from error
    return path
