"""Derives random keys, so that no RNG state needs to be stored.

Every draw comes from a key made of the seed, a purpose and a position in the run. No key includes a
rank or a worker id, so results depend neither on those nor on interruptions.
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
    """Derive one key for each counter."""
    return _splitmix(np.uint64(derive(seed, purpose)), counters.astype(np.uint64))


def uniforms(keys: Keys, purpose: str, count: int) -> NDArray[np.float64]:
    """Draw `count` numbers in [0, 1) for each key, independently of the other keys."""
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
    """Restore the global generators on exit, so that reseeding does not affect the caller."""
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
    """Compute SplitMix64's outputs (Steele, Lea and Flood, 2014) at the given positions."""
    bits = start + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
