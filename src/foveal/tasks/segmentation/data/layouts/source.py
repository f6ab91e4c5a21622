"""Images and their masks, as one layout finds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from foveal.data.problems import Problems
from foveal.data.stores.base import Indices
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.survey import Survey
from foveal.tasks.segmentation.data.masks import Mask


@dataclass
class Source:
    layout: str
    """Its name for the user."""
    images: ImageFiles
    masks: list[Mask]
    splits: list[str | None]
    """Each image's, where the layout says."""
    problems: Problems
    names: list[str] | None = None
    """The class of each value, if the masks are drawn from named outlines."""
    files: dict[Path, str] = field(default_factory=dict)
    """The label files that it read, each with its split."""
    mask_numbers: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """The survey's images that are masks."""

    @classmethod
    def of_survey(
        cls, layout: str, survey: Survey, masks: Mapping[int, Mask], problems: Problems
    ) -> Self:
        """`masks` go by the numbers of their images, whose folders give the splits."""
        images = ImageFiles(survey.tree.root, survey.tree.paths.take(np.array([*masks], np.int64)))
        splits = [survey.tree.folder_of(number).within for number in masks]
        return cls(layout, images, [*masks.values()], splits, problems)
