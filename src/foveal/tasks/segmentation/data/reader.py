"""Recognises data with masks, and reads it."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from foveal.data.class_files import find_class_files
from foveal.data.layouts.image_labels import (
    asks_for_image_labels,
    has_class_folders,
    has_label_table,
)
from foveal.data.layouts.reader import LayoutReader
from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.layouts.tables import ReadRows, table_readings
from foveal.data.problems import Problems
from foveal.data.reader import Evidence, Match
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.errors import InputError, listing
from foveal.tasks.segmentation.data.labelling import label
from foveal.tasks.segmentation.data.layouts.available import LAYOUTS, find_layouts
from foveal.tasks.segmentation.data.layouts.labelme import (
    has_labelme_outlines,
)
from foveal.tasks.segmentation.data.layouts.pairs import Pairs, find_pairs
from foveal.tasks.segmentation.data.layouts.refusals import no_masks, unread_form
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.layouts.table import mask_columns, names_masks, table_source
from foveal.tasks.segmentation.data.legend import Legend
from foveal.tasks.segmentation.data.recognition import has_paired_masks
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.data.splits import apply_labelled_lists, folder_groups, for_masks

_Reading = Reading[SegmentationSamples]


class SegmentationReader(LayoutReader[SegmentationSamples]):
    legend: Legend | None = None
    """A model's, in whose classes the data is read."""

    def detect(self, path: Path) -> Evidence:
        if any(name.startswith(f"{self.spec.name}.") for name in self._fields):
            return Evidence(Match.CERTAIN, "settings of this task are given")
        survey, config = self.survey(path), self.config
        catalog = self.catalog(survey)
        if has_paired_masks(survey, partial(self._pairs, survey)) or self._mask_tables(catalog):
            reason = "the images have masks"
        elif has_labelme_outlines(survey) and survey.annotations.has_polygons:
            reason = "the images have outlines"
        else:
            return Evidence()
        if config.layout in LAYOUTS or "mask" in config.columns:
            return Evidence(Match.LIKELY, reason)
        has_labels = (
            asks_for_image_labels(config)
            or has_class_folders(survey, self._pairs(survey).photos)
            or has_label_table(catalog, self.label_tables(catalog))
        )
        return Evidence(Match.ON_REQUEST if has_labels else Match.LIKELY, reason)

    def with_legend(self, legend: Legend) -> Self:
        """A reader that gives the data these classes, in this order."""
        reader = copy(self)
        reader.legend = legend
        return reader

    def prepare(
        self, layout: str, splits: Mapping[str, SegmentationSamples]
    ) -> Mapping[str, SegmentationSamples]:
        if layout == "built in" and self.legend:  # Masks in files are read in its classes.
            own = splits["train"].legend.names
            if own != self.legend.names:
                raise InputError(
                    f"The built-in masks have the classes {listing(own)}, not "
                    f"{listing(self.legend.names)}."
                )
        return splits

    def like(self, train: SegmentationSamples) -> Self:
        return self.with_legend(train.legend)

    def align(self, val: SegmentationSamples, train: SegmentationSamples) -> SegmentationSamples:
        if val.legend.names != train.legend.names:
            raise InputError(
                f"The validation masks have the classes {listing(val.legend.names)}, but the "
                f"training masks have {listing(train.legend.names)}."
            )
        if not val.pixels.any():
            raise InputError("Every pixel of the validation masks is ignored, so none is scored.")
        return val

    def catalog(self, survey: Survey) -> Catalog:
        catalog = super().catalog(survey)
        return catalog if self.config.layout else for_masks(catalog)

    def readings(self, survey: Survey, catalog: Catalog, tables: list[Table]) -> Iterator[_Reading]:
        """Only the likeliest layout is read, since each would take a pass over all its masks."""
        asked = self.config.layout
        if self._prefers_tables(survey) and (own := self._mask_tables(catalog)):
            make = partial(self._from_tables, survey)
            yield from table_readings(catalog, own, make, "a table of masks", one_row_each=False)
        elif layouts := find_layouts(survey, self._pairs(survey), self.options):
            if asked and asked not in layouts and not catalog.find(asked):
                raise InputError(f"The data has no layout '{asked}'. It has {listing(layouts)}.")
            name = asked if asked and asked in layouts else next(iter(layouts))
            reading = self._reading(survey, layouts[name](), f"--layout {name}")
            apply_labelled_lists(reading, catalog)
            yield reading
        elif refusal := unread_form(survey, catalog):
            raise refusal

    def no_labels(self, survey: Survey, readings: Sequence[_Reading]) -> InputError:
        refusals = (error for reading in readings for error in reading.refusals.values())
        orphan = min(self._pairs(survey).orphans, default=None)
        return next(refusals, None) or no_masks(survey, orphan)

    def require_trainable(self, data: str, train: SegmentationSamples) -> None:
        held = [name for name, count in train.counts().items() if count]
        if len(held) < 2:
            only = f"only the class {held[0]}" if held else "only ignored pixels"
            raise InputError(
                f"The training masks of {data} hold {only}, and training needs two classes."
            )

    def check(self, usable: Mapping[str, SegmentationSamples], problems: Problems) -> None:
        if not (train := usable.get("train")):
            return
        for name, split in usable.items():
            for number in np.flatnonzero(split.pixels.any(0) & ~train.pixels.any(0)):
                mask = split.masks[split.pixels[:, number].argmax()]
                lacking = split.legend.names[number]
                problems.note(mask, f"its class '{lacking}' is in {name}, but not in train")

    def describe(self, samples: SegmentationSamples) -> list[str]:
        return samples.legend_lines()

    def _pairs(self, survey: Survey) -> Pairs:
        return survey.remembered(find_pairs, self.options.mask_suffix, self.options.mask_folder)

    def _mask_tables(self, catalog: Catalog) -> list[Table]:
        return [
            table for table in catalog.tables if names_masks(catalog, table, self.config.columns)
        ]

    def _prefers_tables(self, survey: Survey) -> bool:
        """Where names pair the files, a table gives only splits, unless --columns is given."""
        if self.config.layout in LAYOUTS or self.options.mask_suffix or self.options.mask_folder:
            return False
        pairs = self._pairs(survey)
        return bool(self.config.columns) or 2 * len(pairs.masks) <= len(pairs.photos)

    def _from_tables(
        self, survey: Survey, read: ReadRows, problems: Problems
    ) -> dict[str, SegmentationSamples]:
        entries = read(mask_columns(self.config.columns))
        return self._by_split(survey, table_source(entries, problems)) if entries else {}

    def _reading(self, survey: Survey, source: Source, flag: str) -> _Reading:
        parts = {}
        for name, samples in self._by_split(survey, source).items():
            assert isinstance(samples.images, ImageFiles)
            grouped = samples.in_groups(folder_groups(samples.images))
            parts[name] = Part(grouped, survey.numbers_of(samples.images))
        # An image whose mask is at fault has been named, and is not left over.
        dropped = survey.numbers_of(source.images)
        for part in parts.values():
            dropped = np.setdiff1d(dropped, part.numbers)
        class_files = [file.path for file in survey.remembered(find_class_files)]
        return Reading(
            source.layout,
            "the masks" if source.names is None else "the annotations",
            flag,
            (Rank.FORMAT,),
            parts,
            source.problems,
            files=source.files | dict.fromkeys(class_files, "train"),
            masks=np.r_[source.mask_numbers, dropped],
            has_splits="train" in source.splits,
        )

    def _by_split(self, survey: Survey, source: Source) -> dict[str, SegmentationSamples]:
        class_files = survey.remembered(find_class_files)
        samples, kept = label(survey.path, source, self.options, class_files, self.legend)
        splits = np.array([source.splits[at] or "train" for at in kept])
        names = sorted({*splits.tolist()}, key=lambda s: (s != "train", s != "val", s))
        return {name: samples.take(np.flatnonzero(splits == name)) for name in names}
