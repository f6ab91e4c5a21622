"""A ResNet-18 that is distilled for ten minutes, against one that is fine-tuned for as long.

    python benchmarks/students.py FOLDER...     # each with a train and a val split

Each command is a process of its own, timed from start to end. The teacher is foveal's default
model for the data. The student is then quantised. A budget leaves a margin, so --steps can let the
baseline fill the whole time.
"""

import argparse
import json
import tempfile
from pathlib import Path

from domains import cell, timed
from huggingface_hub import hf_hub_download


def run(out, *arguments):
    seconds, table = timed("-m", "foveal", *arguments, "--out", out)
    summary = json.loads((out / "summary.json").read_text())
    scores = cell(summary["metrics"]["top1"], seconds)
    print(f"{out.name}: {scores}, {summary['steps']:,} steps\n{table}", flush=True)
    return out


def compare(data, runs, minutes, steps):
    small = ("--model", "resnet18", "--budget", minutes)
    teacher = run(runs / "teacher", "train", "--data", data)
    student = run(runs / "distilled", "distill", teacher, *small)
    length = ("--steps", steps, "--eval-every", steps // 2) if steps else small[2:]
    run(runs / "fine-tuned", "train", "--data", data, *small[:2], *length)
    file = runs / "student.onnx"
    print(timed("-m", "foveal", "export", student, "--quantize", "int8", "--out", file)[1])
    print(f"int8: {file.stat().st_size:,} bytes", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--budget", type=float, default=10, help="minutes for each ResNet")
    parser.add_argument("--steps", type=int, help="for the baseline, in place of the budget")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    options = parser.parse_args()
    for repository in ("facebook/dinov2-small", "timm/resnet18.a1_in1k"):
        hf_hub_download(repository, "model.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in options.folders:
            print(folder.name, flush=True)
            runs = (options.out or Path(scratch)) / folder.name
            compare(folder, runs, options.budget, options.steps)
