"""Gives the mask of what --text refers to, at the image's own size: 255 on it, and 0 elsewhere."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from foveal.inference.export.standalone.common import Photo, main
from foveal.inference.export.standalone.on_onnx import Model


@cache
def tokenizer_of(model: Model) -> Any:
    return Tokenizer.from_str(model.metadata["tokenizer"])


def bicubic(length: int, wanted: int) -> Any:
    """The matrix that resizes an axis as torch does with align_corners."""
    places, weights = np.linspace(0, length - 1, wanted), np.zeros((wanted, length), np.float32)
    for offset in (-1, 0, 1, 2):
        taps = places.astype(int) + offset
        x = np.abs(places - taps)
        share = np.where(x <= 1, (1.25 * x - 2.25) * x**2 + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
        weights[np.arange(wanted), taps.clip(0, length - 1)] += share
    return weights


def predict(model: Model, path: str | Path, text: str) -> dict[str, Any]:
    photo, words = Photo(path, model), tokenizer_of(model).encode(text)
    ids, attention = np.array([words.ids, words.attention_mask], np.int64)
    logits = model(photo.as_input(), token_ids=ids, attention_mask=attention)["logits"]
    across, down = map(bicubic, photo.input_size, photo.size)
    chances = down @ np.exp(-np.logaddexp(0, -logits)) @ across.T
    return {"text": text, "mask": Image.fromarray((chances > 0.5) * np.uint8(255))}


if __name__ == "__main__":
    main(predict, "text")
