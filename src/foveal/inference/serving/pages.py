"""The page to drop images on, and the page of the OpenAPI schema. Neither fetches anything."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foveal.inference.serving.service import Service
from foveal.inference.serving.uploads import TEXT_LENGTH
from foveal.reporting.page import render


def drop_page(service: Service) -> str:
    script = Path(__file__).with_name("page.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return render(
        "serve.html",
        (),
        title=service.predictor.spec.title.capitalize(),
        script=script,
        digest=digest,
        text_length=TEXT_LENGTH if service.takes_text else None,
        options=service.options,
    )


def api_page(openapi: Mapping[str, Any]) -> str:
    return render("api.html", (), title="API", openapi=openapi, type_of=_type_of)


def _type_of(schema: Mapping[str, Any]) -> str:
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if "anyOf" in schema:
        return " or ".join(map(_type_of, schema["anyOf"]))
    if "prefixItems" in schema:
        return f"[{', '.join(map(_type_of, schema['prefixItems']))}]"
    if schema.get("items"):
        return f"list of {_type_of(schema['items'])}"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"{_type_of(values)} by name"
    return "file" if schema.get("format") == "binary" else str(schema.get("type", "any"))
