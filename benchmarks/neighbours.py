"""The time and the peak memory of the audit's neighbour search, on embeddings of its width.

    python benchmarks/neighbours.py

Each row has a noisy twin, which should be its nearest neighbour. The baseline is an exact search,
timed on a few of the rows.
"""

import resource
import time

import numpy as np

from foveal.audit.neighbours import nearest_neighbours

ROWS, WIDTH, FACTORS, PART, EXACT = 100_000, 3072, 200, 1000, 1000

if __name__ == "__main__":
    rng, embeddings = np.random.default_rng(0), np.empty((ROWS, WIDTH), np.float16)
    mixing = rng.standard_normal((FACTORS, WIDTH), np.float32) / np.sqrt(FACTORS)
    for start in range(0, ROWS, PART):
        twins = (rng.standard_normal((PART // 2, FACTORS), np.float32) @ mixing).repeat(2, 0)
        embeddings[start : start + PART] = twins + rng.standard_normal(twins.shape, np.float32)
    started, neighbours = time.perf_counter(), nearest_neighbours(embeddings, 5)
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    found = (neighbours[:, 0] == np.arange(ROWS) ^ 1).mean()
    print(f"{ROWS:,} rows: {seconds:.0f} s, {peak / 2**10:,.0f} MB, {found:.1%} of the twins found")
    started, queries = time.perf_counter(), embeddings[:EXACT].astype(np.float32)
    for part in np.split(embeddings, ROWS // PART):
        (queries @ part.astype(np.float32).T).argmax(1)
    print(f"an exact search would take {(time.perf_counter() - started) * ROWS / EXACT:.0f} s")
