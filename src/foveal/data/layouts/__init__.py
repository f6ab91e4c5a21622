"""Finds out how a data set is laid out, and reads its splits."""

from pathlib import Path

from foveal.data.layouts.digits import DIGITS, read_digits
from foveal.data.layouts.folders import read_class_folders, read_image_folders
from foveal.data.layouts.idx import read_idx
from foveal.data.samples import Samples
from foveal.errors import InputError, suggestion


def read_splits(data: str, labelled: bool = True) -> dict[str, Samples]:
    """The splits by name. Data with no split of its own is all "train".

    Unless `labelled`, labels need not exist, and all images count as one class.
    """
    if is_built_in(data):
        digits = read_digits()
        return (
            digits
            if labelled
            else {name: Samples.unlabelled(part.images) for name, part in digits.items()}
        )
    path = Path(data).expanduser()
    if not path.exists():
        beside = [str(other) for other in path.parent.glob("*")]
        raise InputError(
            f"The data '{data}' does not exist. Give --data a folder with one subfolder of "
            f"images per class.{suggestion(str(path), beside)}"
        )
    if not path.is_dir():
        raise InputError(f"The data '{data}' is a file. Give --data the folder that holds it.")
    return read_idx(path, labelled) or (read_class_folders if labelled else read_image_folders)(
        path
    )


def is_built_in(data: str) -> bool:
    return data == DIGITS


def locate(data: str) -> str:
    """A name for the data that holds from any working directory."""
    return data if is_built_in(data) else str(Path(data).expanduser().resolve())
