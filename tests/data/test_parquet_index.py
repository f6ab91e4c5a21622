"""Large Parquet files give single images through an index, and the same bytes as Arrow does."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import foveal
from foveal.data import stamps
from foveal.data.images.decode import UnreadableImage
from foveal.data.stores import parquet, parquet_index
from tests.data.test_containers import png
from tests.support import TINY, assert_same_run, reader_of

INDEXES = Path(".cache/parquet")


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    monkeypatch.setattr(parquet, "_INDEXED_BYTES", 0)
    monkeypatch.setattr(stamps, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**40))


def photos(count=24, seed=0):
    """Like JPEGs: a header that all share, then bytes that no codec can shrink."""
    rng = np.random.default_rng(seed)
    header = rng.bytes(300) + bytes(300)
    return [header + rng.bytes(rng.integers(20_000, 150_000)) for _ in range(count)]


def write(values, **options):
    cells = [value if isinstance(value, dict) else {"bytes": value} for value in values]
    table = pa.table({"image": cells, "label": [n % 2 for n in range(len(cells))]})
    pq.write_table(table, "a.parquet", **{"row_group_size": 10} | options)
    return opened()


def opened():
    return reader_of().splits("a.parquet")["train"].images


def contents(images):
    return [images.content(index) for index in reversed(range(len(images)))][::-1]


@pytest.mark.parametrize("layout", [{}, {"use_dictionary": False}, {"write_batch_size": 1}])
@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "lz4", "gzip"])
def test_an_index_gives_each_image_without_its_row_group(codec, layout, monkeypatch):
    values = photos()
    write(values, compression=codec, data_page_size=200_000, **layout).prepare()
    monkeypatch.delattr(parquet, "RowGroup")
    (images := opened()).prepare()
    assert contents(images) == values
    size = sum(path.stat().st_size for path in INDEXES.iterdir())
    assert size < sum(map(len, values)) * (1.01 if codec == "gzip" else 0.1)


@pytest.mark.parametrize("codec", ["snappy", "zstd"])
def test_values_that_compress_repeat_or_overlap_are_exact(codec):
    one, other, *_ = photos(2)
    edited = one[:9000] + b"x" + one[9001:]
    values = [one, edited, bytes(9999), b"\xa7" * 5000, b"", b"a", one, one[5000:] + other, other]
    write(values, compression=codec).prepare()
    assert contents(opened()) == values


def test_a_repeated_value_is_indexed_once():
    write([bytes(100_000)] * 200, row_group_size=200).prepare()
    assert sum(path.stat().st_size for path in INDEXES.iterdir()) < 120_000


def test_rows_without_bytes_say_why():
    write([{"bytes": b"a"}, {"path": "b.png"}, {"bytes": None}]).prepare()
    for row, reason in ((1, "holds its path"), (2, "no image's bytes")):
        with pytest.raises(UnreadableImage, match=reason):
            opened().content(row)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: bytes(50) + b[50:], lambda b: b[:-30] + b"\xff" * 30],
)
def test_a_damaged_index_is_made_again(damage):
    write(values := photos()).prepare()
    whole = {path: path.read_bytes() for path in INDEXES.iterdir()}
    for path, content in whole.items():
        path.write_bytes(damage(content))
    assert contents(opened()) == values
    assert {path: path.read_bytes() for path in INDEXES.iterdir()} == whole


def test_the_index_of_an_earlier_file_is_not_used():
    write(photos()).prepare()
    time.sleep(0.02)
    assert contents(write(values := photos(seed=1))) == values


def test_an_index_lapses_if_its_file_had_only_just_been_written(monkeypatch):
    monkeypatch.setattr(parquet_index, "stamp_of", lambda _: (1, 10**18, 10**18))
    monkeypatch.setattr(stamps, "_SETTLED_SECONDS", 10**10)
    write(photos()).prepare()
    monkeypatch.setattr(stamps, "_SETTLED_SECONDS", 3)
    assert contents(write(values := photos(seed=1))) == values


def test_a_full_disk_loses_only_old_indexes_and_costs_only_time(monkeypatch, caplog):
    INDEXES.mkdir(parents=True)
    old, recent, users = (INDEXES / name for name in ("a" * 32, "b" * 32, "notes.txt"))
    for path in (old, recent, users):
        path.touch()
        os.utime(path, None if path == recent else (0, 0))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**30))
    (images := write(values := photos())).prepare()
    assert "Set FOVEAL_CACHE" in caplog.text
    assert contents(images) == values
    assert {*INDEXES.iterdir()} == {recent, users}


def test_identities_are_those_of_the_same_images_in_files():
    values = [*photos(5), b"same", b"size", b"same"]
    for number, value in enumerate(values):
        Path(f"files/{number // 4}").mkdir(parents=True, exist_ok=True)
        Path(f"files/{number // 4}/{number}.jpg").write_bytes(value)
    files = reader_of().splits("files")["train"].images
    assert write(values, row_group_size=3).identities().tolist() == files.identities().tolist()


def test_a_run_has_the_same_bits_with_an_index_and_in_memory(monkeypatch):
    rng = np.random.default_rng(0)
    write([png(pixels) for pixels in rng.integers(0, 256, (40, 48, 48, 3), np.uint8)])
    settings = TINY | {"data": "a.parquet", "steps": 6, "augment": {"crop": "resized"}}

    class Stop(foveal.Hook):
        def on_step(self, progress):
            if progress.step == 3:
                progress.stop()

    foveal.train(**settings, out="indexed", workers=0, hooks=[Stop()])
    assert len([*INDEXES.iterdir()]) == 4
    shutil.rmtree(".cache")
    foveal.train(**settings, out="indexed", workers=2)
    monkeypatch.setattr(parquet, "_INDEXED_BYTES", 2**30)
    foveal.train(**settings, out="in-memory", workers=0)
    assert_same_run("indexed", "in-memory")
