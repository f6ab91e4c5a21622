"""Runs the README's commands as written, in a fresh environment outside the checkout.

    python -m tests.readme_commands wheel|git

It installs foveal as the README says, and downloads the default models. `make` needs the checkout,
so those lines are left out.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import venv
from pathlib import Path

import httpx
from markdown_it import MarkdownIt

from tests.models.mock_hub import WRITER, Hub

REPOSITORY = Path(__file__).parent.parent.resolve()
README = (REPOSITORY / "README.md").read_text(encoding="utf-8")


def commands():
    for block in MarkdownIt().enable("table").parse(README):
        if block.info == "python":
            yield ["python", "-c", block.content]
        elif block.info == "sh":
            lines = (shlex.split(line, comments=True) for line in block.content.splitlines())
            yield from (words for words in lines if words[0] != "make")
        for span in block.children or ():
            if span.type == "code_inline" and span.content.startswith("foveal "):
                yield shlex.split(span.content)


def install(kind, folder):
    venv.create(folder / "env", with_pip=True)
    pip = [folder / "env/bin/pip", "--quiet"]
    # Older versions of pip refuse a git URL without a host.
    source = "git+" + REPOSITORY.as_uri().replace("://", "://localhost", 1)
    if kind == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, REPOSITORY], check=True)
        source = next(folder.glob("*.whl")).as_uri()
    extras = re.search(r'pip install "\.(\[.*?\])"', README)[1]
    subprocess.run([*pip, "install", f"foveal{extras} @ {source}"], check=True)


def serve(words, options):
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            addresses = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            image = next(options["cwd"].rglob("photos/**/*.png")).read_bytes()
            url = next(filter(None, addresses))[0]
            answer = httpx.post(f"{url}/predict", files={"file": image}, trust_env=False)
            print(answer.raise_for_status().json())
        finally:
            server.send_signal(signal.SIGINT)


def push(words, options):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        mock = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITER, "HF_HUB_DISABLE_XET": "1"}
        mock["HF_HOME"] = str(options["cwd"] / "hub")
        subprocess.run(words, check=True, **options | {"env": options["env"] | mock})
        hub.shutdown()
    assert "model.safetensors" in hub.files(words[-1])


def run(words, options):
    subprocess.run(words, check=True, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["wheel", "git"])
    kind = parser.parse_args().kind
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as scratch:
        install(kind, folder := Path(scratch))
        (work := folder / "work").mkdir()
        path = f"{folder / 'env/bin'}{os.pathsep}{os.defpath}"
        options = {"cwd": work, "env": os.environ | {"PATH": path, "FOVEAL_CACHE": scratch}}
        for words in commands():
            print(f"\n$ {shlex.join(words)}")
            started = time.perf_counter()
            {"serve": serve, "push": push}.get(words[1], run)(words, options)
            print(f"[{time.perf_counter() - started:.0f} s]")
    print(f"Every command ran, installed from {kind}.")
