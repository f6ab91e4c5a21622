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


def write_picture(folder: Path, source: str, pixels: NDArray[np.uint8]) -> Path:
    """Named after its source, and numbered so that it replaces nothing."""
    names = (f"{Path(source).stem}{f'-{n}' if n > 1 else ''}.png" for n in count(1))
    path = next(folder / name for name in names if not (folder / name).exists())
    with writing(path) as scratch:
        Image.fromarray(pixels).save(scratch, "PNG")
    return path


def write_embeddings(path: Path, embeddings: Mapping[str, NDArray[Any]]) -> None:
    if not embeddings:
        raise InputError("No image could be read.")
    with writing(path) as scratch, scratch.open("wb") as file:
        np.savez(
            file, paths=np.array(list(embeddings)), features=np.stack(list(embeddings.values()))
        )
