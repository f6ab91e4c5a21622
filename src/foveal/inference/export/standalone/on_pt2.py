"""Runs a `torch.export` program."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

MODEL = Path(__file__).with_name("MODEL_FILE")


class Model:
    def __init__(self, path: str | Path = MODEL) -> None:
        """A .pt2 file can run code when it is loaded, so open only one that you trust."""
        extra = {"metadata.json": ""}
        self.module = torch.export.load(path, extra_files=extra).module()
        self.metadata: dict[str, str] = json.loads(extra["metadata.json"])

    @torch.no_grad()
    def __call__(self, image: Image.Image, **others: Any) -> dict[str, Any]:
        """The outputs by name, for one image of the input's size."""
        inputs = np.asarray(image, np.float32).transpose(2, 0, 1) / 255, *others.values()
        outputs = self.module(*(torch.from_numpy(x[None].copy()) for x in inputs))
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        names = json.loads(self.metadata["output_names"])
        return {name: batch[0].numpy() for name, batch in zip(names, outputs, strict=True)}
