"""Gives the model's outputs for each image, such as its features."""

from pathlib import Path
from typing import Any

from foveal.inference.export.standalone.common import Photo, main
from foveal.inference.export.standalone.on_onnx import Model


def predict(model: Model, path: str | Path) -> dict[str, Any]:
    outputs = model(Photo(path, model).as_input())
    return {name: output.tolist() for name, output in outputs.items()}


if __name__ == "__main__":
    main(predict)
