"""What the OpenAPI schema says of the requests and the responses, for one model."""

from typing import Any, Literal

from pydantic import Field, create_model

from foveal.inference.responses import Response
from foveal.inference.serving.service import Preview, Service
from foveal.inference.serving.uploads import TEXT_LENGTH

_KINDS: dict[type, Any] = {bool: bool, int: float, float: float, str: str, list: list[Any]}


class Health(Response):
    status: Literal["ok"]
    """Always ok. A server whose model stops working exits."""
    task: str
    """The model's task."""
    waiting: int
    """The requests that wait for the model."""


class Error(Response):
    detail: str
    """What went wrong."""


def prediction_schema(service: Service) -> type[Response]:
    """The task's fields and the server's. The example shows those that a task does not declare."""
    example = service.example
    fields: dict[str, Any] = {
        f"column_{number}": (_KINDS.get(type(value), Any) | None, Field(alias=name))
        for number, (name, value) in enumerate((example.model_extra or {}).items())
    }
    if service.options.unfamiliar:
        about = "Whether the image is unlike the training images."
        fields["unfamiliar"] = (bool, Field(description=about))
    fields["preview"] = (Preview | None, Field(None, description="Only if it was asked for."))
    return create_model("Prediction", __base__=type(example), **fields)


def request_schema(service: Service) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "file": {"type": "string", "format": "binary", "description": "An image file."}
    }
    if service.takes_text:
        about = "What to find in the image."
        fields["text"] = {"type": "string", "maxLength": TEXT_LENGTH, "description": about}
    required, about = [*fields], "Whether to add a small picture to the answer."
    fields["preview"] = {"type": "boolean", "default": False, "description": about}
    form = {"type": "object", "properties": fields, "required": required}
    content = {"multipart/form-data": {"schema": form | {"additionalProperties": False}}}
    return {"requestBody": {"required": True, "content": content}}


def error_schemas(service: Service) -> dict[int | str, dict[str, Any]]:
    megabytes, megapixels = service.options.max_upload_mb, service.options.max_megapixels
    meanings = {
        400: "The form is malformed.",
        408: "The upload has stalled.",
        413: f"The request is above {megabytes} MB, or the image above {megapixels} megapixels.",
        415: "The request is not multipart/form-data.",
        422: "A field is missing or wrong, or the file cannot be read as an image.",
        500: "The model failed on this image.",
        503: "The server is busy, out of memory or stopping.",
    }
    return {status: {"model": Error, "description": text} for status, text in meanings.items()}
