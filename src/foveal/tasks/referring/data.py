"""Finds out how images, sentences and masks are laid out."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.reader import Evidence, Match, Reader
from foveal.data.tables.entries import find_tables
from foveal.data.tables.read import Columns, read_table
from foveal.errors import InputError, listing, suggestion
from foveal.tasks.referring.mask_table import read_mask_tables
from foveal.tasks.referring.refcoco import find_instances, find_refs, read_instances, read_refer
from foveal.tasks.referring.samples import ReferringSamples


class ReferringReader(Reader[ReferringSamples]):
    def detect(self, path: Path) -> Evidence:
        holds_masks = find_refs(path) or find_instances(path) or self._is_mask_table(path)
        return (
            Evidence(Match.CERTAIN, "the data holds objects' masks") if holds_masks else Evidence()
        )

    def read(self, path: Path, problems: Problems) -> tuple[str, Mapping[str, ReferringSamples]]:
        if refs := find_refs(path):
            return f"the refer layout, {refs.name}", read_refer(refs, problems)
        if files := find_instances(path):
            return "COCO instances", read_instances(files, problems)
        if tables := find_tables(path):
            return "a table of masks", read_mask_tables(tables, self.config.columns, problems)
        raise InputError(
            f"{path} holds no masks. Give --data a folder of the refer layout, COCO's instances, "
            "or a table with the columns image, text and mask."
        )

    def prepare(
        self, layout: str, splits: Mapping[str, ReferringSamples]
    ) -> Mapping[str, ReferringSamples]:
        """Keep the chosen categories."""
        known = {name for split in splits.values() for name in split.classes}
        wanted, unwanted = (
            {normal_name(name) for name in names}
            for names in (self.config.categories, self.config.exclude_categories)
        )
        for name in sorted((wanted | unwanted) - known):
            hint = suggestion(name, known) or f" It has {listing(sorted(known))}."
            raise InputError(f"The data has no category '{name}'.{hint}")
        kept = (wanted or known) - unwanted
        return {name: split.of_categories(kept) for name, split in splits.items()}

    def _is_mask_table(self, path: Path) -> bool:
        roles = ("image", "text", "mask")
        named = {role: name for role, name in self.config.columns.items() if role in roles}
        try:
            tables = list(find_tables(path))[:1]
            rows = (row for table in tables for row in read_table(table, Columns(roles, (), named)))
            return any(row.cells for row in islice(rows, 20))
        except InputError:
            return False
