import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import InputError
from foveal.decoding import decode
from foveal.files import read_text
from tests.legacy_text import OTHERS, WESTERN, table

ROWS = "".join(f"images/{number}.jpg,cat\n" for number in range(20_000))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_unicode_is_always_unicode(text, encoding):
    assert decode(text.encode(encoding), "t.csv") == (text, encoding.removesuffix("-sig"))


@pytest.mark.parametrize(
    "text", ["# coding: cp1251\né", "+/v8 è", ROWS + "猫", "猫" * 50_000], ids=len
)
def test_utf8_is_utf8_whatever_it_says_and_however_long(text):
    assert decode(text.encode(), "t.csv") == (text, "utf-8")


@pytest.mark.parametrize("language", WESTERN)
def test_short_western_tables_are_cp1252(language):
    words = WESTERN[language].split(", ")
    texts = [table(WESTERN[language], seed) for seed in range(30)]
    for text in [*texts, *words, *(word.title() for word in words if "µ" not in word)]:
        assert decode(text.encode("cp1252"), "t.csv").text == text


def test_any_one_letter_of_cp1252_is_read_also_at_the_end_of_a_long_table():
    for letter in bytes(range(128, 256)).decode("cp1252", "ignore"):
        for text in (f"a.jpg,{letter}\n", f"{ROWS[:200]}a.jpg,b{letter}r\n"):
            assert decode(text.encode("cp1252"), "t.csv") == (text, "cp1252")
    text = f"{ROWS}a.jpg,Käse\n"
    assert decode(text.encode("cp1252"), "t.csv") == (text, "cp1252")


@pytest.mark.parametrize(
    ("encoding", "least"),
    [("gbk", 34), ("shift_jis", 24), ("big5", 32), ("euc_kr", 38), ("cp1251", 38)],
)
def test_most_short_tables_in_other_code_pages_get_the_right_names(encoding, least):
    texts = [table(OTHERS[encoding], seed) for seed in range(40)]
    assert sum(decode(text.encode(encoding), "t.csv").text == text for text in texts) >= least


@pytest.mark.parametrize("above", ["file,label\n", ROWS], ids=len)
def test_two_chinese_characters_are_enough(above):
    text = f"{above}0.jpg,猫\n1.jpg,狗\n"
    assert decode(text.encode("gbk"), "t.csv") == (text, "gb18030")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "gb18030"])
def test_a_given_encoding_is_taken_and_its_mark_is_dropped(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes("\ufeffa,猫".encode(encoding))
    assert read_text(tmp_path / "t.csv", encoding) == "a,猫"


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", None),
        ("a,b".encode("utf-16-le"), None),
        ("a,b".encode("utf-16")[:-1], None),
        (b"\x81 \x98 \xff", None),
        (b"caf\xe9", "utf-8"),
        (b"cat", "utf-9"),
        (b"cat", "hex"),
    ],
)
def test_what_is_no_text_in_the_encoding_is_refused(content, encoding):
    with pytest.raises(InputError, match=r"t\.csv.*--encoding"):
        decode(content, "t.csv", encoding)


def test_help_does_not_import_the_detector():
    command = [sys.executable, "-X", "importtime", "-m", "foveal", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "charset_normalizer" not in done.stderr
