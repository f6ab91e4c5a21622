"""A real Jupyter kernel, and what its cells show."""

import base64
import io
import os
import queue
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

import psutil
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from PIL import Image

from tests.processes import PATIENCE
from tests.support import REPOSITORY


class Shown(HTMLParser):
    """The texts and the pictures of an object's HTML, as IPython would send it."""

    def __init__(self, value):
        from IPython.core.formatters import DisplayFormatter

        super().__init__()
        self.data = value if isinstance(value, dict) else DisplayFormatter().format(value)[0]
        self.texts, self.files, self.tags = [], [], set()
        self.feed(self.data["text/html"])

    @property
    def pictures(self):
        return [Image.open(io.BytesIO(file)) for file in self.files]

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "img":
            self.files.append(base64.b64decode(dict(attrs)["src"].partition(",")[2]))

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


class OwnKernel(KernelManager):
    """This interpreter, whatever kernels the user has installed."""

    client_class = "jupyter_client.asynchronous.AsyncKernelClient"  # As nbclient needs.

    @property
    def kernel_spec(self):
        return KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
            env={
                "PYTHONPATH": os.pathsep.join([*sys.path, str(REPOSITORY)]),
                "IPYTHONDIR": str(Path(self.connection_file).parent),
                "OMP_NUM_THREADS": "1",
            },
        )


@dataclass
class Cell:
    outputs: list = field(default_factory=list)
    """As a notebook would store them: (kind, content)."""
    versions: list = field(default_factory=list)
    """Each text that the live output has had."""
    value: dict | None = None
    """What the last expression displays, by MIME type."""
    error: str | None = None

    @property
    def text(self):
        return self.versions[-1]


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, code, interrupt_at=None):
        """Interrupts once the live output holds `interrupt_at`, or once that returns true."""
        cell, request = Cell(), self._client.execute(code)
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if interrupt_at and self._is_due(interrupt_at, cell):
                interrupt_at = None
                self._manager.interrupt_kernel()
            try:
                message = self._client.get_iopub_msg(timeout=0.02)
            except queue.Empty:
                continue
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                assert interrupt_at is None, cell.versions[-1:]
                return cell
            if kind in ("display_data", "stream"):
                cell.outputs.append((kind, content))
            if kind in ("display_data", "update_display_data"):
                cell.versions.append(content["data"]["text/plain"])
            elif kind == "execute_result":
                cell.value = content["data"]
            elif kind == "error":
                cell.error = "\n".join(content["traceback"])
        raise TimeoutError(cell.versions[-1:])

    def evaluate(self, expression):
        cell = self.run(expression)
        assert cell.error is None, cell.error
        return cell.value and cell.value["text/plain"]

    def children(self):
        """Without multiprocessing's resource tracker, which lives as long as its parent."""
        family = psutil.Process(self._manager.provisioner.pid).children(recursive=True)
        alive = (each for each in family if each.status() != psutil.STATUS_ZOMBIE)
        return [each for each in alive if "resource_tracker" not in " ".join(each.cmdline())]

    @staticmethod
    def _is_due(moment, cell):
        return moment() if callable(moment) else any(moment in v for v in cell.versions[-1:])


@contextmanager
def own_kernel():
    """A manager whose kernel listens on Unix sockets only."""
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        manager = OwnKernel(transport="ipc", ip=f"{folder}/k", connection_file=f"{folder}/k.json")
        try:
            yield manager
        finally:
            if manager.has_kernel:
                manager.shutdown_kernel(now=True)


@contextmanager
def started_kernel():
    with own_kernel() as manager:
        manager.start_kernel()
        client = manager.blocking_client()
        try:
            client.start_channels()
            client.wait_for_ready(PATIENCE)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
