"""Fashion-MNIST (Zalando Research, MIT licence), cut into the parts that the experiments need."""

import gzip
import struct
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def cut(source: Path, target: Path, rows: slice) -> Path:
    """A folder of IDX files with some rows of the training set."""
    target.mkdir(exist_ok=True)
    for kind, shape in {"images-idx3": (-1, 28, 28), "labels-idx1": (-1,)}.items():
        content = gzip.decompress((source / f"train-{kind}-ubyte.gz").read_bytes())
        array = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)[rows]
        header = content[:4] + struct.pack(f">{array.ndim}I", *array.shape)
        (target / f"train-{kind}-ubyte").write_bytes(header + array.tobytes())
    return target
