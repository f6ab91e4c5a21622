"""The server's routes."""

import asyncio
from queue import Full
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.requests import ClientDisconnect

from foveal.inference.serving import pages
from foveal.inference.serving.batcher import Batcher
from foveal.inference.serving.schema import Health, error_schemas, prediction_schema, request_schema
from foveal.inference.serving.service import Reply, Service, Upload
from foveal.inference.serving.uploads import UploadReader, busy
from foveal.version import __version__


def create_app(service: Service, batcher: Batcher[Upload, Reply]) -> FastAPI:
    # FastAPI's own pages load their scripts from other sites.
    app = FastAPI(title="foveal", version=__version__, docs_url=None, redoc_url=None)
    reader = UploadReader(service.options.max_upload_mb, service.takes_text)

    @app.post(
        "/predict",
        operation_id="predict",
        response_model=prediction_schema(service),
        response_description="The model's answer.",
        responses=error_schemas(service),
        openapi_extra=request_schema(service),
    )
    async def predict(request: Request) -> Response:
        """Gives the model's answer for one image."""
        try:
            async with reader.reading(request) as upload:
                reply = await _while_connected(request, batcher, upload)
        except Full:
            raise busy() from None
        except ClientDisconnect:
            reply = Reply.refusal(400, "The client has left.")
        except asyncio.CancelledError:  # uvicorn would print a traceback for each.
            reply = Reply.refusal(503, "The server is stopping.")
        return Response(reply.json, reply.status, media_type="application/json")

    @app.get("/health", operation_id="health", response_description="The server is ready.")
    async def health() -> Health:
        """Answers at once, also while the model is busy."""
        return Health(status="ok", task=service.predictor.spec.name, waiting=batcher.waiting)

    @app.get("/", include_in_schema=False)
    async def drop_page() -> HTMLResponse:
        return HTMLResponse(drop_html)

    @app.get("/docs", include_in_schema=False)
    async def api_page() -> HTMLResponse:
        return HTMLResponse(api_html)

    drop_html, api_html = pages.drop_page(service), pages.api_page(app.openapi())
    return app


async def _while_connected(
    request: Request, batcher: Batcher[Upload, Reply], upload: Upload
) -> Reply:
    reply = asyncio.wrap_future(batcher.submit(upload))
    # After the body, the only message that can come is that the client has left.
    leaving = asyncio.ensure_future(request.receive())
    try:
        either: list[asyncio.Future[Any]] = [reply, leaving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise ClientDisconnect
        return reply.result()
    finally:
        reply.cancel()
        leaving.cancel()
