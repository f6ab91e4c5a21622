"""Finds objects. Boxes are x0, y0, x1, y1 in the upright image's pixels, the surest first."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from foveal.inference.export.standalone.common import Photo, main
from foveal.inference.export.standalone.on_onnx import Model


def predict(model: Model, path: str | Path) -> dict[str, Any]:
    photo, classes = Photo(path, model), json.loads(model.metadata["classes"])
    found, (resized, corner) = model(photo.as_input()), photo.placement()
    corners = (found["boxes"].reshape(-1, 2, 2) + corner) * np.divide(photo.size, resized)
    corners = corners.clip(0, photo.size)
    # The model fills up its rows with boxes of no confidence.
    is_sure = found["confidences"] >= max(float(model.metadata["threshold"]), 1e-3)
    kept = is_sure & (corners[:, 1] > corners[:, 0]).all(1)
    return {
        "boxes": corners[kept].reshape(-1, 4).tolist(),
        "labels": [classes[label] for label in found["labels"][kept]],
        "confidences": found["confidences"][kept].tolist(),
    }


if __name__ == "__main__":
    main(predict)
