"""Predictions as the JSON that `foveal serve` answers with."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict


class Response(BaseModel):
    """A subclass's fields and their docstrings go into the OpenAPI schema."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)


class RecordResponse(Response):
    """The columns that `foveal predict` writes."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "RecordResponse":
        return cls.model_validate(
            {
                name: value.tolist() if hasattr(value, "tolist") else value
                for name, value in record.items()
                if name not in ("path", "error")
            }
        )


def png_uri(image: Image.Image | NDArray[Any]) -> str:
    """Every pixel, as a data URI."""
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
