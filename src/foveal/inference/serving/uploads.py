"""Reads a request's form within limits, and refuses what needs no model to be refused."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from foveal.data.images.decode import UnknownFormat, UnreadableImage, opening
from foveal.data.images.dicom import is_dicom
from foveal.data.images.tiff import TiffHeader
from foveal.inference.serving.service import NAME, Upload, refusal_for

TEXT_LENGTH = 1000
_STALL_SECONDS = 30
_UPLOADS_IN_MEMORY = 16
"""All bodies together may hold as much as so many of the largest."""
_HOW = "as in: curl -F file=@photo.jpg"

# It logs what it then raises, which without a handler would be printed for each bad request.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # Never moves to a file.


def busy() -> HTTPException:
    return HTTPException(503, "The server is busy. Try again shortly.", {"Retry-After": "1"})


class UploadReader:
    """Only the event loop's thread uses it."""

    def __init__(self, most_megabytes: int, takes_text: bool) -> None:
        self._most_megabytes, self._most_bytes = most_megabytes, most_megabytes * 10**6
        self._fields = ("file", *["text"] * takes_text, "preview")
        self._held: dict[int, int] = {}
        self._room = _UPLOADS_IN_MEMORY * self._most_bytes

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[Upload]:
        """The body counts against the limit on memory until the block ends."""
        self._held[id(request)] = 0
        try:
            form = await self._form(request)
            try:
                upload = await self._upload(form)
            finally:
                await form.close()
            await asyncio.to_thread(_check_header, upload.content)
            yield upload
        finally:
            self._room += self._held.pop(id(request))

    async def _form(self, request: Request) -> FormData:
        self._require_size(int(request.headers.get("content-length", 0)))
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "multipart/form-data":
            raise HTTPException(415, f"Send the image as multipart/form-data, {_HOW}")
        try:
            async with aclosing(self._body(request)) as body:
                parser = _InMemoryParser(request.headers, body, max_files=8, max_fields=8)
                return await parser.parse()
        except (MultiPartException, FormParserError) as error:
            raise HTTPException(400, f"The form cannot be read: {error}") from None

    async def _body(self, request: Request) -> AsyncGenerator[bytes]:
        """Counts what arrives, as a chunked request does not announce its size."""
        async with aclosing(request.stream()) as chunks:
            while True:
                try:
                    async with asyncio.timeout(_STALL_SECONDS):
                        chunk = await anext(chunks)
                except StopAsyncIteration:
                    return
                except TimeoutError:
                    detail = f"The upload has stalled for {_STALL_SECONDS} seconds."
                    raise HTTPException(408, detail, {"Connection": "close"}) from None
                self._held[id(request)] += len(chunk)
                self._room -= len(chunk)
                self._require_size(self._held[id(request)])
                if self._room < 0:
                    raise busy()
                yield chunk

    def _require_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise HTTPException(413, f"The upload is above the limit of {self._most_megabytes} MB.")

    async def _upload(self, form: FormData) -> Upload:
        for name in form:
            if name not in self._fields:
                known = ", ".join(self._fields)
                raise _invalid(f"There is no field {name[:40]!r}. This model takes: {known}.")
            if len(form.getlist(name)) > 1:
                raise _invalid(f"'{name}' is given twice. Send a request for each.")
        file, text, preview = form.get("file"), form.get("text", ""), form.get("preview", "false")
        if file is None:
            raise _invalid(f"The field 'file' is missing or cut short. Send it {_HOW}")
        if not isinstance(file, UploadFile):
            raise _invalid(f"'file' takes the file itself, never a path or an address, {_HOW}")
        if not isinstance(preview, str) or preview.lower() not in ("true", "false", "1", "0"):
            raise _invalid("'preview' takes true or false.")
        if "text" in self._fields and not (isinstance(text, str) and text.strip()):
            raise _invalid("Say what to find in the field 'text', as in 'the man in red'.")
        assert isinstance(text, str)
        if len(text) > TEXT_LENGTH:
            raise _invalid(f"'text' is above the limit of {TEXT_LENGTH:,} characters.")
        return Upload(await file.read(), text or None, preview.lower() in ("true", "1"))


def _invalid(detail: str) -> HTTPException:
    return HTTPException(422, detail)


def _check_header(content: bytes) -> None:
    """So that most bad files need not wait their turn. Decoding them finds the others."""
    if is_dicom(content):
        return
    try:
        with opening(NAME, content):
            pass
    except UnreadableImage as error:
        if not (isinstance(error, UnknownFormat) and TiffHeader.read(content)):
            raise HTTPException(*refusal_for(error.reason)) from None
