"""What is kept of a large data set between commands equals what a fresh look finds."""

import os
import shutil
import sys
import tarfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from foveal.config.task_choice import task_of_data
from foveal.data import directories, disk_cache, stamps
from foveal.data.packing import pack, unpack
from foveal.data.problems import Problem
from foveal.data.reader import open_reader
from foveal.data.run_data import RunData
from foveal.data.stores import base, tar_index
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.tree import Tree
from foveal.data.threads import in_threads
from foveal.registry import get_spec
from tests.data.test_containers import PIXELS, parquet, png, webdataset, write_tar
from tests.support import write_class_folders

FILE_CLOCK_TICK = 0.02
DATA = Path("data")


@pytest.fixture(autouse=True)
def _keeping_everything(monkeypatch):
    monkeypatch.setattr(disk_cache, "MANY", 1)
    monkeypatch.setattr("foveal.config.task_choice._LONG_TABLE_BYTES", 1)
    monkeypatch.setattr(tar_index, "_WORTH_KEEPING", 1)
    monkeypatch.setattr(stamps, "_SETTLED_SECONDS", -1)
    DATA.mkdir()


def look(data=DATA, **fields):
    """All that a run takes from the data."""
    task = task_of_data(str(data), fields)
    reader = open_reader(get_spec(task.name), fields, task.survey)
    found = reader.find(str(data))
    return (task.name, task.reason, found.layout, found.problems), {
        name: (
            [*map(own.images.name, range(len(own)))],
            own.fingerprint(),
            own.images.identities().tolist(),
            own.groups and own.groups.ids.tolist(),
        )
        for name, own in found.splits.items()
    }


def afresh(data=DATA, **fields):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEAL_CACHE", f".fresh-{time.time_ns()}")
        return look(data, **fields)


def folders():
    write_class_folders(DATA / "train", {"red": 3, "blue": 3})
    write_class_folders(DATA / "val", {"red": 1, "blue": 1}, seed=1)


def table(labels=("cat", "dog")):
    write_class_folders(DATA, {"images": 6})
    rows = [f"images/{n}.png,{labels[n % len(labels)]},p{n // 2}" for n in range(7)]
    (DATA / "labels.csv").write_text("\n".join(["image,label,patient_id", *rows]))


def numbers():
    table((0.5, 1.25, 2.75, 3.5, 4.25, 5.5, 6.5))


def table_of_files_elsewhere():
    write_class_folders(Path("far"), {"away": 4})
    Path("far/away/4.png").symlink_to(Path("far/target.png").absolute())
    rows = [f"{Path('far').absolute()}/away/{n}.png,{'ab'[n % 2]}" for n in range(6)]
    (DATA / "labels.csv").write_text("\n".join(["image,label", *rows]))


def masks_beside_classes():
    folders()
    for name in ("red", "blue"):
        for number in range(3):
            Image.new("L", (24, 20)).save(DATA / "train" / name / f"{number}_mask.png")


def shards():
    webdataset(DATA)


def parquets():
    parquet(DATA)


