"""A reader that weighs every layout of its task against one survey of the data."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from foveal.data.layouts.choice import ambiguous, choose, combine
from foveal.data.layouts.leftovers import PACKED, leftovers
from foveal.data.layouts.reading import Rank, Reading, S
from foveal.data.layouts.shards import ARCHIVES
from foveal.data.layouts.split_lists import apply_json_lists, apply_lists, find_lists, is_split_list
from foveal.data.layouts.tables import flag_of
from foveal.data.problems import Problems
from foveal.data.reader import Reader
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import column_key
from foveal.errors import InputError, listing

# With this many loose images, large files beside them are opened only for a missing split.
_ENOUGH_FILES = 20


class LayoutReader(Reader[S]):
    shares_images = False
    """Whether samples of two splits may rightly have the same image."""

    @abstractmethod
    def readings(
        self, survey: Survey, catalog: Catalog, tables: list[Table]
    ) -> Iterable[Reading[S]]:
        """What each layout makes of the files on disk."""

    def packed_readings(self, survey: Survey, splits: Sequence[str] | None) -> Iterable[Reading[S]]:
        """The same for large files that hold many images: all of them, or those of these splits."""
        return ()

    @abstractmethod
    def no_labels(self, survey: Survey, readings: Sequence[Reading[S]]) -> InputError:
        """Why nothing could be read."""

    def is_enough(self, train: S) -> bool:
        """Whether something could be learnt from these samples."""
        return True

    def catalog(self, survey: Survey) -> Catalog:
        return survey.remembered(Catalog, self.config.encoding, self.config.columns.get("image"))

    def label_tables(self, catalog: Catalog) -> list[Table]:
        return [
            table
            for table in catalog.tables
            if self._is_asked_for(catalog, table) or not is_split_list(catalog, table)
        ]

    def read(self, path: Path, problems: Problems) -> tuple[str, Mapping[str, S]]:
        survey = self.survey(path)
        catalog = self.catalog(survey)
        readings = list(self.readings(survey, catalog, self.label_tables(catalog)))
        best = self.settle(survey, readings, problems, catalog)
        return best.layout, {name: part.samples for name, part in best.parts.items()}

    def every_split(self, path: Path) -> Iterator[S]:
        survey = self.survey(path)
        catalog = self.catalog(survey)
        loose = partial(self.readings, survey, catalog, catalog.tables)
        for find in (loose, partial(self.packed_readings, survey, None)):
            with suppress(InputError):
                yield from (part.samples for reading in find() for part in reading.parts.values())

    def settle(
        self,
        survey: Survey,
        readings: list[Reading[S]],
        problems: Problems,
        catalog: Catalog | None = None,
    ) -> Reading[S]:
        """Choose a reading, complete its splits, and note what is left over."""
        flag = self._flag(catalog, readings)
        best = self._choose(survey, readings, flag, opens_containers=catalog is not None)
        combine(best, readings, survey)
        if not self.shares_images:
            _keep_splits_apart(survey, best)
        if catalog is not None:
            lists = find_lists(catalog, best, readings, self._asked_columns)
            apply_lists(best, catalog, lists, flag)
            apply_json_lists(best, catalog)
        _require_val(best, readings)
        problems += dict.fromkeys([*best.problems, *leftovers(survey, best, readings)])
        return best

    @property
    def _asked_columns(self) -> set[str]:
        """The keys of the columns that the user named as labels or targets."""
        names = ",".join(self.config.columns.get(role, "") for role in ("label", "target"))
        return set(map(column_key, names.split(","))) - {""}

    def _is_asked_for(self, catalog: Catalog, table: Table) -> bool:
        return not self._asked_columns.isdisjoint(map(column_key, catalog.header(table)))

    def _choose(
        self, survey: Survey, readings: list[Reading[S]], flag: str | None, opens_containers: bool
    ) -> Reading[S]:
        """Adds to `readings` those of any large files that it opens."""
        loose = [each for each in readings if each.train and self.is_enough(each.train.samples)]
        if opens_containers:
            is_solid = flag in {r.flag for r in loose} or any(
                r.size >= _ENOUGH_FILES for r in loose
            )
            lacking = [s for s in ("val", "test") if not any(s in r.parts for r in readings)]
            readings += self.packed_readings(survey, lacking if is_solid else None)
        try:
            best = choose(survey, readings, flag, self.is_enough)
        except InputError as refusal:
            if what := survey.annotations.described():
                raise InputError(f"{refusal}\nBesides, it holds {what}.") from None
            raise
        if best is None or (best.is_doubtful and best.flag != flag):
            noted = next((r for r in readings if r.problems and r.files and not r.size), None)
            if noted and not best and not survey.annotations.described():
                return noted  # Its rows say what is wrong.
            raise self._nothing_read(survey, readings)
        if best.alternatives and best.flag != flag:
            raise ambiguous(survey, {best.source: best.flag, **best.alternatives})
        return best

    def _flag(self, catalog: Catalog | None, readings: Sequence[Reading[S]]) -> str | None:
        """The flag of the reading or the list that the user picked."""
        if (layout := self.config.layout) is None:
            by_columns = (r for r in readings if r.files and r.train and self.config.columns)
            tied = sorted(by_columns, key=lambda reading: reading.rank)
            return (
                tied[0].flag if tied and [r.rank for r in tied].count(tied[0].rank) == 1 else None
            )
        if catalog and not len(catalog.survey.tree) and any(catalog.survey.files(ARCHIVES)):
            return None  # The layout is one of those inside the archives.
        if table := catalog and catalog.find(layout):
            return flag_of(table)
        flags = [reading.flag for reading in readings if reading.flag.startswith("--layout ")]
        if f"--layout {layout}" not in flags:
            known = listing(dict.fromkeys(flag.removeprefix("--layout ") for flag in flags), 12)
            raise InputError(f"The data has no layout '{layout}'. It has {known or 'only one'}.")
        return f"--layout {layout}"

    def _nothing_read(self, survey: Survey, readings: Sequence[Reading[S]]) -> InputError:
        packed = [file.path for file in survey.files(PACKED)]
        if packed and not len(survey.tree):
            return InputError(
                f"{packed[0]} cannot be read in place, as a .zip or plain .tar can. Unpack it."
            )
        refusals = [error for each in readings if each.files for error in each.refusals.values()]
        if refusals and (survey.is_file or not len(survey.tree)):
            return refusals[0]
        if survey.is_file:
            return InputError(
                f"The data '{survey.path}' is a single file. Give --data the folder that holds it."
            )
        return self.no_labels(survey, readings)


def _keep_splits_apart(survey: Survey, best: Reading[S]) -> None:
    if train := best.train:
        held = {name: part.numbers for name, part in best.parts.items()}
        best.hold_out(held, "{} has the same file")
        if best.train is None:
            raise InputError(
                f"All {len(train.numbers):,} training images of {survey.path} are held out too, "
                "so none is left to train on."
            )


def _require_val(best: Reading[S], readings: Sequence[Reading[S]]) -> None:
    """Unreadable validation data must not be replaced by a share of the training data."""
    if "val" not in best.parts and best.train:
        for other in (r for r in readings if "val" in r.parts and "val" in best.refusals):
            theirs, ours = (
                listing(p.samples.counts(), 3) for p in (other.parts["val"], best.train)
            )
            raise InputError(
                f"The validation labels in {other.source} ({theirs}) are not those of "
                f"{best.source} ({ours}). Classes are matched by name, so name them alike."
            )
        meant = (r for r in readings if r.rank[0] == Rank.NAMED_TABLE and not r.is_weak)
        for reading in (*meant, best):
            if refusal := reading.refusals.get("val"):
                raise refusal
