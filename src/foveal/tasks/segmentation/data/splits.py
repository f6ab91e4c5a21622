"""The splits and groups that a set's lists and folders give its masks."""

from copy import copy

import numpy as np

from foveal.data.layouts.folder_names import are_parts
from foveal.data.layouts.reading import Reading
from foveal.data.layouts.split_lists import is_split_list
from foveal.data.samples import Groups
from foveal.data.split_names import is_generic, split_named_in
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.annotations import is_named_for_masks
from foveal.data.tables.catalog import Catalog
from foveal.data.tables.columns import Columns
from foveal.data.tables.entries import images_of
from foveal.tasks.segmentation.data.samples import SegmentationSamples


def for_masks(catalog: Catalog) -> Catalog:
    """Pascal VOC has lists for each of its tasks. Only those for segmentation count here."""
    lists = [table for table in catalog.tables if table.split]
    own = [table for table in lists if is_named_for_masks(table.path.parent.name)]
    narrowed = copy(catalog)
    narrowed.tables = [t for t in catalog.tables if t in own or not (own and t in lists)]
    return narrowed


def apply_labelled_lists(reading: Reading[SegmentationSamples], catalog: Catalog) -> None:
    """Split by lists that also give each image a label, which is of no use here."""
    lists = [table for table in catalog.tables if table.split and catalog.top(table)]
    leads = [table for table in lists if table.split == "train" and catalog.names_images(table)]
    whole = reading.train
    if not (whole and leads) or reading.has_splits or any(is_split_list(catalog, t) for t in leads):
        return
    family = catalog.family(leads[0], lists)
    columns = Columns(("image",), ("split",), catalog.named)
    listed = catalog.read(family, columns, reading.problems) if family[1:] else {}
    for split, entries in listed.items():
        is_listed = np.isin(whole.numbers, catalog.survey.numbers_of(images_of(entries)))
        if split == "train" or split not in reading.parts:
            reading.parts[split] = whole.where(is_listed)
    if listed:
        reading.files |= {path: table.split for table in family for path in table.paths}
        reading.layout += ", split by lists"
        reading.source += f" and {leads[0].name}"
        reading.is_final = True


def folder_groups(images: ImageFiles) -> Groups | None:
    """Folders such as Tile 1 and Tile 2 hold images that are more alike than new ones will be."""
    folders = [path.rpartition("/")[0] for path in images.paths]
    parts = [folder.split("/") for folder in dict.fromkeys(folders)]
    shared = set(parts[0]).intersection(*parts)
    own = {name for each in parts for name in each if not (name in shared or split_named_in(name))}
    names = sorted(name for name in own if not (name.isalpha() and is_generic(name)))
    if len(names) < 2 or not are_parts(names):
        return None
    return Groups.of(f"folders such as {names[0]}", folders, is_given=False)
