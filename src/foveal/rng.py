"""Randomness is derived, never stored.

Every draw comes from a key made of the seed, a purpose and a position in the run. No key holds
a rank or a worker id, so a run does not depend on who computes what, or on being interrupted.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # Imported on use, so that data can be listed and checked without it.
    import torch

Keys: TypeAlias = NDArray[np.uint64]


def derive(seed: int, purpose: str, *counters: int) -> int:
    digest = hashlib.blake2b(f"{seed} {purpose} {counters}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def derive_each(seed: int, purpose: str, counters: NDArray[np.int64]) -> Keys:
    """One key for each counter."""
    return _splitmix(np.uint64(derive(seed, purpose)), counters.astype(np.uint64))


def uniforms(keys: Keys, purpose: str, count: int) -> NDArray[np.float64]:
    """A row of `count` numbers in [0, 1) for each key, whatever the other keys are."""
    starts = keys ^ np.uint64(derive(0, purpose))
    bits = _splitmix(starts[:, None], np.arange(count, dtype=np.uint64))
    return (bits >> np.uint64(11)) * 2.0**-53


def seed_generators(key: int, device: "torch.device | None" = None) -> None:
    """Seed the global generators, for code that takes none: dropout, timm, a user's Dataset."""
    import torch

    random.seed(key)
    np.random.seed(key % 2**32)
    # torch.manual_seed visits every backend and costs 200 times as much.
    torch.default_generator.manual_seed(key)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)
    elif device is not None and device.type == "mps":
        torch.mps.manual_seed(key)


@contextmanager
def fork_rng(device: "torch.device") -> Iterator[None]:
    """Give the global generators back as they were, or a caller's later draws would repeat."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _splitmix(start: Keys | np.uint64, counters: Keys) -> Keys:
    """Outputs of SplitMix64 (Steele, Lea and Flood, 2014), reached without stepping through it."""
    bits = start + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
