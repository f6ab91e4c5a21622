"""Segmentation's defaults against a U-Net that is given twice their time.

    python benchmarks/masks.py FOLDER [--segmentation.ignore VALUE...]

foveal is a process of its own, timed from start to end, with its weights already downloaded and
an empty token store.
"""

import json
import sys
import tempfile
from pathlib import Path

from domains import HERE, cell, timed
from huggingface_hub import hf_hub_download

if __name__ == "__main__":
    folder, *flags = sys.argv[1:]
    hf_hub_download("facebook/dinov2-small", "model.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        command = ("-m", "foveal", "train", "--data", folder, "--out", run, *flags)
        seconds, _ = timed(*command, FOVEAL_CACHE=scratch)
        score = json.loads((run / "summary.json").read_text())["metrics"]["miou"]
        print(f"{Path(folder).name}: foveal {cell(score, seconds)}", flush=True)
        _, printed = timed(HERE / "unet_peer.py", run, 2 * seconds)
        print(f"  U-Net {cell(float(printed.split()[-1]), 2 * seconds)}")
