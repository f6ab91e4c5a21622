"""Finds out how images, sentences and masks are laid out."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from foveal.data.coco import find_instances, holds_only_boxes, split_of
from foveal.data.layouts.reader import LayoutReader
from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.layouts.tables import table_readings
from foveal.data.problems import Problems
from foveal.data.reader import Evidence, Match
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import Columns
from foveal.data.tables.read import read_table
from foveal.errors import InputError, listing
from foveal.tasks.referring.mask_table import read_mask_tables
from foveal.tasks.referring.refcoco import find_refs, read_instances, read_refer
from foveal.tasks.referring.samples import ReferringSamples

_Reading = Reading[ReferringSamples]


class ReferringReader(LayoutReader[ReferringSamples]):
    shares_images = True

    def detect(self, path: Path) -> Evidence:
        reason = "the data holds objects' masks"
        if not (self.config.layout or self.config.label_pattern):
            if find_refs(path):
                return Evidence(Match.CERTAIN, reason)
            if (files := find_instances(path)) and not holds_only_boxes(files[0]):
                hint = "--task segmentation would work too, as would --task detection"
                return Evidence(Match.CERTAIN, f"{reason}; {hint}")
        return Evidence(Match.CERTAIN, reason) if self._is_mask_table(path) else Evidence()

    def readings(self, survey: Survey, catalog: Catalog, tables: list[Table]) -> Iterator[_Reading]:
        if not self.config.layout and (reading := _coco_reading(survey)):
            yield reading
        else:
            make = partial(read_mask_tables, self.config.columns)
            yield from table_readings(catalog, tables, make, "a table of masks", one_row_each=False)

    def no_labels(self, survey: Survey, readings: Sequence[_Reading]) -> InputError:
        refusals = (error for reading in readings for error in reading.refusals.values())
        holds = (
            f"{what}, but no sentences" if (what := survey.annotations.described()) else "no masks"
        )
        return next(refusals, None) or InputError(
            f"{survey.path} holds {holds}. Give --data a folder of the refer layout, COCO's "
            "instances, or a table with the columns image, text and mask."
        )

    def prepare(
        self, layout: str, splits: Mapping[str, ReferringSamples]
    ) -> Mapping[str, ReferringSamples]:
        """Keep the chosen categories."""
        kept = self.config.kept_categories(n for split in splits.values() for n in split.classes)
        return {name: split.of_categories(kept) for name, split in splits.items()}

    def _is_mask_table(self, path: Path) -> bool:
        catalog, layout = self.catalog(self.survey(path)), self.config.layout
        table = catalog.find(layout) if layout else catalog.likeliest(self.label_tables(catalog))
        roles = ("image", "text", "mask")
        named = {role: name for role, name in self.config.columns.items() if role in roles}
        columns = Columns(roles, (), named, encoding=self.config.encoding)
        try:
            rows = read_table(table.path, columns) if table else ()
            return any(row.cells for row in islice(rows, 20))
        except InputError:
            return False


def _coco_reading(survey: Survey) -> _Reading | None:
    problems = Problems()
    if refs := find_refs(survey.path):
        layout, splits = f"the refer layout, {refs.name}", read_refer(refs, problems)
        files = dict.fromkeys((refs, refs.with_name("instances.json")), "train")
    elif instances := find_instances(survey.path):
        layout, splits = "COCO instances", read_instances(instances, problems)
        files = {file: split_of(file) for file in instances}
        if survey.is_file:  # It is meant, whatever its name.
            splits = {"train": splits[files[survey.path]]}
    else:
        return None
    parts = {name: Part(own, survey.numbers_of(own.images)) for name, own in splits.items()}
    source = listing(file.name for file in files)
    return Reading(layout, source, "", (Rank.FORMAT,), parts, problems, files=files, is_final=True)
