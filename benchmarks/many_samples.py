"""Writes the same tiny photos as class folders, a table, WebDataset shards and Parquet."""

import io
import os
import tarfile
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

LAYOUTS = ("folders", "table", "tar", "parquet")
CLASSES, SHARD, ROW_GROUP = 1000, 10_000, 1000


def samples(split, count):
    """No two have the same bytes, and as in ImageNet most share their size with another."""
    pictures = []
    for pixels in np.random.default_rng(0).integers(0, 256, (97, 8, 8, 3), np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        pictures.append(file.getvalue())
    for number in range(count):
        key = f"{split}_{number:07d}"
        content = pictures[number % 97] + key.encode() + bytes(number % 101)
        yield number // SHARD, key, f"n{number % CLASSES:08d}", content


def write_split(root, split, count):
    folders, table, tars, parquets = (root / layout / split for layout in LAYOUTS)
    for folder in (table, tars, parquets, *(folders / f"n{n:08d}" for n in range(CLASSES))):
        folder.mkdir(parents=True)
    lines = ["image,label\n"]
    for shard, rows in groupby(samples(split, count), lambda row: row[0]):
        _, keys, labels, contents = zip(*rows, strict=True)
        (table / f"{shard:04d}").mkdir()
        with tarfile.open(tars / f"{shard:06d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for key, label, content in zip(keys, labels, contents, strict=True):
                (file := folders / label / f"{key}.jpg").write_bytes(content)
                os.link(file, f"{table}/{shard:04d}/{key}.jpg")
                lines.append(f"{shard:04d}/{key}.jpg,{label}\n")
                for suffix, member in (("jpg", content), ("cls", label.encode())):
                    entry = tarfile.TarInfo(f"{key}.{suffix}")
                    entry.size = len(member)
                    tar.addfile(entry, io.BytesIO(member))
        images = [{"bytes": content, "path": None} for content in contents]
        columns = pa.table({"image": images, "label": labels})
        pq.write_table(columns, parquets / f"{shard:06d}.parquet", row_group_size=ROW_GROUP)
    (table / "labels.csv").write_text("".join(lines))


def write_layouts(root, count):
    """Each layout has `train`, and a `val` of a twentieth of that. Does nothing if it is there."""
    if not (done := root / f"{count}.done").exists():
        write_split(root, "train", count)
        write_split(root, "val", count // 20)
        done.touch()
