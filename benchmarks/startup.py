"""The seconds from the imports to the first step, on a million samples in each layout. Needs git.

python benchmarks/startup.py FOLDER      # FOLDER keeps the data, 10 GB, for the next time
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from many_samples import LAYOUTS, write_layouts

REPOSITORY = Path(__file__).parent.parent
# The last commit that kept no reading and no tar index.
BASELINE = "4e4fa56"
START = """
import json, os, sys, time
import foveal.training.train, foveal.tasks.classification.build, timm, torch._dynamo
from foveal import Hook

class FirstStep(Hook):
    def on_step(self, progress):
        self.seconds = time.perf_counter() - began, time.process_time() - busy
        progress.stop()

hook, began, busy = FirstStep(), time.perf_counter(), time.process_time()
foveal.train(hooks=[hook], **json.loads(sys.argv[1]))
print(json.dumps(hook.seconds))
"""
SETTINGS = {"model": "resnet10t", "weights": "none", "image_size": 96, "batch_size": 16}
SETTINGS |= {"epochs": 1, "workers": 0, "device": "cpu", "precision": "fp32"}


@contextmanager
def sources():
    """Yields a scratch folder, and the source folders of this checkout and of the baseline."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["git", "-C", REPOSITORY, "archive", BASELINE, "src"]
        subprocess.run(["tar", "-xC", scratch], input=subprocess.check_output(command), check=True)
        yield Path(scratch), {"foveal": REPOSITORY / "src", BASELINE: Path(scratch, "src")}


def in_process(script, source, cache, settings):
    """The JSON that the script prints last."""
    env = os.environ | {"PYTHONPATH": str(source), "FOVEAL_CACHE": str(cache)}
    command = [sys.executable, "-c", script, json.dumps(settings, default=str)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def starts(source, data, own, kinds):
    """A first start, a second one into a new run folder, and the resuming of that."""
    for kind in kinds:
        settings = SETTINGS | {"data": data, "out": own / ("a" if kind == "first" else "b")}
        seconds, busy = in_process(START, source, own / "cache", settings)
        yield f"{kind} {seconds:.1f} s (CPU {busy:.1f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--val", nargs="+", choices=("given", "cut"), default=["given"])
    parser.add_argument(
        "--baseline",
        nargs="*",
        choices=LAYOUTS,
        default=LAYOUTS,
        help="the layouts on which to run the older commit too; none to skip it",
    )
    options = parser.parse_args()
    write_layouts(options.folder, options.count)
    time.sleep(3)  # Nothing is kept of files that have only just been written.
    with sources() as (scratch, versions):
        for layout in options.layouts:
            for val in options.val:
                data = options.folder.absolute() / layout / ("train" if val == "cut" else "")
                for name in [*versions][: 1 + (layout in options.baseline)]:
                    kinds = ("first", "second", "resume")[: 2 if name == BASELINE else 3]
                    found = starts(versions[name], data, scratch / f"{layout}-{val}-{name}", kinds)
                    print(f"{layout}, validation {val}, {name}: {', '.join(found)}", flush=True)
