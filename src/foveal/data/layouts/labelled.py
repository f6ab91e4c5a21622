"""Finds out how images and their labels are laid out."""

from collections.abc import Callable
from pathlib import Path

from foveal.data.config import DataConfig
from foveal.data.layouts.archives import read_archives
from foveal.data.layouts.cifar import read_cifar
from foveal.data.layouts.folders import DiskFolder, read_class_folders, read_image_folders
from foveal.data.layouts.idx import read_idx
from foveal.data.layouts.label_table import read_label_tables
from foveal.data.layouts.npz import read_npz
from foveal.data.layouts.parquet import read_parquet
from foveal.data.layouts.tabular import find_tables, is_named_for_labels
from foveal.data.problems import Problems
from foveal.data.samples import Samples
from foveal.errors import InputError

_COMPRESSED = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def read_images(
    path: Path, labelled: bool, config: DataConfig, problems: Problems
) -> tuple[str, dict[str, Samples]]:
    """The first layout that holds two classes, or else what the first that looked right gave."""
    tables = find_tables(path)

    def folders(own: Problems) -> dict[str, Samples]:
        if not path.is_dir():
            return {}
        return (
            read_class_folders(DiskFolder(path), own) if labelled else read_image_folders(path, own)
        )

    table = {"a table": lambda own: read_label_tables(tables, labelled, config, own)}
    # A stray table, such as one of predictions, must not outrank class folders.
    is_table_meant = bool(config.columns) or (labelled and any(map(is_named_for_labels, tables)))
    readers: dict[str, Callable[[Problems], dict[str, Samples]]] = {
        "IDX files": lambda _: read_idx(path, labelled),
        "CIFAR batches": lambda _: read_cifar(path),
        **(table if is_table_meant else {}),
        "folders": folders,
        "Parquet tables": lambda own: read_parquet(path, labelled, config.columns, own),
        "archives": lambda own: read_archives(path, labelled, own),
        "NumPy arrays": lambda _: read_npz(path, labelled),
        **table,
    }
    poor: tuple[str, dict[str, Samples], Problems] | None = None
    refusals: dict[str, InputError] = {}
    for layout, read in readers.items():
        own = Problems()
        try:
            splits = read(own)
        except InputError as refusal:
            refusals[layout] = refusal
            continue
        if not labelled or any(len(split.classes) > 1 for split in splits.values()):
            if splits:
                _heed(refusals, layout, splits)
                problems += own
                return layout, splits
        elif splits or own:
            poor = poor if poor and layout == "folders" else (layout, splits, own)
    # Any folder looks like class folders, so what else it looks like says more.
    if telling := [error for layout, error in refusals.items() if layout != "folders"]:
        raise telling[0]
    if poor:
        problems += poor[2]
        return poor[:2]
    raise refusals.get("folders") or _unknown(path)


def _heed(refusals: dict[str, InputError], layout: str, splits: dict[str, Samples]) -> None:
    """Beside a table that cannot be read, folders such as train_images are not its classes."""
    names = " ".join(name.lower() for split in splits.values() for name in split.classes)
    are_no_classes = "image" in names or ("train" in names and "test" in names)
    for other, refusal in refusals.items():
        if layout == "folders" and (other != "a table" or are_no_classes):
            raise refusal


def _unknown(path: Path) -> InputError:
    if path.name.lower().endswith(_COMPRESSED):
        return InputError(
            f"{path} cannot be read in place, as a .zip or plain .tar can. Unpack it."
        )
    if path.name.lower().endswith(_SPREADSHEETS):
        return InputError(f"{path} is a spreadsheet. Save it as CSV.")
    return InputError(f"The data '{path}' is a single file. Give --data the folder that holds it.")
