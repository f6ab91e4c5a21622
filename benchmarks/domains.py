"""The defaults and a budget on data from several domains, against a fixed rule and fastai.

    python benchmarks/domains.py FOLDER...                 # each with a train and a val split
    python benchmarks/domains.py FOLDER... --budget 10

Each run is a process of its own, timed from start to end, with its weights already downloaded
and an empty token store. Needs git.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
# The last commit that chose the model from the images' size alone.
FIXED_RULE = "1341138"


def timed(*arguments, **environment):
    started, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def train(folder, source, *flags):
    """The score, the seconds, and the search's record if there was one."""
    with tempfile.TemporaryDirectory() as scratch:
        out, places = Path(scratch, "run"), {"PYTHONPATH": str(source), "FOVEAL_CACHE": scratch}
        seconds, _ = timed(
            "-m", "foveal", "train", "--data", folder, "--out", out, *flags, **places
        )
        metrics = json.loads((out / "summary.json").read_text())["metrics"]
        record = out / "search.json"
        trials = json.loads(record.read_text())["trials"] if record.exists() else []
    return metrics.get("top1", metrics.get("mae")), seconds, trials


def cell(score, seconds):
    return f"{score:.{1 if score > 1 else 3}f} in {seconds:.0f} s"


def main():
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--budget", type=float, help="run only foveal, with these minutes")
    options, source = parser.parse_args(), HERE.parent / "src"
    larger = "facebook/dinov2-base" if options.budget else "timm/vit_small_patch14_dinov2.lvd142m"
    for repository in ("facebook/dinov2-small", larger):
        hf_hub_download(repository, "model.safetensors")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "-C", HERE.parent, "archive", FIXED_RULE, "src"])
        subprocess.run(["tar", "-xC", earlier], input=archive, check=True)
        for folder in options.folders:
            flags = ["--budget", options.budget] if options.budget else []
            score, seconds, trials = train(folder, source, *flags)
            cells = [f"foveal {cell(score, seconds)}"]
            if not options.budget:
                cells.append(f"fixed rule {cell(*train(folder, Path(earlier, 'src'))[:2])}")
                size = max([112, *(trial["fields"].get("image_size", 0) for trial in trials)])
                took, printed = timed(HERE / "fastai_peer.py", folder, seconds, size)
                cells.append(f"fastai {cell(float(printed.split()[-1]), took)}")
            tried = (
                f"{trial['name']} {cell(trial['score'], trial['seconds'])}" for trial in trials
            )
            print(f"{folder.name}: {'; '.join(cells)}\n  {'; '.join(tried)}", flush=True)


if __name__ == "__main__":
    main()
