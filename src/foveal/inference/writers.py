"""Predictions that are arrays: pictures and embeddings."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import InputError
from foveal.files import writing


def write_pictures(folder: Path, stem: str, pictures: Mapping[str, NDArray[Any]]) -> list[str]:
    """Each as a PNG named by the stem and its key, and numbered so that it replaces nothing."""
    if folder.suffix and not folder.is_dir():
        raise InputError(f"This model draws pictures, so --out must be a folder, not {folder}.")
    stems = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
    choices = ([folder / f"{stem}{ending}.png" for ending in pictures] for stem in stems)
    paths = next(paths for paths in choices if not any(path.exists() for path in paths))
    for path, pixels in zip(paths, pictures.values(), strict=True):
        with writing(path) as scratch:
            Image.fromarray(pixels).save(scratch, "PNG")
    return [str(path) for path in paths]


def write_embeddings(path: Path, embeddings: Mapping[str, NDArray[Any]]) -> None:
    if not embeddings:
        raise InputError("No image could be read.")
    with writing(path) as scratch, scratch.open("wb") as file:
        np.savez(
            file, paths=np.array(list(embeddings)), features=np.stack(list(embeddings.values()))
        )
