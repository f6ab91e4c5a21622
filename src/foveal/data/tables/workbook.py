"""Reads Excel and OpenDocument workbooks as rows of text."""

import json
import subprocess
import sys
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

from foveal.data.limits import TABLE_BYTES, WORKBOOK_MEMORY, WORKBOOK_SECONDS
from foveal.data.stamps import stamp_of
from foveal.errors import InputError, how_it_ended

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_SCRIPT = Path(__file__).with_name("workbook_process.py")

Sheets: TypeAlias = dict[str, list[tuple[int, list[str]]]]


def read_workbook(path: Path) -> Sheets:
    """Read each visible sheet that has cells: its rows that are not blank, numbered from 1.

    calamine allocates a sheet's whole rectangle, and aborts its process where that fails. So it
    runs in a process of its own, with limits on memory and time.
    """
    if find_spec("python_calamine") is None:
        raise InputError(
            f"{path} is a workbook, which needs a library: pip install python-calamine, "
            "or save it as CSV."
        )
    return _read(path, (path.absolute(), stamp_of(str(path))))


@lru_cache(maxsize=3)  # Each task looks at a split's table, and a look starts a process.
def _read(path: Path, _stamp: object) -> Sheets:
    limits = map(str, (TABLE_BYTES, WORKBOOK_MEMORY))
    command = [sys.executable, "-P", str(_SCRIPT), str(path), *limits]
    try:
        done = subprocess.run(command, capture_output=True, timeout=WORKBOOK_SECONDS)
    except subprocess.TimeoutExpired:
        raise _refusal(path, f"it takes more than {WORKBOOK_SECONDS} seconds") from None
    if b"memory allocation of" in done.stderr or b"MemoryError" in done.stderr:
        raise _refusal(
            path,
            f"it needs more than {WORKBOOK_MEMORY // 2**30} GiB of memory, "
            "which one cell far from the others can cause",
        )
    if done.returncode:
        raise _refusal(path, f"it may be damaged, as its reader {how_it_ended(done.returncode)}")
    answer = json.loads(done.stdout)
    if "refusal" in answer:
        raise _refusal(path, answer["refusal"])
    return {name: list(map(tuple, rows)) for name, rows in answer["sheets"].items()}


def _refusal(path: Path, reason: str) -> InputError:
    return InputError(f"{path} cannot be read: {reason}. Open it and save it as CSV.")
