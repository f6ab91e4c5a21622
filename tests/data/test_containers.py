"""Data that comes in a few large files, each read in place."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import foveal
from foveal import InputError
from tests.data.test_tables import QUICK
from tests.support import TINY, reader_of, write_idx

PIXELS = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(8) % 2
NAMES = ["cät", "dog"]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def class_folders(prefix):
    return {f"{prefix}{NAMES[n % 2]}/{n}.png": png(PIXELS[n]) for n in range(8)}


def zipped(folder):
    junk = {"__MACOSX/set/._0.png": b"", "set/README": b"", "set/train/dog/.DS_Store": b""}
    write_zip(folder / "a.zip", class_folders("set/train/") | class_folders("set/test/") | junk)
    return folder / "a.zip"


def tarred(folder):
    for split in ("train", "test"):
        write_tar(folder / f"{split}.tar", class_folders("./"))


def webdataset(folder):
    for name, numbers in {"train-0": range(5), "train-1": range(5, 8), "test-0": range(8)}.items():
        members = {f"{n}.png": png(PIXELS[n]) for n in numbers}
        members |= {f"{n}.cls": NAMES[n % 2].encode() for n in numbers[1:]}
        members[f"{numbers[0]}.json"] = json.dumps({"label": NAMES[numbers[0] % 2]}).encode()
        write_tar(folder / f"set-{name}.tar", members)


def parquet(folder):
    features = {"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}}
    columns = {"img": [{"bytes": png(each), "path": None} for each in PIXELS], "label": LABELS}
    table = pa.table(columns, metadata={"huggingface": json.dumps(features)})
    (folder / "data").mkdir()
    for split in ("train", "test"):
        pq.write_table(table, folder / f"data/{split}-00000-of-00001.parquet", row_group_size=3)


def cifar_10(folder, protocol=2):
    rows = PIXELS.transpose(0, 3, 1, 2).reshape(8, -1)
    (folder := folder / "cifar-10-batches-py").mkdir()
    parts = {"data_batch_1": slice(3), "data_batch_2": slice(3, 8), "test_batch": slice(8)}
    for name, part in parts.items():
        batch = {b"data": rows[part], b"labels": LABELS[part].tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}))


def cifar_10_saved_again(folder):
    cifar_10(folder, protocol=5)


def cifar_100_binary(folder):
    rows = np.c_[np.full(8, 9), LABELS, PIXELS.transpose(0, 3, 1, 2).reshape(8, -1)]
    for split in ("train", "test"):
        rows.astype(np.uint8).tofile(folder / f"{split}.bin")
    (folder / "fine_label_names.txt").write_text("\n".join(NAMES), encoding="utf-8")


def keras_npz(folder):
    names = np.array(NAMES)[LABELS]
    np.savez(folder / "a.npz", x_train=PIXELS, y_train=names, x_test=PIXELS, y_test=names[:, None])
    return folder / "a.npz"


def torch_style_npz(folder):
    for split in ("train", "test"):
        images = PIXELS.transpose(0, 3, 1, 2) / 255
        np.savez_compressed(folder / split, images=images, labels=np.array(NAMES)[LABELS])


WRITERS = [zipped, tarred, webdataset, parquet, cifar_10, cifar_10_saved_again, cifar_100_binary]
WRITERS += [keras_npz, torch_style_npz]


@pytest.mark.parametrize("write", WRITERS)
def test_every_image_comes_back_with_its_label_and_trains(write, tmp_path):
    (folder := tmp_path / "data").mkdir()
    data = str(write(folder) or folder)
    before = sorted(folder.rglob("*"))
    found = reader_of().find(data)
    assert (found.splits.keys(), found.problems) == ({"train", "test"}, [])
    for split in found.splits.values():
        pairs = {split.images.open(n).tobytes(): split.label_of(n) for n in range(len(split))}
        assert pairs == {PIXELS[n].tobytes(): NAMES[n % 2] for n in range(8)}
    assert len(reader_of("mae").splits(data)["train"]) == 8
    run = foveal.train(**TINY, data=data, steps=2, workers=1, augment={"crop": "resized"})
    assert foveal.load(run).evaluate(data)["count"] == 8
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_no_member_leads_outside_its_archive(write, tmp_path):
    path = tmp_path / ("a.zip" if write is write_zip else "a.tar")
    write(path, class_folders("") | {"../up.png": png(PIXELS[0]), "/dog/root.png": png(PIXELS[0])})
    found = reader_of().find(str(path))
    assert (len(found.splits["train"]), len(found.problems)) == (8, 2)
    assert not (tmp_path.parent / "up.png").exists()


def test_a_member_expands_no_further_than_it_says_or_than_the_limit(monkeypatch):
    write_zip("a.zip", class_folders("") | {"dog/z.png": bytes(10**7)})
    monkeypatch.setattr("foveal.data.stores.archives.IMAGE_BYTES", 10**6)
    with pytest.raises(InputError, match="the limit is"):
        reader_of().splits("a.zip")["train"].images.open(8)
    content = Path("a.zip").read_bytes().replace(struct.pack("<I", 10**7), struct.pack("<I", 99))
    Path("a.zip").write_bytes(content)
    with pytest.raises(InputError, match="damaged in its archive"):
        reader_of().splits("a.zip")["train"].images.open(8)


@pytest.mark.parametrize("write", [tarred, parquet, cifar_10, torch_style_npz, zipped])
def test_a_download_that_broke_off_is_refused(write, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write(folder)
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2048 * 1024])
    with pytest.raises(InputError, match=r"damaged|does not hold CIFAR"):
        reader_of().splits(str(folder))


def test_no_batch_or_array_runs_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    Path("cifar").mkdir()
    Path("cifar/data_batch_1").write_bytes(pickle.dumps({"data": Touch()}))
    np.savez("a.npz", images=np.array([Touch()]), labels=[0])
    for data in ("cifar", "a.npz"):
        with pytest.raises(InputError, match=r"would run|holds objects"):
            reader_of().splits(data)
    assert not Path("touched").exists()


def test_compressed_files_that_cannot_be_read_in_place_or_would_be_too_large_say_so():
    Path("a.tar.gz").touch()
    with pytest.raises(InputError, match="Unpack it"):
        reader_of().splits("a.tar.gz")
    header = b"\0\0\x08\x03" + struct.pack(">3I", 2**30, 28, 28)
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header))
    with pytest.raises(InputError, match="the limit is 16"):
        reader_of("mae").splits(".")


@QUICK
@given(
    st.tuples(*[st.integers(1, 4)] * 3), st.booleans(), st.integers(0, 90), st.binary(max_size=2)
)
def test_an_idx_file_comes_back_whole_or_is_refused(shape, is_packed, cut, junk):
    array = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    write_idx(path := Path("train-images-idx3-ubyte"), array)
    whole = path.read_bytes()
    content = whole[:cut] + (junk if cut >= len(whole) else b"")
    path.write_bytes(gzip.compress(content) if is_packed else content)
    if content == whole:
        np.testing.assert_array_equal(
            reader_of("mae").splits(".")["train"].images.pixels[..., 0], array
        )
    else:
        with pytest.raises(InputError, match="ubyte"):
            reader_of("mae").splits(".")


def test_an_archives_folders_are_not_classes_if_its_labels_lie_elsewhere():
    images = {f"{split}/{n}.png": png(PIXELS[n]) for split in ("train", "test") for n in range(2)}
    write_zip("a.zip", images | {name.replace("png", "cls"): name[-5] for name in images})
    assert {name: len(split) for name, split in reader_of().splits("a.zip").items()} == {
        "train": 2,
        "test": 2,
    }
    write_zip("a.zip", images | {"train.csv": "id,label"})
    with pytest.raises(InputError, match="Unpack it"):
        reader_of().splits("a.zip")


@pytest.mark.parametrize("zeroed", [slice(30 * 1024, None), slice(38 * 1024, 39 * 1024)], ids=str)
def test_images_lost_to_zeros_in_a_tar_are_reported(zeroed):
    write_tar("a.tar", {f"{n % 2}/{n}.png": png(PIXELS[0, :4, :4]) for n in range(40)})
    assert reader_of().find("a.tar").problems == []
    content = np.fromfile("a.tar", np.uint8)
    content[zeroed] = 0
    content.tofile("a.tar")
    (problem,) = reader_of().find("a.tar").problems
    assert "ends at a block of zeros" in problem.reason


def write_repeated(value, rows, wrap=lambda values: values, column="image"):
    repeated = wrap(pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [value]))
    columns = {"image": [b"x"] * rows, "label": np.arange(rows) % 2, column: repeated}
    pq.write_table(pa.table(columns), "a.parquet", compression="zstd", store_schema=False)


def in_struct(values):
    return pa.StructArray.from_arrays([values], ["bytes"])


@pytest.mark.parametrize(
    ("value", "options"),
    [(b"\0", {}), (b"\0", {"wrap": in_struct}), ("a", {"column": "label"})],
    ids=["bytes", "struct", "label"],
)
def test_a_parquet_value_repeated_beyond_the_limit_is_refused(value, options):
    write_repeated(value * 2**20, 23 * 1024, **options)
    with pytest.raises(InputError, match=r"holds 23\.0 GiB"):
        reader_of().splits("a.parquet")


def test_a_parquet_value_repeated_by_its_prefix_is_refused(monkeypatch):
    monkeypatch.setattr("foveal.data.layouts.parquet.ARRAY_BYTES", 2**20)
    table = pa.table({"image": [bytes(2**16)] * 64})
    pq.write_table(table, "a.parquet", use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    with pytest.raises(InputError, match="the limit is"):
        reader_of("mae").splits("a.parquet")


def test_a_parquet_value_repeated_within_the_limit_is_held_once():
    write_repeated(bytes(2**20), 256, in_struct)
    images, before = reader_of().splits("a.parquet")["train"].images, pa.total_allocated_bytes()
    assert images.content(255) == bytes(2**20)
    assert pa.total_allocated_bytes() - before < 2**23


def write_described(description, labels=LABELS):
    columns = {"image": [png(each) for each in PIXELS], "label": labels}
    pq.write_table(pa.table(columns, metadata={"huggingface": description}), "a.parquet")


def test_parquet_classes_of_the_same_name_stay_apart():
    features = {"label": {"names": ["crane", "crane", "b"]}}
    write_described(json.dumps({"info": {"features": features}}), np.arange(8) % 3)
    found = reader_of().find("a.parquet")
    assert found.splits["train"].counts() == {"b": 2, "crane (0)": 3, "crane (1)": 3}
    assert "kept apart as crane (0), crane (1)" in found.problems[0].reason


@pytest.mark.parametrize("description", ["[" * 10**5, "{", "[]"], ids=["deep", "cut", "list"])
def test_a_parquet_files_damaged_description_is_refused(description):
    write_described(description)
    with pytest.raises(InputError, match="damaged Hugging Face metadata"):
        reader_of().splits("a.parquet")


@pytest.mark.parametrize("kind", [pa.binary(), pa.null(), None], ids=str)
def test_parquet_with_paths_in_place_of_bytes_says_so(kind):
    images = pa.array([f"{n}.png" for n in range(8)])
    if kind is not None:
        images = pa.StructArray.from_arrays([pa.nulls(8, kind), images], ["bytes", "path"])
    pq.write_table(pa.table({"image": images, "label": LABELS}), "a.parquet")
    with pytest.raises(InputError, match=r"path.*Store the images' bytes"):
        foveal.train(**TINY, data="a.parquet", steps=1)


def test_arrays_too_large_for_memory_are_not_called_damaged(monkeypatch):
    def out_of_memory(*_, **__):
        raise MemoryError

    np.savez("a.npz", images=PIXELS, labels=LABELS)
    write_idx(Path("train-images-idx3-ubyte"), PIXELS[..., 0])
    monkeypatch.setattr(np, "load", out_of_memory)
    monkeypatch.setattr("foveal.data.layouts.idx.require_size", out_of_memory)
    for data in ("a.npz", "."):
        with pytest.raises(InputError, match="Out of memory while reading"):
            reader_of("mae").splits(data)


def test_an_array_that_announces_more_than_it_holds_is_damaged():
    header = {"descr": "|u1", "fortran_order": False, "shape": (2**60,)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    write_zip("a.npz", {"images.npy": file.getvalue()})
    with pytest.raises(InputError, match="damaged"):
        reader_of("mae").splits("a.npz")
