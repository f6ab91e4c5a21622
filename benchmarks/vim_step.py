"""A Vim-Tiny step against its matrix products alone, and against the same step unfused.

The step is that of operators.py. The products are recorded from the unfused step, so they are
exactly the model's: each linear layer's forward and both backward products, and the two of the
patch embedding. Each is timed in the fastest of its memory layouts, into memory that is already
there, and products of one shape share their operands. On the CPU the step's scans are timed
alone too, likewise on one set of operands.
"""

import argparse
import itertools
import time
from collections import Counter
from functools import partial

import torch
from operators import BATCH, VIM, model_step, peak_megabytes
from timing import DEVICE, record, seconds

from foveal.ops.fusion import fused_kernels
from foveal.ops.mixer import Direction, scan


def shapes_of_products(step):
    """Counts (rows, inner, columns)."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        step()
    patches, pixels, width = BATCH * 14 * 14, 3 * 16 * 16, 192
    shapes = Counter([(patches, pixels, width), (width, patches, pixels)])
    for event in profile.events():
        if event.name in ("aten::mm", "aten::addmm"):
            left, right = [shape for shape in event.input_shapes if len(shape) == 2][-2:]
            shapes[*left, right[1]] += 1
    return shapes


def fastest_product(rows, inner, columns):
    def layouts(*shape):
        return torch.randn(shape, device=DEVICE), torch.randn(shape[::-1], device=DEVICE).T

    def product(left, right, out):
        return torch.mm(left, right, out=out)

    choices = itertools.product(
        layouts(rows, inner), layouts(inner, columns), layouts(rows, columns)
    )
    works = [partial(product, *choice) for choice in choices]
    times = seconds({work: lambda work=work: work()[0, 0] for work in works}, 7)
    return min(times, key=times.get)


def products_alone(step):
    products = [(fastest_product(*shape), n) for shape, n in shapes_of_products(step).items()]

    def work():
        for product, count in products:
            for _ in range(count):
                result = product()
        return result[0, 0]

    return work


def scans_alone():
    channels, states, rank, length = 384, 16, 12, 197
    u, projected = torch.randn(BATCH, length, channels), torch.randn(44, BATCH * length)
    A_log, ones = torch.arange(1.0, states + 1).log().repeat(channels, 1), torch.ones(channels)
    own = Direction(None, None, None, torch.randn(channels, rank) / rank, -ones, A_log, ones)

    def work():
        for reverse in (False, True) * VIM.get("depth", 24):
            y, kept = scan.forward(u, projected, own, reverse)
            du, *_ = scan.backward(u, projected, own, reverse, kept, y)
        return du[0, 0, 0]

    return work


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    if arguments.cpu_time:
        time.perf_counter = time.process_time
    step = model_step("vim_tiny", **VIM)
    unfused = partial(step, partial(fused_kernels, False))
    works = {"products": products_alone(unfused), "fused": step, "unfused": unfused}
    if DEVICE == "cpu":
        works["scans"] = scans_alone()
    times = seconds(works, arguments.rounds)
    title = f"Vim-Tiny step, batch {BATCH} at 224, {torch.get_num_threads()} threads"
    print(title)
    for name, taken in times.items():
        print(f"  {name}: {1000 * taken:.0f} ms, {taken / times['products']:.2f}x the products")
    peaks = {name: peak_megabytes(works[name]) for name in ("fused", "unfused")}
    print("  peak memory:", ", ".join(f"{name} {peak:.0f} MB" for name, peak in peaks.items()))
    record(title, seconds=times, peak_megabytes=peaks)
