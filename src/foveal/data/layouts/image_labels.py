"""Judges whether data with masks or boxes also has a label for each image."""

import re
from collections.abc import Sequence

import numpy as np

from foveal.data.config import DataConfig
from foveal.data.layouts.folder_names import are_parts
from foveal.data.layouts.folders import ALL_FOLDERS, class_folders
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import IDENTIFIER, column_for, column_key

# Numbers stand for the columns of a list without a header, such as the Oxford pets'.
_NO_LABEL = re.compile(r"\d+|rle.*|encodedpixels|.*(mask|seg|path|file|width|height|url).*")


def asks_for_image_labels(config: DataConfig) -> bool:
    return bool(
        config.label_pattern
        or config.label_separator
        or config.multi_label is not None
        or config.layout in ("folders", ALL_FOLDERS)
        or config.columns.keys() & {"label", "target"}
    )


def has_class_folders(survey: Survey, photos: Sequence[int]) -> bool:
    """Whether the photos' folders are classes, and not places, parts or one for each photo."""
    for reading in class_folders(survey):
        if reading.train and not reading.is_doubtful:
            own = reading.train.where(np.isin(reading.train.numbers, photos)).samples
            names = [name for name, count in own.counts().items() if count]
            # Where the survey saw the masks, it has already doubted folders that are parts.
            if 1 < len(names) < len(own) and (survey.annotations.masks or not are_parts(names)):
                return True
    return False


def has_label_table(catalog: Catalog, tables: list[Table]) -> bool:
    about_images = (table for table in tables if catalog.names_images(table))
    return any(_is_label(column) for table in about_images for column in catalog.header(table))


def _is_label(column: str) -> bool:
    is_other = _NO_LABEL.fullmatch(column_key(column)) or IDENTIFIER.search(column)
    return column_for("label", [column]) is not None or not is_other
