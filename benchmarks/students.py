"""A ResNet-18 that is distilled for ten minutes, against one that is fine-tuned for as long.

    python benchmarks/students.py FOLDER...     # each with a train and a val split

Each command is a process of its own, timed from start to end. The teacher is foveal's default
model for the data. A second baseline has the student's own size, batch and learning rate, and so
lacks only the teacher. The student is then quantised.
"""

import argparse
import json
import tempfile
import tomllib
from pathlib import Path

from domains import cell, timed
from huggingface_hub import hf_hub_download

SHARED = ("image-size", "fit", "crop-ratio", "batch-size", "lr")


def run(out, *arguments):
    seconds, table = timed("-m", "foveal", *arguments, "--out", out)
    summary = json.loads((out / "summary.json").read_text())
    scores = cell(summary["metrics"]["top1"], seconds)
    print(f"{out.name}: {scores}, {summary['steps']:,} steps\n{table}", flush=True)
    return out


def compare(data, runs, minutes, alike):
    small = ("--model", "resnet18", "--budget", minutes)
    teacher = run(runs / "teacher", "train", "--data", data)
    student = run(runs / "distilled", "distill", teacher, *small)
    run(runs / "fine-tuned", "train", "--data", data, *small)
    file = runs / "student.onnx"
    print(timed("-m", "foveal", "export", student, "--quantize", "int8", "--out", file)[1])
    print(f"int8: {file.stat().st_size:,} bytes", flush=True)
    if alike:
        recipe = tomllib.loads((student / "recipe.toml").read_text())
        same = [word for name in SHARED for word in (f"--{name}", recipe[name.replace("-", "_")])]
        run(runs / "fine-tuned-alike", "train", "--data", data, *small, *same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--budget", type=float, default=10, help="minutes for each ResNet")
    parser.add_argument("--alike", action="store_true", help="add the second baseline")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    options = parser.parse_args()
    for repository in ("facebook/dinov2-small", "timm/resnet18.a1_in1k"):
        hf_hub_download(repository, "model.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in options.folders:
            print(folder.name, flush=True)
            runs = (options.out or Path(scratch)) / folder.name
            compare(folder, runs, options.budget, options.alike)
