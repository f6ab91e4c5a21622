"""Recognises data with masks, and reads it."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Self

import numpy as np

from foveal.data.layouts.reader import LayoutReader
from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.problems import Problems
from foveal.data.reader import Evidence, Match
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.errors import InputError, listing
from foveal.tasks.segmentation.data.class_files import find_class_files
from foveal.tasks.segmentation.data.labelling import label
from foveal.tasks.segmentation.data.legend import Legend
from foveal.tasks.segmentation.data.pairs import Pairs, find_pairs, paired_source
from foveal.tasks.segmentation.data.recognition import has_image_labels
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.data.source import Source
from foveal.tasks.segmentation.data.splits import apply_labelled_lists, folder_groups, for_masks

_Reading = Reading[SegmentationSamples]


class SegmentationReader(LayoutReader[SegmentationSamples]):
    legend: Legend | None = None
    """A model's, in whose classes the data is read."""

    def detect(self, path: Path) -> Evidence:
        if any(name.startswith(f"{self.spec.name}.") for name in self._fields):
            return Evidence(Match.CERTAIN, "its options are given")
        survey, config = self.survey(path), self.config
        if not survey.annotations.masks or not self._pairs(survey).masks:
            return Evidence()
        catalog = self.catalog(survey)
        asks_for_labels = (
            config.label_pattern
            or config.label_separator
            or config.multi_label is not None
            or config.layout in ("folders", "all-folders")
            or config.columns.keys() & {"label", "target"}
        )
        if asks_for_labels or has_image_labels(survey, catalog, self.label_tables(catalog)):
            return Evidence(Match.ON_REQUEST, "the images have masks")
        return Evidence(Match.LIKELY, "the images have masks")

    def with_legend(self, legend: Legend) -> Self:
        """A reader that gives the data these classes, in this order."""
        reader = copy(self)
        reader.legend = legend
        return reader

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
        if (pairs := self._pairs(survey)).masks:
            reading = self._reading(survey, paired_source(survey, pairs))
            apply_labelled_lists(reading, catalog)
            yield reading

    def no_labels(self, survey: Survey, readings: Sequence[_Reading]) -> InputError:
        return InputError(f"{survey.path} holds no masks.")

    def require_trainable(self, data: str, train: SegmentationSamples) -> None:
        held = [name for name, count in train.counts().items() if count]
        if len(held) < 2:
            only = f"only the class {held[0]}" if held else "only ignored pixels"
            raise InputError(
                f"The training masks of {data} hold {only}, and it takes two to learn."
            )

    def check(self, usable: Mapping[str, SegmentationSamples], problems: Problems) -> None:
        if not (train := usable.get("train")):
            return
        for name, split in usable.items():
            for number in np.flatnonzero(split.pixels.any(0) & ~train.pixels.any(0)):
                mask, label = (
                    split.masks[split.pixels[:, number].argmax()],
                    split.legend.names[number],
                )
                problems.note(mask, f"its class '{label}' is in {name}, but not in train")

    def describe(self, samples: SegmentationSamples) -> list[str]:
        return samples.legend_lines()

    def _pairs(self, survey: Survey) -> Pairs:
        return survey.remembered(find_pairs, self.options.mask_suffix, self.options.mask_folder)

    def _reading(self, survey: Survey, source: Source) -> _Reading:
        source.groups = source.groups or folder_groups(source.images)
        class_files = find_class_files(survey, self.config.encoding)
        samples, kept = label(survey.path, source, self.options, class_files, self.legend)
        whole = Part(samples, survey.numbers_of(samples.images))
        splits = np.array([source.splits[at] or "train" for at in kept])
        return Reading(
            source.layout,
            "the masks",
            "",
            (Rank.FORMAT,),
            {name: whole.where(splits == name) for name in sorted({*splits.tolist()}, key=_order)},
            source.problems,
            files=source.files | {file.path: "train" for file in class_files},
            masks=source.mask_numbers,
            has_splits="train" in source.splits,
        )


def _order(split: str) -> tuple[bool, bool, str]:
    return split != "train", split != "val", split
