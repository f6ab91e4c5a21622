"""Detection's defaults, or a budget, against fine-tuning DETR for the same time.

    python benchmarks/boxes.py FOLDER [--budget MINUTES]

Each run is a process of its own, timed from start to end, with its weights already downloaded and
an empty token store. DETR starts from its COCO weights, and trains with its own loss.
"""

import argparse
import json
import tempfile
from pathlib import Path

from domains import timed
from huggingface_hub import hf_hub_download

DETR = "facebook/detr-resnet-50"


def train(folder, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        command = ("-m", "foveal", "train", "--data", folder, "--out", run, *flags)
        seconds, _ = timed(*command, FOVEAL_CACHE=scratch)
        scores = json.loads((run / "summary.json").read_text())["metrics"]
    return f"mAP {scores['map']:.1f}, {scores['map50']:.1f} at 0.5, in {seconds:.0f} s", seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget", type=float)
    options = parser.parse_args()
    for repository in ("facebook/dinov2-small", DETR):
        hf_hub_download(repository, "model.safetensors")
    result, seconds = train(options.folder, *["--budget", options.budget] * bool(options.budget))
    print(f"{options.folder.name}: foveal {result}", flush=True)
    minutes = options.budget or seconds / 60
    print(f"  DETR {train(options.folder, '--model', f'hf:{DETR}', '--budget', minutes)[0]}")
