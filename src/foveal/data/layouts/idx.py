"""MNIST-style IDX files, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from foveal.data.images.decode import Pixels
from foveal.data.layouts.shards import Shards
from foveal.data.limits import ARRAY_BYTES, require_size
from foveal.data.problems import Problems
from foveal.data.samples import LabelledSamples
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.stores.arrays import ImageArray
from foveal.data.survey.survey import Survey
from foveal.errors import InputError

_NAME = re.compile(r"(?P<split>.+)-(?P<kind>images|labels)[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def find_idx(survey: Survey) -> dict[Path, Shards]:
    sets: dict[Path, Shards] = {}
    for path, _ in () if survey.is_file else survey.files(("-ubyte", "-ubyte.gz")):
        if match := _NAME.fullmatch(path.name):
            prefix = match["split"].lower().rpartition("-")[2]
            split = {**SPLIT_NAMES, "t10k": "test"}.get(prefix, "train")
            sets.setdefault(path.parent, {}).setdefault(split, []).append(path)
    return sets


def read_idx(
    labelled: bool, split: str, files: list[Path], _: Problems
) -> dict[str, LabelledSamples]:
    matches = {path: match for path in files if (match := _NAME.fullmatch(path.name))}
    if len({match["split"].lower() for match in matches.values()}) > 1:
        folder = files[0].parent
        raise InputError(f"{folder} holds several sets of IDX files; give each its own folder.")
    return {split: _read_pair({m["kind"].lower(): path for path, m in matches.items()}, labelled)}


def _read_pair(pair: dict[str, Path], labelled: bool) -> LabelledSamples:
    for kind in ("images", "labels") if labelled else ("images",):
        if kind not in pair:
            raise InputError(f"{next(iter(pair.values()))} has no {kind} file beside it.")
    images = ImageArray.of(str(pair["images"]), _read_array(pair["images"], 3))
    if not labelled:
        return LabelledSamples.unlabelled(images)
    labels = _read_array(pair["labels"], 1)
    if len(images) != len(labels):
        raise InputError(
            f"{pair['images']} holds {len(images):,} images, but {pair['labels'].name} holds "
            f"{len(labels):,} labels."
        )
    return LabelledSamples.named(images, [str(n) for n in labels])


def _read_array(path: Path, dimensions: int) -> Pixels:
    try:
        with path.open("rb") as file:
            # By content: browsers unpack a download and keep its name.
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            stream = gzip.GzipFile(fileobj=file) if is_packed else file
            magic, sides = stream.read(4), stream.read(4 * dimensions)
            if len(sides) < 4 * dimensions or magic != _UNSIGNED_BYTES + bytes([dimensions]):
                raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
            shape = struct.unpack(f">{dimensions}I", sides)
            require_size(path, ARRAY_BYTES, math.prod(shape))
            content = stream.read(math.prod(shape) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Download it again.") from error
    if len(content) != math.prod(shape) or 0 in shape:
        held = "more" if len(content) > math.prod(shape) else len(content)
        raise InputError(
            f"{path} should have the shape {shape} but holds {held} values. Download it again."
        )
    return np.frombuffer(content, np.uint8).reshape(shape)
