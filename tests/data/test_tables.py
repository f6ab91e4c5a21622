import csv
import io
import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foveal import InputError
from foveal.data.tables import read as tables
from foveal.data.tables.read import Columns, read_table
from foveal.inference.inputs import find_inputs
from tests.support import reader_of

LABELS = {"img/a 1.jpg": "NA", "img/é.jpg": "01", "img/000123.png": "None", "img/d.JPG": "NA"}
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in LABELS.items())
QUICK = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def _images():
    Path("data/img").mkdir(parents=True)
    for path in LABELS:
        Path("data", path).touch()


def read(text, name="t.csv", **config):
    Path("data", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return reader_of(**config).find(f"data/{name}")


def labels_of(samples):
    names = (Path(samples.images.name(index)) for index in range(len(samples)))
    return {str(name.relative_to("data")): samples.label_of(i) for i, name in enumerate(names)}


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "semicolons": CLEAN.replace(",", ";"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252 and CRLF": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "CR alone": CLEAN.replace("\n", "\r"),
    "spaces and quotes": CLEAN.replace(",", ', "').replace("\n", '" \n'),
    "blank rows and columns": "\n" + CLEAN.replace("\n", ",,\n,,,\n\n"),
    "a title": "Labels, May 2024\nimage\n\n" + CLEAN,
    "backslashes": CLEAN.replace("/", "\\"),
    "capitals": CLEAN.replace("path,label", "File Name,CLASS"),
    "an index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "no header": CLEAN.partition("\n")[2],
    "a repeated header": CLEAN.replace("img/d", "path,label\nimg/d"),
    "ids alone": re.sub(r"img/|\.\w+", "", CLEAN),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(how):
    found = read(SAVED[how])
    assert (labels_of(found.splits["train"]), found.problems) == (LABELS, [])


def test_json_lines_and_lists_with_spaces_in_their_paths():
    lines = "".join(
        json.dumps({"File": path, "label": name}) + "\n" for path, name in LABELS.items()
    )
    listed = "".join(f"{path} {label}\n" for path, label in LABELS.items())
    for text, name in ((lines, "t.jsonl"), (listed, "t.txt")):
        assert labels_of(read(text, name).splits["train"]) == LABELS


def test_splits_come_from_a_column_or_from_the_tables_names():
    found = read(
        "shot,kind,Split\nimg/é.jpg,a,Train\nimg/d.JPG,b,valid",
        columns={"image": "shot", "label": "kind"},
    )
    assert {name: split.classes for name, split in found.splits.items()} == {
        "train": ("a",),
        "val": ("b",),
    }
    files = dict.fromkeys((f"img/{n}.png" for n in range(4)), "")
    tables = {
        "train.csv": "path,label\nimg/0.png,a\nimg/1.png,b",
        "val.csv": "path,label\nimg/2.png,b",
    }
    found = lay_out(files | tables | {"test.csv": "path\nimg/3.png"})
    assert classes_of(found) == {"train": ("a", "b"), "val": ("b",)}
    assert "3.png" in found.problems.in_full()


def test_bad_rows_are_reported_with_their_lines_and_left_out():
    Path("data/img/e.png").touch()
    found = read(CLEAN + "\nimg/gone.jpg,NA\nimg/e.png,\nimg/é.jpg,NA\nimg/e.png,a,b\nimg/d.JPG,NA")
    reasons = " ".join(problem.reason for problem in found.problems)
    for expected in (
        "line 7 of t.csv names this image, which is missing",
        "line 8 of t.csv gives it no label",
        "line 9 of t.csv calls it 'NA' and line 3 '01'",
        "line 10 is left out: it has more cells",
        "line 11 of t.csv repeats line 5",
    ):
        assert expected in reasons
    assert labels_of(found.splits["train"]).keys() == LABELS.keys() - {"img/é.jpg"}


def test_a_missing_file_never_gets_a_namesakes_place():
    Path("data/other").mkdir()
    Path("data/other/x.jpg").touch()
    found = read(CLEAN.replace("img/", "") + "x.jpg,NA")
    assert (labels_of(found.splits["train"]), len(found.problems)) == (LABELS, 1)


@pytest.mark.parametrize(
    ("text", "config"),
    [
        ("path,tags\nimg/é.jpg,b;hot dog\nimg/d.JPG,b", {}),
        ('path,tags\nimg/é.jpg,"b, hot dog"\nimg/d.JPG,b', {"multi_label": True}),
        ("path,tags\nimg/é.jpg,b+hot dog\nimg/d.JPG,b", {"label_separator": "+"}),
        ("path,tags\nimg/é.jpg,\"['b', 'hot dog']\"\nimg/d.JPG,['b']", {}),
        ("path,tag\nimg/é.jpg,b\nimg/é.jpg,hot dog\nimg/d.JPG,b", {"multi_label": True}),
        ("path,b,hot dog\nimg/é.jpg,1,1\nimg/d.JPG,1,0", {}),
        (
            '{"id": "img/é.jpg", "y": ["b", "hot dog"]}\n{"id": "img/d.JPG", "y": ["b"]}',
            {},
        ),
    ],
)
def test_several_labels_in_every_usual_form(text, config):
    train = read(text, "t.jsonl" if text[0] == "{" else "t.csv", **config).splits["train"]
    assert labels_of(train) == {"img/é.jpg": "b;hot dog", "img/d.JPG": "b"}


def test_a_comma_in_a_name_does_not_make_two_labels():
    train = read('path,label\nimg/é.jpg,"tench, Tinca"\nimg/d.JPG,b').splits["train"]
    assert train.classes == ("b", "tench, Tinca")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("shot,kind\nimg/d.JPG,a", "has: shot, kind.*--columns"),
        ('path,label\nimg/d.JPG,"a\nimg/é.jpg,b', "line 2: a quote is never closed"),
        ("path,label,label\nimg/d.JPG,a,b", "two columns named"),
        ("", "has: nothing"),
        (b"PK\3\4\0\0", "not a text file"),
    ],
)
def test_what_cannot_be_understood_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_table_past_the_limit_is_refused_unread():
    with Path("data/t.csv").open("wb") as file:
        file.truncate(tables.TABLE_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 1"):
        reader_of().find("data/t.csv")


CELLS = st.text("ab 0é;,|\"'=猫\t", min_size=1, max_size=8).map(str.strip).filter(bool)


@QUICK
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_whatever_the_csv_module_writes_comes_back(rows, delimiter, encoding, newline):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows([("file", "y"), *rows])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "t.csv")).write_bytes(text.getvalue().encode(encoding))
        found = read_table(path, Columns(("image", "label"), (), {}))
        assert [(row.text("image"), row.text("label")) for row in found] == rows


