import struct
import sys
import zipfile
import zlib
from pathlib import Path

import pytest

from foveal import InputError
from foveal.data.problems import Problems
from foveal.data.stores.archives import list_members
from tests.legacy_text import WESTERN, paths


class UnflaggedEntry(zipfile.ZipInfo):
    """Writes its name as old Windows and macOS do: in any encoding, without saying which."""

    def __init__(self, name, encoding):
        super().__init__(name)
        self.encoded = name.encode(encoding)

    def _encodeFilenameFlags(self):
        return self.encoded, self.flag_bits


def listed(entries, encoding=None):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for entry in entries:
            archive.writestr(entry, b"")
    problems = Problems()
    members = list_members([Path("photos.zip")], problems, encoding)
    return [member.name for member in members], problems.in_full()


@pytest.mark.parametrize(
    ("encoding", "classes", "taken"),
    [
        ("gbk", ["猫", "狗"], "gb18030"),
        ("shift_jis", ["ソファ", "表", "自動車"], "cp932"),
        ("cp866", ["кошка", "собака"], "cp866"),
        ("cp850", ["Käse", "café"], "cp437"),
    ],
)
def test_names_in_a_code_page_are_decoded_with_a_notice(encoding, classes, taken):
    names = [f"photos/{name}/{number}.jpg" for name in classes for number in range(2)]
    folders = [f"photos/{name}/" for name in classes]
    found, notice = listed(UnflaggedEntry(name, encoding) for name in folders + names)
    assert found == names
    assert f"read as {taken}" in notice
    assert "--encoding" in notice


def test_western_names_stay_cp437():
    for words in WESTERN.values():
        for seed in range(10):
            names = [n.encode("cp437", "ignore").decode("cp437") for n in paths(words, seed)]
            names = list(dict.fromkeys(name for name in names if "//" not in name))
            assert listed(UnflaggedEntry(name, "cp437") for name in names)[0] == names


def test_utf8_needs_no_flag_and_no_notice():
    entries = [UnflaggedEntry("猫/0.jpg", "utf-8"), "é/0.jpg", "cat/0.jpg"]
    assert listed(entries) == (["猫/0.jpg", "é/0.jpg", "cat/0.jpg"], "")


def test_a_given_encoding_decides_for_the_names_without_a_flag():
    entries = [UnflaggedEntry("ørn/0.jpg", "cp850"), "猫/0.jpg"]
    assert listed(entries, "cp850") == (["ørn/0.jpg", "猫/0.jpg"], "")
    with pytest.raises(InputError, match=r"photos\.zip.*--encoding"):
        listed(entries, "utf-8")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="zipfile reads the field from 3.12 on")
def test_a_unicode_name_in_an_extra_field_is_kept():
    entry, name = UnflaggedEntry("貓/0.jpg", "big5"), "貓/0.jpg".encode()
    entry.extra = struct.pack("<HHBI", 0x7075, 5 + len(name), 1, zlib.crc32(entry.encoded)) + name
    assert listed([entry]) == (["貓/0.jpg"], "")
