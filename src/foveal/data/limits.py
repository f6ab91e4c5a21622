"""The largest inputs that are read. Each is far above what people bring, and refused quickly."""

from pathlib import Path

from foveal.errors import InputError

TABLE_BYTES = 2**31


def require_size(path: Path, limit: int) -> None:
    size = path.stat().st_size
    if size > limit:
        raise InputError(
            f"{path} has {size / 2**30:.1f} GiB, and the limit is {limit // 2**30}. Split it."
        )
