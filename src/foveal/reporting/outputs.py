"""Predictions that are arrays: pictures and embeddings."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import InputError
from foveal.files import writing


def write_pictures(folder: Path, results: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str]]:
    """Takes each source with its pixels or its error; yields it with its file or that error."""
    if folder.suffix and not folder.is_dir():
        raise InputError(f"This model draws pictures, so --out must be a folder, not {folder}.")
    has_drawn = False
    for source, result in results:
        if isinstance(result, str):
            yield source, result
            continue
        # Numbered, so that it replaces nothing.
        names = (f"{Path(source).stem}{f'-{n}' if n > 1 else ''}.png" for n in count(1))
        path = next(folder / name for name in names if not (folder / name).exists())
        with writing(path) as scratch:
            Image.fromarray(result).save(scratch, "PNG")
        has_drawn = True
        yield source, str(path)
    if not has_drawn:
        raise InputError("No image could be read.")


def write_embeddings(path: Path, embeddings: Mapping[str, NDArray[Any]]) -> None:
    if not embeddings:
        raise InputError("No image could be read.")
    with writing(path) as scratch, scratch.open("wb") as file:
        np.savez(
            file, paths=np.array(list(embeddings)), features=np.stack(list(embeddings.values()))
        )
