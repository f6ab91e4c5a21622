from pathlib import Path

from tests.support import TINY, write_class_folders


def settings(root: Path) -> dict:
    data = write_class_folders(root / "photos", {"red": 10, "green": 10, "blue": 10})
    return TINY | {"data": data}
