"""Gives each image's numbers, in the units of the training data."""

import json
from pathlib import Path
from typing import Any

from foveal.inference.export.standalone.common import Photo, main
from foveal.inference.export.standalone.on_onnx import Model


def predict(model: Model, path: str | Path) -> dict[str, Any]:
    values = model(Photo(path, model).as_input())["values"].tolist()
    return {"values": dict(zip(json.loads(model.metadata["targets"]), values, strict=True))}


if __name__ == "__main__":
    main(predict)
