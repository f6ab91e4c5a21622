"""Reads text and JSON with clear errors, and writes files atomically."""

import json
import math
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foveal.decoding import Decoded, decode
from foveal.errors import InputError

_MAX_NESTING = 50
# Access denied, a sharing violation and a lock violation.
_WINDOWS_IN_USE = (5, 32, 33)
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1, 2, 4, 8)


@contextmanager
def replacing(path: Path, scratch_name: str | None = None) -> Iterator[Path]:
    """Write atomically: yield a temporary path, then fsync it and rename it to `path`.

    The default name suits a locked folder, where the next write removes what a kill has left.
    """
    scratch = path.with_name(scratch_name or f".{path.name}.partial")
    scratch.unlink(missing_ok=True)
    try:
        yield scratch
        sync(scratch)
        rename(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Write atomically to a user's path, which may be a symlink or have concurrent writers."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is not a regular file. Choose another --out.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, f".foveal-{secrets.token_hex(6)}.partial") as scratch:
            yield scratch
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from error


def rename(source: Path, target: Path) -> None:
    """Rename, waiting while Windows refuses because a virus scanner or a reader has a file open."""
    for seconds in _RETRY_SECONDS:
        try:
            source.replace(target)
            return
        except OSError as error:
            if getattr(error, "winerror", None) not in _WINDOWS_IN_USE:
                raise
        time.sleep(seconds)
    source.replace(target)


def sync(path: Path) -> None:
    """Flush a file or a directory to the disk."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_text(path: Path, encoding: str | None = None) -> str:
    return read_decoded(path, encoding).text


def read_decoded(path: Path, encoding: str | None = None) -> Decoded:
    """Read a text file. Its encoding is detected unless it is given."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    return decode(content, path, encoding)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json_value(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except RecursionError:
        raise nested_too_deeply(path) from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    value = read_json_value(path)
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold one JSON object.")
    return value


def nested_too_deeply(origin: object) -> InputError:
    return InputError(f"{origin} is nested more than {_MAX_NESTING} levels deep, so is not read.")


def require_shallow(value: Any, origin: object, depth: int = 0) -> None:
    """Refuse settings that would overflow the stack of whatever reads them next."""
    if depth > _MAX_NESTING:
        raise nested_too_deeply(origin)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            require_shallow(item, origin, depth + 1)


def require_format(path: Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"{path} has format {found}, and this foveal reads up to {newest}. Upgrade foveal."
        )


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialise as strict JSON: NaN and the infinities become null."""
    return json.dumps(_finite(value), indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
