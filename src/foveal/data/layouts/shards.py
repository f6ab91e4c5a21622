"""Data sets that come as a few large files."""

from pathlib import Path

from foveal.data.directories import files_in, subfolders
from foveal.data.split_names import SPLIT_NAMES, split_named_in


def find_shards(path: Path, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
    """The file itself, or those in the folder, in its data folder or in its split folders."""
    if not path.is_dir():
        return {"train": [path]} if path.name.lower().endswith(suffixes) else {}
    inner = [name for name in subfolders(path) if name.lower() in (*SPLIT_NAMES, "data")]
    shards: dict[str, list[Path]] = {}
    for folder in ("", *inner):
        for name in files_in(path / folder):
            if name.lower().endswith(suffixes):
                split = split_named_in(folder) or split_named_in(name) or "train"
                shards.setdefault(split, []).append(path / folder / name)
    return {"train": next(iter(shards.values()))} if len(shards) == 1 else shards
