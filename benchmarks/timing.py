"""Times pieces of work against each other, in interleaved rounds."""

import json
import os
import statistics
import time
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_SMOKE = "BENCHMARK_SMOKE" in os.environ
"""Whether to run once, at small sizes, only to show that the benchmark works."""

# As in foveal's own runs, so that fp32 means the same for the baselines.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def record(title, **figures):
    """Adds a line of JSON to the file that BENCHMARK_FIGURES names, if any."""
    if path := os.environ.get("BENCHMARK_FIGURES"):
        with Path(path).open("a") as file:
            print(json.dumps({"title": title, **figures}), file=file)


def seconds(works, rounds):
    times = {name: [] for name in works}
    for _ in range(2 if IS_SMOKE else rounds + 1):
        for name, work in works.items():
            started = time.perf_counter()
            work().item()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def compare(title, works, rounds):
    """Returns the name of the fastest baseline."""
    times = seconds(works, rounds)
    best = min((name for name in times if name != "foveal"), key=times.get)
    each = ", ".join(f"{name} {1000 * taken:.1f} ms" for name, taken in times.items())
    print(f"{title}: {each}; {times[best] / times['foveal']:.2f}x", flush=True)
    record(title, seconds=times, speedup=times[best] / times["foveal"])
    return best
