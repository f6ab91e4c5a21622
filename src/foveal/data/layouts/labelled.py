"""The layouts of images with classes, and of images without labels."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from foveal.data.layouts.archives import read_archives
from foveal.data.layouts.cifar import cifar_readings
from foveal.data.layouts.file_names import labels_in_names, pattern_offer
from foveal.data.layouts.folders import ALL_FOLDERS, all_folders, class_folders, unlabelled_folders
from foveal.data.layouts.idx import find_idx, read_idx
from foveal.data.layouts.label_table import read_image_tables, read_label_tables
from foveal.data.layouts.npz import read_npz
from foveal.data.layouts.parquet import read_parquet
from foveal.data.layouts.reader import LayoutReader
from foveal.data.layouts.reading import Rank, Reading
from foveal.data.layouts.shards import ARCHIVES, Shards, find_shards, packed_readings
from foveal.data.layouts.tables import table_readings
from foveal.data.problems import Problems
from foveal.data.samples import LabelledSamples
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.errors import InputError, listing

_Readings = Iterator[Reading[LabelledSamples]]


class ImageReader(LayoutReader[LabelledSamples]):
    labelled = True
    """Whether classes are wanted. Otherwise all images have the same one."""
    _kept_samples = LabelledSamples

    def readings(self, survey: Survey, catalog: Catalog, tables: list[Table]) -> _Readings:
        yield from (by_path := [*self._by_path(survey)])
        if self.config.label_pattern or self.config.layout == ALL_FOLDERS:
            return
        read = read_label_tables if self.labelled else read_image_tables
        make = partial(read, self.config)
        has_classes = any(
            r.train and self.is_enough(r.train.samples) and not r.is_weak for r in by_path
        )
        for reading in table_readings(catalog, tables, make, one_row_each=self.labelled):
            # Beside class folders, sizes.csv is about something else.
            reading.is_weak |= self.labelled and has_classes and reading.is_guess
            yield reading
        idx = partial(read_idx, self.labelled)
        yield from packed_readings(survey, find_idx(survey), "IDX files", Rank.FORMAT, idx)
        yield from cifar_readings(survey)

    def packed_readings(self, survey: Survey, splits: Sequence[str] | None) -> _Readings:
        def sets(*suffixes: str) -> dict[Path, Shards]:
            return find_shards(survey, suffixes, splits)

        def parquet(split: str, files: list[Path], own: Problems) -> dict[str, LabelledSamples]:
            return {split: read_parquet(files, self.labelled, self.config.columns, own)}

        def archives(_: str, files: list[Path], own: Problems) -> dict[str, LabelledSamples]:
            encoding, is_all = self.config.encoding, self.config.layout == ALL_FOLDERS
            return read_archives(files, self.labelled, encoding, self._in_archives, own, is_all)

        yield from packed_readings(survey, sets(*ARCHIVES), "archives", Rank.ARCHIVES, archives)
        if not self.config.label_pattern and self.config.layout != ALL_FOLDERS:
            tables, arrays = sets(".parquet"), partial(read_npz, self.labelled)
            yield from packed_readings(survey, tables, "Parquet tables", Rank.PARQUET, parquet)
            yield from packed_readings(survey, sets(".npz"), "NumPy arrays", Rank.ARRAYS, arrays)

    def every_split(self, path: Path) -> Iterator[LabelledSamples]:
        yield from super().every_split(path)
        if not (survey := self.survey(path)).is_file:
            yield from (part.samples for part in all_folders(survey, self.labelled).parts.values())
        for reading in self.with_fields(layout=ALL_FOLDERS).packed_readings(survey, None):
            yield from (part.samples for part in reading.parts.values())

    def is_enough(self, train: LabelledSamples) -> bool:
        return not self.labelled or sum(map(bool, train.counts().values())) > 1

    def no_labels(self, survey: Survey, readings: Sequence[Reading[LabelledSamples]]) -> InputError:
        if not len(survey.tree):
            return InputError(f"{survey.path} holds no images.")
        doubted = [r.train.samples.classes for r in readings if r.is_doubtful and r.train]
        cures = [
            f"If {listing(own, 3)} are classes, give --layout folders."
            for own in doubted[:1]
            if own[1:]
        ]
        if what := survey.annotations.described():
            cause = (
                f"{survey.path} holds {what}, and no class for each image. Masks and outlines "
                "take --task segmentation, and boxes --task detection."
            )
            return InputError(" ".join([cause, *cures]))
        if self.config.label_pattern:
            first = survey.tree.paths[0].rpartition("/")[2]
            return InputError(
                f"The label_pattern matches no name in {survey.path}, such as {first}."
            )
        causes = [str(next(iter(each.refusals.values()))) for each in readings if each.refusals]
        causes = causes[:3] or [f"{survey.path} holds no labels."]
        return InputError("\n".join([*causes, *cures, pattern_offer(survey)]))

    def _by_path(self, survey: Survey) -> _Readings:
        """The readings that need only the images' paths, and so work in archives too."""
        if survey.is_file:
            return
        if self.config.label_pattern:
            yield labels_in_names(survey, self.config.label_pattern)
        elif self.config.layout == ALL_FOLDERS:
            yield all_folders(survey, self.labelled)
        else:
            yield from class_folders(survey) if self.labelled else unlabelled_folders(survey)

    def _in_archives(
        self, survey: Survey, own: list[Reading[LabelledSamples]], problems: Problems
    ) -> Reading[LabelledSamples]:
        is_sole = any(reading.rank[0] == Rank.FORMAT for reading in own)
        if is_sole and not self.labelled and self.config.layout == ALL_FOLDERS:
            own[0].flag = f"--layout {ALL_FOLDERS}"
        by_path = () if is_sole and not self.config.label_pattern else self._by_path(survey)
        return self.settle(survey, [*own, *by_path], problems)


class UnlabelledReader(ImageReader):
    labelled = False
