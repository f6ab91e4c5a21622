"""A real server on loopback, and a task whose predictor a test can hold up or break."""

import io
import logging
import re
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

import httpx
import numpy as np
import torch
from PIL import Image

from examples import keypoints
from tests import processes

CRASHES, FILLS_MEMORY, KILLS = 13, 17, 19
"""The widths of images on which `Rigged` raises."""


class Rigged(keypoints.PointPredictor):
    """Notes the widths of each batch's images in "batches", and waits while "hold" exists."""

    is_dead = False

    def predict(self, inputs):
        widths = [self._width(inputs.images, index) for index in range(len(inputs.images))]
        with Path("batches").open("a") as file:
            print(*widths, file=file)
        while Path("hold").exists():
            time.sleep(0.005)
        if CRASHES in widths:
            logging.getLogger("foveal.rigged").warning("Said for each batch.")
        self.is_dead |= KILLS in widths
        if self.is_dead or CRASHES in widths:
            raise RuntimeError("a secret fault")
        if FILLS_MEMORY in widths or (Path("small").exists() and len(widths) > 2):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().predict(inputs)

    def _width(self, images, index):
        try:
            return images.open(index).width
        except ValueError:
            return 0


RIGGED = replace(keypoints.SPEC, predictor=Rigged)


class Served(NamedTuple):
    process: Any
    client: httpx.Client
    url: str

    def post(self, content, name="a.png", **fields):
        return self.client.post("/predict", files={"file": (name, content)}, data=fields)

    def until_waiting(self, count):
        processes.wait_until(lambda: self.client.get("/health").json()["waiting"] == count)


@contextmanager
def serving(*arguments, launcher=processes.FOVEAL):
    with processes.started(*launcher, "serve", *arguments, "--port", 0) as process:
        lines = []
        while not (found := re.search(r"http://\S+", "".join(lines))):
            lines.append(process.stderr.readline())
            assert lines[-1], "".join(lines)
        with httpx.Client(base_url=found[0], timeout=processes.PATIENCE, trust_env=False) as client:
            yield Served(process, client, found[0])


def encoded(width=24, height=20, kind="PNG", **options):
    pixels = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels_of(uri):
    assert uri.startswith("data:image/")
    with urlopen(uri) as file:
        return np.asarray(Image.open(file))


@contextmanager
def page_of(browser, url, **options):
    """Fails if the page logs an error of its own, or asks another server for anything."""
    page, faults = browser.new_page(**options), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda note: "Failed to load" in note.text or faults.append(note.text))
    page.on("request", lambda each: each.url.startswith((url, "data:")) or faults.append(each.url))
    page.goto(url)
    yield page
    assert not faults
    page.close()
