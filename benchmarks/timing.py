"""Times pieces of work against each other, in interleaved rounds."""

import statistics
import time

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(works, rounds):
    times = {name: [] for name in works}
    for _ in range(rounds + 1):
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
    return best