@QUICK
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.binary(max_size=4) | CELLS.map(str.encode))
def test_damage_gives_a_refusal_or_files_that_exist(start, length, insert):
    content = CLEAN.encode()
    try:
        splits = read(content[:start] + insert + content[start + length :]).splits
    except InputError:
        return
    assert all(Path("data", name).is_file() for name in labels_of(splits["train"]))


def test_slips_in_a_split_or_a_label_are_mended_or_named():
    rows = ["img/é.jpg,Cat,Train.", "img/d.JPG,cat,train", "img/000123.png,cat,trian"]
    found = read("\n".join(["path,label,split", *rows]))
    assert len(found.splits["train"]) == 2
    assert "line 4 begins the split 'trian'" in found.problems[0].reason
    assert "makes 'cat' a class beside 'Cat'" in found.problems[1].reason


def lay_out(files, task="classification"):
    for name, text in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(text)
    return reader_of(task).find("set")


def classes_of(found):
    return {name: split.classes for name, split in found.splits.items()}


FOLDERS = {"a/1.png": "", "b/2.png": ""}


def test_a_table_and_folders_never_take_each_others_place_in_silence():
    found = lay_out(FOLDERS | {"train_predictions.csv": "path,label\na/1.png,x\nb/2.png,y"})
    assert classes_of(found) == {"train": ("a", "b")}
    assert "give --layout train_predictions.csv" in found.problems[0].reason
    with pytest.raises(InputError, match="--columns"):
        lay_out({"labels.csv": "path,kind\na/1.png,x\nb/2.png,y"})


def test_split_folders_under_other_names_are_not_classes():
    files = {f"seg_{s}/seg_{s}/{name}": "" for s in ("train", "test") for name in FOLDERS}
    assert classes_of(lay_out(files)) == {"train": ("a", "b"), "test": ("a", "b")}


def test_classes_may_have_a_splits_name_in_theirs():
    names = ("bullet_train", "cat", "dog", "eel", "test_tube")
    assert classes_of(lay_out({f"{name}/1.png": "" for name in names})) == {"train": names}


def test_each_splits_rows_stay_in_its_own_folder_and_its_plainest_table_is_taken():
    rows = "id,label\n1,a\n2,b\n3,b"
    files = {f"train/{n}.png": "" for n in "123"} | {"val/1.png": "", "val/2.png": ""}
    found = lay_out(files | {"train.csv": rows, "train_sizes.csv": "", "val_labels.csv": rows})
    assert list(found.splits["val"].images.paths) == ["val/1.png", "val/2.png"]


def test_pre_training_heeds_a_tables_splits():
    found = lay_out(FOLDERS | {"labels.csv": "path,split\na/1.png,train\nb/2.png,test"}, "mae")
    assert {name: len(split) for name, split in found.splits.items()} == {"train": 1, "test": 1}


def test_lists_of_numbers_are_labels_but_lists_of_flags_are_refused():
    train = read('path,tags\nimg/é.jpg,"[0, 2]"\nimg/d.JPG,[1]').splits["train"]
    assert labels_of(train) == {"img/é.jpg": "0;2", "img/d.JPG": "1"}
    with pytest.raises(InputError, match="lists of 0 and 1"):
        read('path,tags\nimg/é.jpg,"[0, 1]"\nimg/d.JPG,"[1, 1]"')


def test_a_stray_quote_cannot_swallow_rows():
    with pytest.raises(InputError, match="line 2: a quoted cell takes in"):
        read('path,label,note\nimg/é.jpg,a,"big\nimg/d.JPG,b,5" nail\nimg/a 1.jpg,b,x')


@pytest.mark.parametrize(
    "text",
    [
        "# made today\npath label\nimg/é.jpg a\nimg/d.JPG b",
        "img/é a\nimg/d b",
        "img/é.jpg,a,train\nimg/d.JPG,b,train",
    ],
)
def test_lists_without_a_usual_header_serve_training_and_prediction(text):
    assert labels_of(read(text, "t.txt").splits["train"]) == {"img/é.jpg": "a", "img/d.JPG": "b"}
    paths = find_inputs("data/t.txt", (), False, {}).images.paths
    assert list(paths) == ["data/img/é.jpg", "data/img/d.JPG"]
