"""NumPy's .npz files, with the names that Keras, MedMNIST and most people give their arrays."""

import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.data.limits import ARRAY_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.samples import LabelledSamples
from foveal.data.split_names import split_named_in
from foveal.data.stores.arrays import ImageArray
from foveal.errors import InputError, first_line, listing

_POSITIONAL = {"arr_0": "x", "arr_1": "y", "arr_2": "x_test", "arr_3": "y_test"}
_ROLES = {
    "images": re.compile(r"(^|_)(x|data|imgs?|images?)($|_)", re.IGNORECASE),
    "labels": re.compile(r"(^|_)(y|labels?|targets?)($|_)", re.IGNORECASE),
}


def read_npz(
    labelled: bool, default: str, files: list[Path], _: Problems
) -> dict[str, LabelledSamples]:
    splits: dict[str, LabelledSamples] = {}
    if len(files) > 1:
        raise InputError(f"{files[0].parent} holds several .npz files. Name one: {listing(files)}.")
    arrays, found = _load(files[0]), dict[str, dict[str, str]]()
    # The plainest name first, so that labels beats label_weights.
    for key in sorted(arrays, key=len):
        name = _POSITIONAL.get(key) or re.sub(r"(?i)^([xy])(train|val|test)", r"\1_\2", key)
        roles = [role for role, pattern in _ROLES.items() if pattern.search(name)]
        if roles and "name" not in name.lower():
            found.setdefault(split_named_in(name) or default, {}).setdefault(roles[-1], key)
    if not found or any(
        len(keys) < 1 + labelled or "images" not in keys for keys in found.values()
    ):
        raise InputError(
            f"{files[0]} should hold images and labels, or x_train and y_train and so on, "
            f"but holds: {listing(arrays, 9)}."
        )
    for split, keys in found.items():
        origin = f"{files[0]}/{keys['images']}"
        images = ImageArray.of_values(origin, _pixels(origin, arrays[keys["images"]]))
        labels = arrays[keys["labels"]] if labelled else None
        splits[split] = (
            LabelledSamples.unlabelled(images) if labels is None else _label(images, labels)
        )
    return splits


def _load(path: Path) -> dict[str, NDArray[Any]]:
    size = 0
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        require_size(path, ARRAY_BYTES, size)
        with np.load(path, allow_pickle=False) as arrays:
            return {key: np.asarray(array) for key, array in arrays.items()}
    except InputError:
        raise
    except MemoryError as error:
        # NumPy allocates what a header announces, before it reads any of it.
        if math.prod(getattr(error, "shape", [0])) > size:
            raise InputError(f"{path} is damaged: it is shorter than its header says.") from error
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError) as error:
        raise InputError(f"{path} is damaged, or holds objects: {first_line(error)}") from error


def _pixels(origin: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 2 and math.isqrt(array.shape[1]) ** 2 == array.shape[1]:
        array = array.reshape(len(array), *[math.isqrt(array.shape[1])] * 2)
    if array.ndim == 4 and array.shape[3] not in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    is_image = array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (1, 3))
    if not is_image or not array.size or array.dtype.kind not in "buif":
        raise InputError(
            f"{origin} is {array.dtype} of shape {array.shape}, not grey or RGB images."
        )
    return array


def _label(images: ImageArray, labels: NDArray[Any]) -> LabelledSamples:
    if labels.ndim not in (1, 2) or len(labels) != len(images):
        raise InputError(f"{images.origin} has {len(images)} images, but labels of {labels.shape}.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not np.isin(labels, (0, 1)).all():
            raise InputError(
                f"The labels of {images.origin} have several columns, but not of 0 and 1."
            )
        if (labels.sum(1) != 1).any():
            return LabelledSamples.tagged(
                images, [[str(n) for n in np.flatnonzero(row)] for row in labels]
            )
        labels = labels.argmax(1)
    if labels.dtype.kind == "f":
        if not (labels == labels.round()).all():
            raise InputError(f"The labels of {images.origin} are not whole numbers or names.")
        labels = labels.astype(np.int64)
    names = np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    return LabelledSamples.named(
        images, [normal_name(str(name)) for name in names.ravel().tolist()]
    )
