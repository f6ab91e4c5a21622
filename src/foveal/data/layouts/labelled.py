"""Finds out how images and their labels are laid out."""

from collections.abc import Callable
from pathlib import Path

from foveal.data.config import DataConfig
from foveal.data.directories import subfolders
from foveal.data.images.decode import SUFFIXES
from foveal.data.layouts.archives import read_archives
from foveal.data.layouts.cifar import read_cifar
from foveal.data.layouts.folders import DiskFolder, read_class_folders, read_image_folders
from foveal.data.layouts.idx import read_idx
from foveal.data.layouts.label_table import read_label_tables
from foveal.data.layouts.npz import read_npz
from foveal.data.layouts.parquet import read_parquet
from foveal.data.problems import Problems
from foveal.data.samples import LabelledSamples
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.tables.entries import find_tables, is_named_for_labels
from foveal.errors import InputError

_COMPRESSED = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def read_images(
    path: Path, labelled: bool, config: DataConfig, problems: Problems
) -> tuple[str, dict[str, LabelledSamples]]:
    """The first layout that holds two classes, or else what the first that looked right gave."""
    tables = find_tables(path)

    def folders(own: Problems) -> dict[str, LabelledSamples]:
        if not path.is_dir():
            return {}
        return (
            read_class_folders(DiskFolder(path), own) if labelled else read_image_folders(path, own)
        )

    def read_tables(own: Problems) -> dict[str, LabelledSamples]:
        splits = read_label_tables(tables, labelled, config, own)
        for name in subfolders(path) if splits and path.is_dir() else ():
            if SPLIT_NAMES.get(name.lower()) == "val" and "val" not in splits:
                own.note(path / name, "no table names it as val; to use it, give it to --val-data")
        return splits

    table = {"a table": read_tables}
    # A stray table, such as one of predictions, must not outrank class folders.
    is_table_meant = bool(config.columns) or any(map(is_named_for_labels, tables))
    readers: dict[str, Callable[[Problems], dict[str, LabelledSamples]]] = {
        "IDX files": lambda _: read_idx(path, labelled),
        "CIFAR batches": lambda _: read_cifar(path),
        **(table if is_table_meant else {}),
        "folders": folders,
        "Parquet tables": lambda own: read_parquet(path, labelled, config.columns, own),
        "archives": lambda own: read_archives(path, labelled, own),
        "NumPy arrays": lambda _: read_npz(path, labelled),
        **table,
    }
    poor: tuple[str, dict[str, LabelledSamples], Problems] | None = None
    refusals: dict[str, InputError] = {}
    for layout, read in readers.items():
        own = Problems()
        try:
            splits = read(own)
        except InputError as refusal:
            refusals[layout] = refusal
            continue
        if any(len(split.classes) > 1 if labelled else split for split in splits.values()):
            if layout == "folders" and labelled:
                _heed(refusals, list(tables), problems)
            problems += own
            return layout, splits
        if splits or own:
            poor = poor if poor and layout == "folders" else (layout, splits, own)
    # Any folder looks like class folders, so what else it looks like says more.
    if telling := [error for layout, error in refusals.items() if layout != "folders"]:
        raise telling[0]
    if poor:
        problems += poor[2]
        return poor[:2]
    raise refusals.get("folders") or _unknown(path)


def _heed(refusals: dict[str, InputError], tables: list[Path], problems: Problems) -> None:
    """Folders are not the classes if something beside them was meant to say what is."""
    for layout, refusal in refusals.items():
        if layout != "a table" or any(map(_surely_labels_images, tables)):
            raise refusal
    for table in tables:
        problems.note(table, "the folders are the classes; to use this table, give it to --data")


def _surely_labels_images(table: Path) -> bool:
    with table.open("rb") as file:
        opening = file.read(4096).replace(b"\0", b"").decode("latin-1").lower()
    return table.stem.lower() != "metadata" and any(suffix in opening for suffix in SUFFIXES)


def _unknown(path: Path) -> InputError:
    if path.name.lower().endswith(_COMPRESSED):
        return InputError(
            f"{path} cannot be read in place, as a .zip or plain .tar can. Unpack it."
        )
    if path.name.lower().endswith(_SPREADSHEETS):
        return InputError(f"{path} is a spreadsheet. Save it as CSV.")
    return InputError(f"The data '{path}' is a single file. Give --data the folder that holds it.")
