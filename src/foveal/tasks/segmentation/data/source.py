"""Images and their masks, as one layout finds them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from foveal.data.problems import Problems
from foveal.data.samples import Groups
from foveal.data.stores.base import Indices
from foveal.data.stores.files import ImageFiles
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
    groups: Groups | None = None
    files: dict[Path, str] = field(default_factory=dict)
    """The label files that it read, each with its split."""
    mask_numbers: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """The survey's images that are masks."""
