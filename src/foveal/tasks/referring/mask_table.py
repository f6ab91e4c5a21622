"""A table of image, text and mask. Rows that share an image and a mask are one object."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from foveal.data.images.decode import UnreadableImage, read_header
from foveal.data.images.masks import MaskFile
from foveal.data.layouts.tables import ReadRows
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.stores.files import ImageFiles
from foveal.data.tables.columns import Columns
from foveal.data.tables.entries import Entry, images_of
from foveal.tasks.referring.samples import UNCATEGORISED, Referent, ReferringSamples, size_mismatch


def read_mask_tables(
    named: Mapping[str, str], read: ReadRows, problems: Problems
) -> dict[str, ReferringSamples]:
    splits = read(Columns(("image", "text", "mask"), ("split", "category"), named))
    return {name: _referents(entries, problems) for name, entries in splits.items()}


def _referents(entries: Sequence[Entry], problems: Problems) -> ReferringSamples:
    root = entries[0].table.parent if entries else Path()
    objects: dict[tuple[str, str], Referent] = {}
    keys = zip(images_of(entries).paths, images_of(entries, "mask").paths, strict=True)
    for entry, key in with_progress(
        zip(entries, keys, strict=True), "reading mask sizes", len(entries)
    ):
        if not (sentences := entry.row.texts("text")):
            problems.note(entry.table, f"line {entry.row.line} has an empty sentence", True)
            continue
        if key not in objects:
            _compare_sizes(root / key[0], root / key[1], problems)
            category = normal_name(entry.row.text("category")) or UNCATEGORISED
            objects[key] = Referent(MaskFile(root / key[1]), (), category)
        objects[key] = objects[key]._replace(sentences=objects[key].sentences + sentences)
    return ReferringSamples.of(
        ImageFiles.of(root, [image for image, _ in objects]), [*objects.values()]
    )


def _compare_sizes(image: Path, mask: Path, problems: Problems) -> None:
    try:
        photo, drawing = read_header(image), read_header(mask)
    except UnreadableImage:
        return  # Named, and counted, when its turn comes.
    if drawing.size not in (photo.size, photo.stored_size):
        problems.note(mask, size_mismatch(str(image), photo.size, drawing.size), True)
