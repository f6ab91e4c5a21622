"""Runs every GPU test and benchmark within nine minutes, and writes one JSON file.

It downloads nothing. A part that fails or overruns its time is recorded as such, and the rest
still run. With --pretend it tries this whole path at small sizes on the tests' pretend GPU, where
the times mean nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parent.parent
SECONDS_IN_ALL = 520
SECONDS_FOR_TESTS = 240
BENCHMARKS = ("timm_loop", "operators", "step_overhead", "mae_step", "mask_head")


def run(arguments, seconds, **env):
    started = time.monotonic()
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    env |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "PYTHONPATH": path}
    # A file, because a pipe stays open for as long as any child of the process lives.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            done = subprocess.run(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | env,
                stdout=output,
                stderr=output,
                timeout=max(seconds, 1),
            )
            status = "failed" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        output.seek(0)
        lines = output.read().splitlines()
    return {"status": status, "seconds": round(time.monotonic() - started), "output": lines[-60:]}


def run_tests(scratch, seconds, pretend):
    report = scratch / "tests.xml"
    # Most of their time goes on compiling kernels, which is work for the CPU.
    processes = min(6, os.cpu_count() or 1)
    flags = ["-q", "-m", "gpu", "-n", processes, f"--junitxml={report}", "--tb=short"]
    result = run(["-m", "pytest", *flags, *["--pretend-gpu"] * pretend], seconds)
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {
        f"{case.get('classname')}.{case.get('name')}": next((each.tag for each in case), "passed")
        for case in cases
    }
    return result | {"outcomes": outcomes}


def run_benchmark(name, scratch, seconds, pretend):
    figures = scratch / f"{name}.jsonl"
    figures.touch()
    env = {"BENCHMARK_FIGURES": str(figures)} | ({"BENCHMARK_SMOKE": "1"} if pretend else {})
    result = run([*["-m", "tests.pretend_gpu"] * pretend, f"benchmarks/{name}.py"], seconds, **env)
    return result | {"figures": [json.loads(line) for line in figures.read_text().splitlines()]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--pretend", action="store_true")
    args = parser.parse_args()
    if not (args.pretend or torch.cuda.is_available()):
        sys.exit("PyTorch sees no CUDA device. Add --pretend to try the path without one.")

    deadline = time.monotonic() + SECONDS_IN_ALL
    results = {
        "device": "pretend" if args.pretend else torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "timm", "transformers")},
        "parts": {},
    }

    def keep(name, part):
        results["parts"][name] = part
        args.out.write_text(json.dumps(results, indent=2) + "\n")
        print(f"{name}: {part['status']} in {part['seconds']} s", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        keep("tests", run_tests(Path(scratch), SECONDS_FOR_TESTS, args.pretend))
        for done, name in enumerate(BENCHMARKS):
            # Each leaves the later ones a little time, whatever it does.
            seconds = deadline - time.monotonic() - 25 * (len(BENCHMARKS) - done - 1)
            keep(name, run_benchmark(name, Path(scratch), seconds, args.pretend))
    print(f"Wrote {args.out}")
    sys.exit(any(part["status"] != "passed" for part in results["parts"].values()))


if __name__ == "__main__":
    main()
