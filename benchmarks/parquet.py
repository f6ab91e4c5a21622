"""Training from Parquet against the same photos in folders: speed and memory. Needs Linux and git.

    python benchmarks/parquet.py FOLDER      # FOLDER keeps the data, 5 GB, for the next time

The data behaves as if it were larger than memory: the system is told to forget it before each run,
and no run reads an image twice. The model is tiny, so that loading sets the speed.
"""

import argparse
import os
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from startup import BASELINE, in_process, sources

DISTINCT, SHARD, ROW_GROUP = 200, 4000, 100
WORKERS, BATCH, WARM_STEPS = (1, 4), 32, 4
TRAIN = """
import json, sys, time
import psutil
import foveal.training.train, foveal.tasks.classification.build, timm, torch._dynamo
from foveal import Hook

class Meter(Hook):
    def on_step(self, progress):
        if progress.step == first:
            self.ready = time.perf_counter()
        if progress.step == last:
            self.seconds = time.perf_counter() - self.ready
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.memory = sum(each.memory_full_info().pss for each in family)
            progress.stop()

(first, last, settings), meter, began = json.loads(sys.argv[1]), Meter(), time.perf_counter()
foveal.train(hooks=[meter], **settings)
print(json.dumps([meter.ready - began, meter.seconds, meter.memory]))
"""
SETTINGS = {"model": "small_cnn", "model_args": {"width": 4, "depth": 2}, "image_size": 32}
SETTINGS |= {"batch_size": BATCH, "epochs": 1, "device": "cpu", "precision": "fp32"}


def write_data(root, count):
    """Photos of ImageNet's size, in files as Hugging Face writes them. No two are the same."""
    from loader import write_jpegs
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos = [*map(Image.fromarray, load_sample_images().images)]
    write_jpegs(root / "photos", photos, DISTINCT, (500, 375), 110)
    jpegs = [path.read_bytes() for path in sorted(root.glob("photos/*/*"))]
    (root / "parquet").mkdir()
    for split, size in (("train", count), ("val", ROW_GROUP)):
        for label in range(2):
            (root / "folders" / split / str(label)).mkdir(parents=True)
        for start in range(0, size, SHARD):
            numbers = range(start, min(start + SHARD, size))
            contents = {n: jpegs[n % DISTINCT] + f"{split}{n}".encode() for n in numbers}
            for n, content in contents.items():
                (root / "folders" / split / str(n % 2) / f"{n}.jpg").write_bytes(content)
            images = [{"bytes": content, "path": None} for content in contents.values()]
            table = pa.table({"image": images, "label": [n % 2 for n in numbers]})
            file = root / "parquet" / f"{split}-{start // SHARD:05d}.parquet"
            pq.write_table(table, file, row_group_size=ROW_GROUP)


def files_in(*folders):
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def forget(paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(source, data, cache, out, workers, steps):
    os.sync()  # What is not yet on the disk cannot be forgotten.
    forget(files_in(data, cache))
    settings = SETTINGS | {"data": data, "out": out, "workers": workers}
    ready, seconds, memory = in_process(
        TRAIN, source, cache, [WARM_STEPS, WARM_STEPS + steps, settings]
    )
    return ready, steps * BATCH / seconds, memory / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=24_000)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    root = options.folder.absolute()
    if not (done := root / f"{options.count}.done").exists():
        write_data(root, options.count)
        done.touch()
        time.sleep(3)  # Nothing is kept of files that have only just been written.
    with sources() as (scratch, versions):
        for workers in WORKERS:
            speeds = []
            for layout, name in (
                ("folders", "foveal"),
                ("parquet", "foveal"),
                ("parquet", BASELINE),
            ):
                cache, out = scratch / f"cache-{name}", scratch / f"{layout}-{name}-{workers}"
                steps = options.steps // 2 if name == BASELINE else options.steps
                ready, speed, memory = measure(
                    versions[name], root / layout, cache, out, workers, steps
                )
                speeds.append(speed)
                print(
                    f"workers {workers}, {layout}, {name}: {speed:.0f} images/s "
                    f"({speed / speeds[0]:.2f} of folders), {memory:,.0f} MB in all processes, "
                    f"step {WARM_STEPS} after {ready:.1f} s",
                    flush=True,
                )
        index, data = (
            sum(path.stat().st_size for path in files_in(folder))
            for folder in (scratch / "cache-foveal" / "parquet", root / "parquet")
        )
        print(f"The index takes {index / 1e6:,.0f} MB, {index / data:.1%} of the Parquet files.")
