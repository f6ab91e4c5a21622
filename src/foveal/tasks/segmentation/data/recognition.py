"""Judges whether masks are what a data set is meant to teach."""

import re

from foveal.data.layouts.folder_names import are_parts
from foveal.data.layouts.folders import class_folders
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import IDENTIFIER, column_key

# Numbers stand for the columns of a list without a header, such as the Oxford pets'.
_NO_LABEL = re.compile(r"\d+|.*(mask|seg|path|file|width|height|url).*")


def has_image_labels(survey: Survey, catalog: Catalog, tables: list[Table]) -> bool:
    """Whether class folders or a table also give each whole image a label."""
    for reading in class_folders(survey):
        names = reading.train.samples.classes if reading.train and not reading.is_doubtful else ()
        if len(names) > 1 and not are_parts(names):
            return True
    table = catalog.likeliest(tables)
    if table is None or not catalog.names_images(table):
        return False
    return any(
        not _NO_LABEL.fullmatch(key)
        and (not IDENTIFIER.search(name) or "class" in key or "label" in key)
        for name in catalog.header(table)
        for key in [column_key(name)]
    )