def rewrite(path, old, new):
    """Keeps the size and the time of modification."""
    status, content = Path(path).stat(), Path(path).read_bytes()
    assert old in content
    Path(path).write_bytes(content.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def add_image(path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(png(PIXELS[0]))


LAYOUTS = [folders, table, numbers, table_of_files_elsewhere, shards, parquets]
CHANGES = {
    "a new image": (folders, lambda: add_image("data/train/red/new.png")),
    "a new class": (folders, lambda: add_image("data/train/green/0.png")),
    "an image deleted": (folders, Path("data/val/red/0.png").unlink),
    "an image's bytes": (folders, lambda: rewrite("data/train/red/1.png", b"IDAT", b"IDAX")),
    "a mask made a photo": (masks_beside_classes, lambda: add_image("data/train/red/0_mask.png")),
    "a label": (table, lambda: rewrite("data/labels.csv", b"0.png,cat", b"0.png,dog")),
    "labels made numbers": (table, numbers),
    "a missing image found": (table, lambda: add_image("data/images/6.png")),
    "one found elsewhere": (table_of_files_elsewhere, lambda: add_image("far/away/5.png")),
    "a link mended": (table_of_files_elsewhere, lambda: add_image("far/target.png")),
    "a label in a shard": (shards, lambda: rewrite("data/set-train-0.tar", b"dog\0", b"cow\0")),
    "a new shard": (shards, lambda: shutil.copy("data/set-test-0.tar", "data/set-train-2.tar")),
    "a Parquet file gone": (parquets, Path("data/data/test-00000-of-00001.parquet").unlink),
}


@pytest.mark.parametrize("write", LAYOUTS)
def test_a_second_look_lists_nothing_and_hashes_no_image(write, monkeypatch):
    write()
    first = look()
    if write in (shards, parquets):
        monkeypatch.delattr("foveal.data.layouts.labelled.packed_readings")
    else:
        monkeypatch.delattr(Tree, "on_disk")
    monkeypatch.delattr(base, "identities_of")
    monkeypatch.delattr(base.EncodedImages, "hash_of")
    assert look() == first


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_is_noticed(what):
    write, change = CHANGES[what]
    write()
    before = look()
    time.sleep(FILE_CLOCK_TICK)
    change()
    assert before != look() == afresh()


def test_a_table_given_alone_notices_its_images():
    table()
    before = look(DATA / "labels.csv")
    time.sleep(FILE_CLOCK_TICK)
    Path("data/images/2.png").unlink()
    assert before != look(DATA / "labels.csv") == afresh(DATA / "labels.csv")


@pytest.mark.skipif(sys.platform == "win32", reason="It has no device numbers.")
@pytest.mark.parametrize("what", ["a new shard", "a new image", "a missing image found"])
def test_a_new_file_is_noticed_in_a_bucket_whose_folders_have_no_times(what, monkeypatch):
    device, real = DATA.stat().st_dev, stamps.stamp_of
    mount = f"9 1 {os.major(device)}:{os.minor(device)} / /mnt rw shared:1 - fuse.gcsfuse b rw"
    Path("mounts").write_text(f"1 0 0:0 / / rw - ext4 /dev/a rw\n{mount}\n")
    monkeypatch.setattr(directories, "_MOUNTS", Path("mounts"))
    monkeypatch.setattr(directories, "_is_fuse", directories._is_fuse.__wrapped__)
    monkeypatch.setattr(stamps, "stamp_of", lambda p: (0, 0, 0) if Path(p).is_dir() else real(p))
    write, change = CHANGES[what]
    write()
    before = look()
    with monkeypatch.context() as patch:
        patch.delattr("foveal.data.layouts.reader.choose")
        assert look() == before
    change()
    assert before != look() == afresh()


def test_other_flags_get_their_own_reading():
    table()
    columns = {"label": "patient_id"}
    assert look() != look(columns=columns) == afresh(columns=columns)


def test_the_targets_that_a_model_wants_get_their_own_reading():
    write_class_folders(DATA, {"images": 4})
    rows = [f"images/{n}.png,{n}.5,{n}.25" for n in range(4)]
    (DATA / "labels.csv").write_text("\n".join(["image,weight,height", *rows]))
    reader = open_reader(get_spec("regression"), {})
    for name in ("weight", "height"):
        assert reader.wanting([name]).splits("data")["train"].names == (name,)


def test_nothing_is_kept_of_files_that_have_only_just_changed(monkeypatch):
    monkeypatch.setattr(stamps, "_SETTLED_SECONDS", 1000)
    shards()
    look()
    assert not Path(".cache").exists()


@pytest.mark.parametrize("write", [table, shards])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"\7" * 9])
def test_damaged_and_half_written_files_are_made_again(write, damage):
    write()
    first = look()
    whole = {path: path.read_bytes() for path in Path(".cache/listings").iterdir()}
    for path, content in whole.items():
        path.write_bytes(damage(content))
    assert look() == first
    assert all(path.read_bytes() != damage(content) for path, content in whole.items())


