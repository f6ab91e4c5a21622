"""Says why no masks were found, and names the forms that are recognised but not read."""

import re

from foveal.data.layouts.shards import ARCHIVES
from foveal.data.survey.annotations import opening_of
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog
from foveal.data.tables.columns import column_key
from foveal.errors import InputError

_LABEL_STUDIO = re.compile(r"(^|/)task-\d+-annotation-\d+-[^/]*$")
_RUN_LENGTHS = re.compile(r"encodedpixels|rle(mask|s)?|maskrle|encoding|segmentation")
_CVAT = re.compile(rb"<annotations>.*<(mask|polygon) ", re.DOTALL)
_EXPORT = "Export the masks as PNG files that are named like their images."


def unread_form(survey: Survey, catalog: Catalog) -> InputError | None:
    if path := next(filter(_LABEL_STUDIO.search, survey.tree.paths), None):
        return InputError(
            f"{survey.path} holds Label Studio's masks, such as {path}. They are named by task "
            "and not by image, so they cannot be paired. Merge each task's files into one mask "
            "that is named like its image."
        )
    for table in catalog.tables:
        for column in (c for c in catalog.header(table) if _RUN_LENGTHS.fullmatch(column_key(c))):
            return InputError(
                f"{table.path} holds run lengths in its column {column}. They are not read, as "
                f"data sets differ on whether they run down or across. {_EXPORT}"
            )
    for file in survey.files((".xml",)):
        if _CVAT.search(opening_of(file.path)):
            return InputError(
                f"{file.path} holds CVAT's own run lengths or polygons, which are not read. "
                "Export them from CVAT as 'Segmentation mask' or as COCO."
            )
    if archive := next(survey.files(ARCHIVES), None):
        return InputError(f"Masks are not read from inside {archive.path}. Unpack it.")
    return None


def no_masks(survey: Survey, orphan: int | None) -> InputError:
    if orphan is not None:
        return InputError(
            f"{survey.path} holds masks, such as {survey.tree.paths[orphan]}, but none has the "
            "name of one image. Name each like its image, or list the pairs in a table with the "
            "columns image and mask."
        )
    holds = f"{what}, but no masks" if (what := survey.annotations.described()) else "no masks"
    return InputError(
        f"{survey.path} holds {holds} that were recognised. Put them in masks/ under their "
        "images' names, or point to them with --segmentation.mask-folder or "
        "--segmentation.mask-suffix."
    )
