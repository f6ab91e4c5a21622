import json
import pickle
import shutil
import struct
import time
import zlib
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from PIL import Image

import foveal
from foveal.data import directories as listing
from foveal.data import disk_cache, stamps
from foveal.data.names import Names
from foveal.data.stores import files
from tests.processes import run
from tests.referring_support import write_mask_table
from tests.support import TINY, reader_of, write_class_folders

# Older kernels stamp files with a clock that moves every few milliseconds.
FILE_CLOCK_TICK = 0.02


@pytest.fixture
def spoilt(photos):
    root = Path(shutil.copytree(photos, "photos"))
    (root / "train/red/empty.jpg").touch()
    (root / "train/red/cut.png").write_bytes((root / "train/red/0.png").read_bytes()[:300])
    (root / "train/red/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    (root / "train/red/camera.CR2").touch()
    (root / "train/grey").mkdir()
    Image.open(root / "train/red/1.png").save(root / "train/red/again.bmp")
    shutil.copy(root / "train/red/2.png", root / "train/blue/z.png")
    shutil.copy(root / "train/green/3.png", root / "val/green/leak.png")
    write_class_folders(root / "val", {"pink": 1}, size=(60, 50))
    return root


def test_check_counts_what_is_usable_and_names_every_problem(cli, spoilt):
    done = cli("check", spoilt, "--json")
    found = json.loads(done.out)
    assert done.status == 0
    assert found["splits"] == {
        "train": {"blue": 13, "green": 12, "red": 13},
        "val": {"blue": 4, "green": 5, "pink": 1, "red": 4},
    }
    assert (found["task"], found["images"]) == ("classification", {"train": 38, "val": 14})
    assert found["sizes"] == {"smallest": [24, 20], "median": [24, 20], "largest": [60, 50]}
    reasons = {each["path"].removeprefix("photos/"): each["reason"] for each in found["problems"]}
    expected = {
        "train/red/empty.jpg": "empty or not an image",
        "train/red/cut.png": "truncated",
        "train/red/phone.heic": "pip install pillow-heif",
        "train/red/camera.CR2": "save it as JPEG",
        "train/grey": "holds no images",
        "train/red/again.bmp": "duplicate of photos/train/red/1.png",
        "train/red/2.png": "two labels",
        "val/green/leak.png": "in train too",
        "val/pink/0.png": "not in train",
    }
    assert reasons.keys() == expected.keys()
    assert all(text in reasons[path] for path, text in expected.items())
    assert "problems: 9" in cli("check", spoilt).out


def test_train_runs_the_quick_part_itself(cli, spoilt):
    notices = cli("train", "--data", spoilt, "--dry-run").err
    assert all(name in notices for name in ("empty.jpg", "leak.png", "grey", "camera.CR2"))


def test_check_knows_masks_and_refuses_what_training_would(cli, tmp_path):
    table = write_mask_table(tmp_path / "data")
    found = json.loads(cli("check", table, "--json").out)
    assert (found["splits"]["val"], found["problems"]) == ({"cat": 3, "dog": 3}, [])
    Image.new("L", (3, 3)).save(table.with_name("0-cat.png"))
    assert cli("check", table).status == 2


def test_check_needs_no_torch(photos):
    done = run("check", photos, PYTHONPROFILEIMPORTTIME=1)
    assert (done.status, " numpy\n" in done.err, " torch\n" in done.err) == (0, True, False)


def png_header(width, height):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">2I5B", width, height, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT")


def test_the_pixel_limit_is_read_from_the_header_and_lies_above_200_megapixels():
    for side, cause in ((15_000, "truncated"), (23_000, "limit of 500,000,000 pixels")):
        Path("a.png").write_bytes(png_header(side, side))
        with pytest.raises(foveal.InputError, match=cause):
            foveal.read_image("a.png")


def test_a_listing_is_remembered_until_its_folder_changes(monkeypatch):
    monkeypatch.setattr(listing, "_WORTH_REMEMBERING", 3)
    monkeypatch.setattr(stamps, "_SETTLED_SECONDS", -1)
    write_class_folders(Path("data"), {"red": 3, "blue": 4})
    first, scanned, scan = reader_of().splits("data")["train"].fingerprint(), [], listing._scan
    monkeypatch.setattr(listing, "_scan", lambda path: scanned.append(path.name) or scan(path))
    assert reader_of().splits("data")["train"].fingerprint() == first
    assert not {"red", "blue"} & set(scanned)
    time.sleep(FILE_CLOCK_TICK)
    Path("data/red/0.png").unlink()
    for path in list(Path(".cache/listings").iterdir())[:1]:
        path.write_bytes(path.read_bytes()[:-4])
    assert reader_of().splits("data")["train"].counts() == {"blue": 4, "red": 2}


def test_remembered_identities_notice_a_changed_file(monkeypatch):
    monkeypatch.setattr(disk_cache, "MANY", 1)
    monkeypatch.setattr(stamps, "_SETTLED_SECONDS", -1)
    for contents, distinct in (("abc", 3), ("abc", 3), ("aac", 2)):
        time.sleep(FILE_CLOCK_TICK)
        for name, content in zip("xyz", contents, strict=True):
            if not Path(name).exists() or Path(name).read_text() != content:
                Path(name).write_text(content)
        assert len(set(files.ImageFiles.of(Path(), "xyz").identities())) == distinct


def test_the_file_list_goes_to_a_spawned_worker_without_a_copy():
    names = Names.of(f"a/é{number}.jpg" for number in range(50_000))
    message = ForkingPickler.dumps(names)
    assert len(message) < 2000
    assert pickle.loads(message)[49_999] == "a/é49999.jpg"


@pytest.mark.parametrize("counts", [{"red": 2, "blue": 2}, {"red": 100, "blue": 1}])
def test_very_little_or_very_uneven_data_trains(counts):
    write_class_folders(Path("data"), counts)
    run = foveal.train(**TINY, data="data", epochs=1)
    assert (run.status, run.steps > 0, run.metrics["count"] > 0) == ("finished", True, True)


@pytest.mark.parametrize(
    ("split", "counts", "cause"),
    [("train", {"red": 4}, "single class"), ("test", {"red": 2, "blue": 2}, "no training split")],
)
def test_check_refuses_what_train_would(cli, split, counts, cause):
    write_class_folders(Path("data", split), counts)
    for done in (cli("check", "data"), cli("train", "--data", "data")):
        assert (done.status, cause in done.err) == (2, True)


def test_check_refuses_a_validation_split_that_train_would(cli):
    write_class_folders(Path("data/train"), {"red": 2, "green": 2})
    write_class_folders(Path("data/val"), {"cat": 1, "dog": 1})
    outcome = cli("check", "data")
    assert outcome.status == 2
    assert "None of the classes to score" in outcome.err
