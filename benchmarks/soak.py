"""Kills one run again and again with SIGKILL, and compares it with a run that was left alone."""

import argparse
import filecmp
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def start(out: Path, flags: list[str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "foveal", "train", "--out", str(out), *flags]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)


def saved_step(out: Path) -> int:
    return max((int(path.name[5:]) for path in out.glob("checkpoints/step-*")), default=0)


def losses(out: Path) -> list[tuple]:
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line.get("loss"), line.get("val_loss")) for line in lines]


def soak(folder: Path, kills: int, flags: list[str]) -> bool:
    flags = ["--steps", str(30 * kills), "--save-every", "3", *flags]
    killed, unbroken = folder / "killed", folder / "unbroken"
    chance, in_saves = random.Random(0), 0
    for _ in range(kills):
        before, process = saved_step(killed), start(killed, flags)
        while saved_step(killed) == before and process.poll() is None:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.1))
        if process.poll() is not None:
            sys.exit(f"The run ended with status {process.returncode} before it could be killed.")
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        in_saves += (killed / "checkpoints" / ".partial").exists()
    statuses = [start(out, flags).wait() for out in (killed, unbroken)]
    files = ["best/model.safetensors", "last/model.safetensors"]
    same_weights = filecmp.cmpfiles(killed, unbroken, files, shallow=False)[0] == files
    same_log = losses(killed) == losses(unbroken)
    print(f"{kills} kills, {in_saves} of them during a save")
    print(f"identical weights: {same_weights}; identical log: {same_log}")
    return statuses == [0, 0] and same_weights and same_log


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to foveal train.")
    parser.add_argument("--kills", type=int, default=50)
    options, train_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not soak(Path(scratch), options.kills, train_flags))
