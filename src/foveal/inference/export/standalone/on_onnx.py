"""Runs an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

MODEL = Path(__file__).with_name("MODEL_FILE")


class Model:
    def __init__(self, path: str | Path = MODEL) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map

    def __call__(self, image: Image.Image, **others: Any) -> dict[str, Any]:
        """The outputs by name, for one image of the input's size."""
        inputs = {"image": np.asarray(image, np.float32).transpose(2, 0, 1) / 255, **others}
        outputs = self.session.run(None, {name: x[None] for name, x in inputs.items()})
        names = [each.name for each in self.session.get_outputs()]
        return {name: batch[0] for name, batch in zip(names, outputs, strict=True)}
