"""Gives a mask at each image's own size. A pixel's value is its class's place in "classes"."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.inference.export.standalone.common import Photo, main
from foveal.inference.export.standalone.on_onnx import Model

GRID = 32


def coarse(logits: Any, stride: int) -> Any:
    """Undoes the model's last enlargement, so that the logits are interpolated only once."""
    if stride == 1:
        return logits
    for axis in (-2, -1):
        near = np.arange(stride // 2, logits.shape[axis], stride)
        logits = 1.5 * logits.take(near, axis) - 0.5 * logits.take(near + 1, axis, mode="clip")
    return logits


def starts(length: int, tile: int, overlap: float) -> list[int]:
    last, step = max(0, math.ceil((length - tile) / GRID)), max(1, int(tile * (1 - overlap) / GRID))
    return [GRID * int(place + 0.5) for place in np.linspace(0, last, 1 + math.ceil(last / step))]


def blended(model: Model, image: Image.Image, tile: tuple[int, int], overlap: float) -> Any:
    """The mean of the tiles' logits. Each fades towards its edges, so that no seam shows."""
    stride, classes = int(model.metadata["stride"]), len(json.loads(model.metadata["classes"]))
    lefts, tops = starts(image.width, tile[0], overlap), starts(image.height, tile[1], overlap)
    width, height = tile[0] // stride, tile[1] // stride
    fade = np.outer(*(np.minimum(np.arange(n), np.arange(n)[::-1]) + 0.5 for n in (height, width)))
    weights = np.zeros((tops[-1] // stride + height, lefts[-1] // stride + width), np.float32)
    total = np.zeros((classes, *weights.shape), np.float32)
    for top in tops:
        for left in lefts:
            logits = model(image.crop((left, top, left + tile[0], top + tile[1])))["logits"]
            y, x = top // stride, left // stride
            total[:, y : y + height, x : x + width] += coarse(logits, stride) * fade
            weights[y : y + height, x : x + width] += fade
    return total / weights


def stretched(rows: Any, extent: float, wanted: int) -> Any:
    """Interpolates the first `extent` rows to `wanted`. The rest are padding."""
    last = math.ceil(extent) - 1
    places = ((np.arange(wanted) + 0.5) * extent / wanted - 0.5).clip(0, last)
    before, share = places.astype(int), (places % 1).astype(np.float32)[:, None]
    return rows[before] * (1 - share) + rows[np.minimum(before + 1, last)] * share


def predict(model: Model, path: str | Path) -> dict[str, Any]:
    photo, tiles = Photo(path, model), json.loads(model.metadata.get("tiles", "{}"))
    (width, height), seen, stride = photo.size, photo.input_size, int(model.metadata["stride"])
    if "tiles" in model.metadata:
        side = tiles.get("shorter_side")
        scale = side / min(width, height) if side else tiles.get("scale", 1)
        seen = max(1, round(width * scale)), max(1, round(height * scale))
    logits = blended(model, photo.resized(seen), photo.input_size, tiles.get("overlap", 0))
    classes, best = np.zeros((height, width), np.uint8), np.float32(-np.inf)
    for number, own in enumerate(logits):  # One class at a time, as the image may be large.
        own = stretched(stretched(own.T, seen[0] / stride, width).T, seen[1] / stride, height)
        classes[own > best], best = number, np.maximum(own, best)
    mask = Image.fromarray(classes)
    mask.putpalette([value for colour in json.loads(model.metadata["palette"]) for value in colour])
    return {"mask": mask, "classes": json.loads(model.metadata["classes"])}


if __name__ == "__main__":
    main(predict)
