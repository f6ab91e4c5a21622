"""The largest inputs that are read. Each is far above what people bring, and refused quickly."""

from pathlib import Path

from foveal.errors import InputError

PIXELS = 500_000_000
IMAGE_BYTES = 2**31
TABLE_BYTES = 2**30
LABEL_BYTES = 2**26
"""Of one image's file of boxes."""
ARRAY_BYTES = 2**34
"""What a compressed file of arrays, which is read whole, may expand to."""
WORKBOOK_MEMORY = 2**30
WORKBOOK_SECONDS = 60
"""What the process that reads a workbook may take."""


def too_large(size: int, limit: int) -> str:
    name, unit = ("GiB", 2**30) if limit >= 2**30 else ("MiB", 2**20)
    return f"it holds {size / unit:.1f} {name}, and the limit is {limit // unit}"


def require_size(path: Path, limit: int, size: int | None = None) -> None:
    """`size` is what the file would expand to."""
    size = path.stat().st_size if size is None else size
    if size > limit:
        raise InputError(f"{path} is not read: {too_large(size, limit)}. Split it.")
