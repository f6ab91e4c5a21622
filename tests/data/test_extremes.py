"""Data that is very large, very deep or oddly named gives progress or a message, no traceback."""

import itertools
import json
import logging
import os
import sys
from pathlib import Path

import pytest

import foveal
from foveal import InputError
from tests.data.test_containers import PIXELS, class_folders, parquet, png, write_tar, write_zip
from tests.support import TINY, reader_of, write_class_folders

DEPTH = 1100
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such paths")


@on_linux
def test_folders_on_disk_can_be_nested_deeper_than_python_recurses():
    folder, made = write_class_folders(Path("data"), {"red": 1, "blue": 1}) / "red", []
    try:
        for _ in range(DEPTH):
            (folder := folder / "a").mkdir()
            made.append(folder)
        (folder / "deep.png").write_bytes(png(PIXELS[0]))
        assert reader_of().splits("data")["train"].counts() == {"blue": 1, "red": 2}
        assert len(reader_of("mae").splits("data")["train"]) == 3
    finally:  # pytest's own cleaning recurses.
        (folder / "deep.png").unlink(missing_ok=True)
        for folder in reversed(made):
            folder.rmdir()


@pytest.mark.parametrize(("write", "name"), [(write_zip, "a.zip"), (write_tar, "a.tar")])
def test_folders_in_an_archive_can_be_nested_as_deep(write, name):
    deep = "a/" * DEPTH
    write(name, class_folders(deep) | {f"{deep}dog/{deep}9.png": png(PIXELS[0])})
    assert (
        len(reader_of().splits(name)["train"]) == len(reader_of("mae").splits(name)["train"]) == 9
    )


def test_a_label_file_nested_too_deep_is_no_label():
    members = {f"{n}.png": png(PIXELS[n]) for n in range(3)}
    write_tar("a.tar", members | {"0.cls": b"a", "1.cls": b"b", "2.json": b"[" * 10**5})
    found = reader_of().find("a.tar")
    assert len(found.splits["train"]) == 2
    assert ["2.png" in found.problems[0].reason, found.problems[1].path] == [True, "a.tar/2.json"]


@pytest.mark.parametrize("depth", [2, 600])
def test_a_row_with_nested_lists_is_left_out(depth):
    Path("a.png").write_bytes(png(PIXELS[0]))
    labels = ['"cat"', "[" * depth + "]" * depth]
    Path("a.jsonl").write_text("\n".join(f'{{"image": "a.png", "label": {x}}}' for x in labels))
    (problem,) = reader_of().find("a.jsonl").problems
    assert problem.reason == "line 2 is left out: its label is a list of lists"


def test_refs_nested_too_deep_are_refused():
    Path("images").mkdir()
    Path("images/a.png").touch()
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [], "categories": []}
    Path("instances.json").write_text(json.dumps(coco))
    deep = b"]" * 10**5 + b"a" * (10**5 - 1)
    Path("refs(unc).p").write_bytes(b"](Vsentences\n]Vann_id\nK\1Vref_id\n" + deep + b"da.")
    with pytest.raises(InputError, match="does not hold a list of refs"):
        reader_of("referring").splits("refs(unc).p")


@on_linux
def test_a_path_that_is_not_utf8_can_be_checked_but_is_refused_for_a_run(cli):
    (folder := Path("cafe")).mkdir()
    parquet(folder)
    folder = folder.rename(os.fsdecode(b"caf\xe9"))
    assert cli("check", folder).status == 0
    with pytest.raises(InputError, match=r"caf\\xe9 is not valid UTF-8"):
        foveal.train(**TINY, data=folder, steps=1, out="run")
    assert not Path("run").exists()


def test_a_name_too_long_for_the_file_system_is_refused():
    with pytest.raises(InputError, match="The data 'aaa"):
        reader_of().splits("a" * 5000)


def test_check_lists_every_problem_of_unusable_data(cli):
    Path("a.csv").write_text("image,label\n" + "".join(f"{n}.png,a\n" for n in range(20)))
    outcome = cli("check", "a.csv")
    assert "19.png" in outcome.err
    assert "foveal check" not in outcome.err
    with pytest.raises(InputError, match="12 more, which `foveal check` lists"):
        reader_of().splits("a.csv")


def test_only_long_passes_over_the_data_show_progress(cli, monkeypatch, caplog):
    write_class_folders(Path("data"), {"red": 150, "blue": 150}, size=(4, 4))
    monkeypatch.setattr("foveal.data.stamps._CHUNK", 1)
    monkeypatch.setattr("foveal.data.progress.monotonic", lambda: 0)
    assert cli("check", "data").err == ""
    monkeypatch.setattr("foveal.data.progress.monotonic", itertools.count(step=0.125).__next__)
    lines = cli("check", "data").err.splitlines()
    assert "finding images: 150 so far" in lines
    assert 3 < sum(line.startswith("decoding images") for line in lines) < 10
    with caplog.at_level(logging.INFO, "foveal"):
        images = reader_of().splits("data")["train"].images
        images.identities()
        images.digest()
    assert "listing data" in caplog.text
    for activity in ("reading file sizes", "hashing images", "fingerprinting"):
        assert f"{activity}: 109 of 300" in caplog.text
