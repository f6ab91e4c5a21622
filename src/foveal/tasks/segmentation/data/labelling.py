"""Turns a layout's masks into samples: scans them, settles the legend and counts the pixels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from foveal.data.class_files import ClassFile
from foveal.data.problems import Problems
from foveal.data.stores.base import Indices
from foveal.data.stores.files import ImageFiles
from foveal.errors import InputError, listing
from foveal.tasks.segmentation.data.classes import Classes, find_classes, ignored_codes, new_legend
from foveal.tasks.segmentation.data.encoding import Encoding
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.legend import IGNORE, Legend
from foveal.tasks.segmentation.data.matching import matched_legend
from foveal.tasks.segmentation.data.naming import LABELME_VOID, Named
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.data.scan import Content, map_masks, scan
from foveal.tasks.segmentation.mask_config import MaskConfig


def label(
    data: Path,
    source: Source,
    options: MaskConfig,
    class_files: Sequence[ClassFile],
    model: Legend | None,
) -> tuple[SegmentationSamples, Indices]:
    """The usable samples, and their places in the source, to whose problems it adds."""
    problems = source.problems
    contents, kept = _usable(data, scan(source.images, source.masks), problems)
    if source.names is None:
        classes = find_classes(Encoding.of(contents), options, class_files, problems)
    elif options.classes:
        raise InputError(f"segmentation.classes has no effect on {data}, which names its classes.")
    else:
        classes = _of_outlines(source.names, contents)
    if model is None:
        legend = new_legend(data, classes, options.ignore)
        classes.unknown -= ignored_codes(options.ignore, classes)
    else:
        is_drawn = source.names is not None
        legend, classes = matched_legend(data, model, classes, contents, options.ignore, is_drawn)
    samples = SegmentationSamples(
        source.images.take(kept),
        np.stack([_count(legend, content) for content in contents]),
        legend,
        tuple(source.masks[at] for at in kept),
        np.array([content.size for content in contents], np.int64),
        np.array([content.orientation for content in contents], np.int64),
    )
    _tell_how(data, legend, classes, problems)
    if turned := sum(content.may_be_turned for content in contents):
        how = "their masks are taken to be drawn on the upright view"
        problems.tell(data, f"EXIF turns or mirrors {turned:,} of the images, and {how}")
    _note_unknown(samples, contents, classes, problems)
    return _recounted(samples, contents), kept


def _usable(
    data: Path, contents: Sequence[Content], problems: Problems
) -> tuple[list[Content], Indices]:
    faults = Problems()
    for content in contents:
        if content.fault:
            faults.note(content.fault[0], content.fault[1])
    if 2 * len(faults) > len(contents) or not contents:
        shown = Problems([*faults, *problems][:8]).in_full()
        raise InputError(f"Most masks of {data} cannot be used.\n{shown}")
    problems += faults
    kept = np.flatnonzero([not content.fault for content in contents])
    return [content for content in contents if not content.fault], kept


def _of_outlines(names: Sequence[str], contents: Sequence[Content]) -> Classes:
    named = [Named(code, name) for code, name in enumerate(names) if name != LABELME_VOID]
    encoding = Encoding.of(contents)
    # Drawn values are exact, however thin the outlines are.
    encoding = replace(encoding, dominant=sorted(encoding.pixels), is_soft=False)
    return Classes(encoding, named, "the annotations")


def _count(legend: Legend, content: Content) -> Indices:
    classes = legend.classes_of(np.array(content.read_as(legend.by_index), np.int64))
    return np.bincount(classes, content.pixels, IGNORE)[: len(legend.names)].astype(np.int64)


def _recounted(samples: SegmentationSamples, contents: Sequence[Content]) -> SegmentationSamples:
    """Counts by decoding the masks that have more codes than the scan lists."""
    places = np.flatnonzero([not content.is_complete for content in contents])
    some, pixels = samples.take(places), samples.pixels.copy()
    assert isinstance(some.images, ImageFiles)

    def count(index: int) -> object:
        return np.bincount(some.mask(index).ravel(), minlength=IGNORE)[: pixels.shape[1]].tolist()

    rows = map_masks(samples.legend.model_dump_json(), some.images, some.masks, count)
    pixels[places] = np.reshape(rows, (-1, pixels.shape[1]))
    return replace(samples, targets=pixels)


def _tell_how(data: Path, legend: Legend, classes: Classes, problems: Problems) -> None:
    encoding, table = classes.encoding, legend.table
    if others := sorted(encoding.pixels.keys() - table.keys()):
        what = (
            "the masks have soft edges or JPEG's ripples, so other values"
            if encoding.is_soft
            else f"stray values ({listing(map(classes.spell, others), 3)})"
        )
        meant = listing(map(classes.spell, encoding.dominant), 8)
        share = f"{100 * encoding.share(others):.2g}% of the pixels"
        problems.tell(data, f"{what}, {share}, are snapped to the nearest of {meant}")
    if encoding.is_mixed_binary and table[1] == table[255]:
        problems.tell(data, "some masks hold 1 and the others 255, which are read as one class")


def _note_unknown(
    samples: SegmentationSamples,
    contents: Sequence[Content],
    classes: Classes,
    problems: Problems,
) -> None:
    names = {
        each.code: f" ({each.name})"
        for each in classes.named
        if each.name != classes.spell(each.code)
    }
    why = f"{classes.source} lacks" if classes.source else "is too rare to be a class"
    for mask, content in zip(samples.masks, contents, strict=True):
        if codes := sorted(classes.unknown.intersection(content.read_as(samples.legend.by_index))):
            held = listing(classes.spell(code) + names.get(code, "") for code in codes)
            problems.note(mask, f"it holds {held}, which {why}, so those pixels are ignored")
