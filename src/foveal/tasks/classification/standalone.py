"""Labels images."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from foveal.inference.export.standalone.common import Photo, main
from foveal.inference.export.standalone.on_onnx import Model


def predict(model: Model, path: str | Path) -> dict[str, Any]:
    classes = json.loads(model.metadata["classes"])
    logits = model(Photo(path, model).as_input())["logits"].astype(float)  # Calibrated already.
    if model.metadata["activation"] == "softmax":
        confidence = 1 / np.exp(logits - logits.max()).sum()
        return {"label": classes[logits.argmax()], "confidence": float(confidence)}
    # Each class is a yes or a no, and the answer is as confident as the least confident of them.
    chances = np.exp(-np.logaddexp(0, -logits))
    is_given = chances > json.loads(model.metadata.get("thresholds", "0.5"))
    labels = [classes[n] for n in np.argsort(-chances, kind="stable") if is_given[n]]
    confidence = np.where(is_given, chances, 1 - chances).min()
    return {"label": ";".join(labels), "confidence": float(confidence)}


if __name__ == "__main__":
    main(predict)
