"""The script that `read_workbook` runs: prints a workbook's sheets, or a refusal, as JSON.

Its arguments are the path, the most bytes that the file may unpack to, and the most memory.
"""

import json
import sys
import zipfile
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any


def _answer(path: str, most_bytes: int) -> dict[str, Any]:
    from python_calamine import CalamineError

    try:
        if _unpacked_size(path) > most_bytes:
            return {"refusal": f"it unpacks to more than {most_bytes // 2**30} GiB"}
        return {"sheets": _sheets(path)}
    except (CalamineError, zipfile.BadZipFile) as error:
        return {"refusal": f"it is damaged, encrypted or not an ordinary workbook ({error})"}
    except OSError as error:
        return {"refusal": error.strerror or str(error)}


def _unpacked_size(path: str) -> int:
    if not zipfile.is_zipfile(path):
        return 0
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def _sheets(path: str) -> dict[str, list[tuple[int, list[str]]]]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets = {}
    # Given a file and no name, calamine tells the format by the content.
    with open(path, "rb") as file:  # noqa: PTH123
        book = CalamineWorkbook.from_filelike(file)
    for sheet in book.sheets_metadata:
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet:
            grid = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            texts = (list(map(_text, row)) for row in grid)
            if rows := [(n, row) for n, row in enumerate(texts, 1) if any(map(str.strip, row))]:
                sheets[sheet.name] = rows
    return sheets


def _text(cell: object) -> str:
    match cell:
        case bool():
            return str(cell).lower()
        case float() if cell.is_integer():
            return str(int(Decimal(repr(cell))))  # int(1e23) is not a 1 and 23 zeros.
        case date() | time():
            return cell.isoformat()
        case timedelta():
            return f"PT{_text(cell.total_seconds())}S"
    return str(cell)


def _limit_memory(size: int) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError, OSError):  # A lower limit is in force, or the system has none.
            resource.setrlimit(resource.RLIMIT_AS, (size, size))


if __name__ == "__main__":
    _limit_memory(int(sys.argv[3]))
    print(json.dumps(_answer(sys.argv[1], int(sys.argv[2]))))