def test_only_a_changed_shard_is_scanned_again(monkeypatch):
    shards()
    look()
    time.sleep(FILE_CLOCK_TICK)
    write_tar(DATA / "set-train-1.tar", {"9.png": png(PIXELS[1]), "9.cls": b"cat"})
    opened, real = [], tarfile.open
    monkeypatch.setattr(tarfile, "open", lambda **k: opened.append(k["fileobj"].name) or real(**k))
    found = look()
    assert [Path(name).name for name in opened] == ["set-train-1.tar"]
    assert found == afresh()


def test_a_cache_that_cannot_be_written_costs_only_time(monkeypatch):
    shards()
    expected = afresh()
    Path("file").touch()
    monkeypatch.setenv("FOVEAL_CACHE", "file/cache")
    assert look() == expected


@pytest.mark.parametrize("write", [table, shards, parquets])
def test_starts_at_the_same_time_agree_and_write_nothing_among_the_data(write):
    write()
    before = {path: stamps.stamp_of(str(path)) for path in (DATA, *DATA.rglob("*"))}
    expected = afresh()
    assert [*in_threads(lambda _: look(), range(8), 4, always=True)] == [expected] * 8
    assert {path: stamps.stamp_of(str(path)) for path in (DATA, *DATA.rglob("*"))} == before


def test_the_cut_of_a_kept_reading_is_the_same():
    write_class_folders(DATA, {"red": 10, "blue": 10})
    reader = open_reader(get_spec("classification"), {})
    cuts = [RunData.read(reader, "data", None).split(0.2)[1].fingerprint() for _ in range(2)]
    assert cuts[0] == cuts[1]


def test_unpacking_makes_only_the_kinds_that_it_is_given():
    content = pack({"a": [Problem("p", "\udc80\n"), np.eye(2)[::-1]]}, [Problem])
    problem, array = unpack(content, [Problem])["a"]
    assert (problem, array.tolist()) == (Problem("p", "\udc80\n"), [[0, 1], [1, 0]])
    with pytest.raises(KeyError):
        unpack(content, [ImageFiles])
    with pytest.raises(TypeError):
        pack(np.array([print]))


def test_work_that_waits_moves_to_threads_and_keeps_its_order():
    def wait(item):
        time.sleep(0.02)
        return item, threading.get_ident()

    items, threads = zip(*in_threads(wait, range(60)), strict=True)
    assert items == tuple(range(60))
    assert len({*threads}) > 2


def test_a_walk_in_threads_finds_the_same_tree(monkeypatch):
    for outer in "abc":
        write_class_folders(DATA / outer, dict.fromkeys("xyz", 2), size=(2, 2))
    (DATA / "a/loop").symlink_to(DATA.absolute())
    (DATA / "link").symlink_to("b")
    expected = [*Tree.on_disk(DATA).paths]
    monkeypatch.setattr("foveal.data.threads._TRIAL_SECONDS", 0)
    monkeypatch.setattr("foveal.data.threads._TRIALS_SHARE", 1e-9)
    monkeypatch.setattr("foveal.data.threads.thread_time", lambda: 0)
    assert [*Tree.on_disk(DATA).paths] == expected
    assert len(expected) == 24


def refusing(monkeypatch, name, ending):
    """A refusal that ends with no change to the files, as when the user joins their group."""
    module, _, function = name.rpartition(".")
    real = getattr(sys.modules[module], function)

    def refuse(path, *args, **options):
        if Path(path).as_posix().endswith(ending):
            raise PermissionError(13, "Permission denied")
        return real(path, *args, **options)

    monkeypatch.setattr(name, refuse)


@pytest.mark.parametrize(
    ("write", "functions", "ending"),
    [
        (folders, ["os.scandir"], "val/red"),
        (folders, ["os.open", "io.open", "builtins.open"], "train/red/1.png"),
        (table, ["os.lstat", "os.stat"], "images/2.png"),
    ],
)
def test_what_could_not_be_read_is_tried_again(write, functions, ending, monkeypatch):
    write()
    with monkeypatch.context() as patch:
        for name in functions:
            refusing(patch, name, ending)
        before = look()
        patch.delattr(base, "identities_of")
        assert look() == before
    assert before != look() == afresh()
