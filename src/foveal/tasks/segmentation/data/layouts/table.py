"""A table with a column of images and one of masks."""

from collections.abc import Mapping, Sequence

from foveal.data.problems import Problems
from foveal.data.survey.tree import is_image_name
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import Columns, column_for
from foveal.data.tables.entries import Entry, images_of
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.masks import MaskFiles


def mask_columns(named: Mapping[str, str]) -> Columns:
    return Columns(("image", "mask"), ("split",), named)


def names_masks(catalog: Catalog, table: Table, named: Mapping[str, str]) -> bool:
    """Whether it has a column of mask files, and not of run lengths."""
    if "mask" in named:
        return True
    column = column_for("mask", catalog.header(table))
    cells = ((row.others or {}).get(column, "") for row in catalog.top(table)) if column else ()
    return any(map(is_image_name, cells))


def table_source(splits: Mapping[str, Sequence[Entry]], problems: Problems) -> Source:
    """Rows that share an image and a split give the union of their masks."""
    names = [name for name, entries in splits.items() for _ in entries]
    entries = [entry for own in splits.values() for entry in own]
    images, masks = images_of(entries), images_of(entries, "mask")
    rows: dict[tuple[str, str], list[int]] = {}
    for at, key in enumerate(zip(images.paths, names, strict=True)):
        rows.setdefault(key, []).append(at)
    return Source(
        "a table of masks",
        images.of(images.root, [path for path, _ in rows]),
        [MaskFiles(tuple(map(masks.name, own))) for own in rows.values()],
        [split for _, split in rows],
        problems,
    )
