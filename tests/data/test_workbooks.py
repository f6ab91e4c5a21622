import datetime
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from foveal import InputError
from foveal.data.tables import workbook
from foveal.data.tables.workbook import read_workbook

openpyxl = pytest.importorskip("openpyxl")
pytest.importorskip("python_calamine")

BOOK = Path("labels.xlsx")
SHEET = "xl/worksheets/sheet1.xml"
CAPPED = """
import pathlib, resource, sys
from foveal.data.tables.workbook import InputError, read_workbook
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
try:
    read_workbook(pathlib.Path(sys.argv[1]))
except InputError as error:
    print(error)
"""


def write_book(**cells):
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    book.save(BOOK)


def write_sheet(chunks):
    write_book()
    with zipfile.ZipFile(BOOK) as archive:
        others = {name: archive.read(name) for name in archive.namelist() if name != SHEET}
    with zipfile.ZipFile(BOOK, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in others.items():
            archive.writestr(name, content)
        with archive.open(SHEET, "w") as sheet:
            sheet.writelines([b"<worksheet><sheetData>", *chunks, b"</sheetData></worksheet>"])


def test_cells_come_as_text():
    cells = {
        "7": 7,
        "-3": -3.0,
        "1" + "0" * 23: 1e23,
        "0.123456789012345": 0.123456789012345,
        "007": "007",
        "": None,
        "猫": "猫",
        "true": True,
        "false": False,
        "2024-02-01": datetime.date(2024, 2, 1),
        "2024-02-01T13:05:09": datetime.datetime(2024, 2, 1, 13, 5, 9),
        "13:05:00": datetime.time(13, 5),
        "PT90000S": datetime.timedelta(hours=25),
    }
    book = openpyxl.Workbook()
    book.active.append(list(cells.values()))
    book.save(BOOK)
    assert read_workbook(BOOK) == {"Sheet": [(1, list(cells))]}


def test_visible_sheets_keep_their_order_and_their_row_numbers():
    book = openpyxl.Workbook()
    for name in ("val", "hidden", "train"):
        sheet = book.create_sheet(name)
        sheet["B3"], sheet["B4"], sheet["C6"] = name, " ", 1
    book["hidden"].sheet_state = "hidden"
    book.save(BOOK)
    assert list(read_workbook(BOOK).items()) == [
        (name, [(3, ["", name, ""]), (6, ["", "", "1"])]) for name in ("val", "train")
    ]


def test_an_opendocument_sheet_is_read():
    with zipfile.ZipFile("labels.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            '<table:table table:name="all"><table:table-row table:number-rows-repeated="2">'
            "<table:table-cell/></table:table-row><table:table-row>"
            '<table:table-cell office:value-type="float" office:value="7"/>'
            "</table:table-row></table:table>",
        )
    assert read_workbook(Path("labels.ods")) == {"all": [(3, ["7"])]}


def only_a_sheet():
    with zipfile.ZipFile(BOOK, "w") as archive:
        archive.writestr(SHEET, "<worksheet><sheetData/></worksheet>")


def cut_short():
    write_book(A1="a")
    BOOK.write_bytes(BOOK.read_bytes()[:2000])


def a_string_that_is_not_there():
    write_sheet([b'<row r="1"><c r="A1" t="s"><v>99</v></c></row>'])


@pytest.mark.parametrize("write", [only_a_sheet, cut_short, a_string_that_is_not_there, BOOK.touch])
def test_a_damaged_workbook_is_refused(write):
    write()
    with pytest.raises(InputError, match=r"labels\.xlsx.*damaged.*save it as CSV"):
        read_workbook(BOOK)


def test_an_encrypted_workbook_is_refused():
    with zipfile.ZipFile("labels.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        entry = "<manifest:file-entry><manifest:encryption-data/></manifest:file-entry>"
        archive.writestr("META-INF/manifest.xml", entry)
        archive.writestr("content.xml", bytes(range(256)))
    with pytest.raises(InputError, match=r"labels\.ods.*encrypted.*save it as CSV"):
        read_workbook(Path("labels.ods"))


def test_without_the_library_the_refusal_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"labels\.xlsx.*pip install python-calamine.*as CSV"):
        read_workbook(BOOK)


def test_a_reader_that_takes_too_long_is_stopped(monkeypatch):
    write_book(A1="a")
    monkeypatch.setattr(workbook, "WORKBOOK_SECONDS", 0.001)
    with pytest.raises(InputError, match="takes more than"):
        read_workbook(BOOK)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory that is enforced")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: write_book(A1="a", XFD1048576="b"), "cannot be read"),
        (lambda: write_book(XFD1048576="b"), "cannot be read"),
        (lambda: write_book(A1="a", CV1000000="b"), "of memory"),
        (lambda: write_sheet([b" " * 2**20] * 1025), "unpacks to more than 1 GiB"),
    ],
)
def test_a_hostile_workbook_is_refused_under_a_cap_on_memory(write, cause):
    write()
    command = [sys.executable, "-c", CAPPED, BOOK]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    assert cause in done.stdout
    assert "save it as CSV" in done.stdout
