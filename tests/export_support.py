import json
import subprocess
import sys
from pathlib import Path

from PIL import ExifTags, Image

from foveal.inference import latency
from tests.detection_support import scene

_RUN_WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_script(script, *arguments):
    """Its lines of JSON, from a process that can import little but the script's own runtime."""
    other = "onnxruntime" if script.stem.endswith("pt2") else "torch"
    blocked = f"foveal timm torchvision transformers scipy onnx {other}"
    command = [sys.executable, "-c", _RUN_WITHOUT, blocked, script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [*map(json.loads, done.stdout.splitlines())]


def awkward_images():
    """A red and a blue box on grey: turned by EXIF, far too large, transparent, in other modes."""
    image, exif = Image.fromarray(scene(0, (83, 53))[0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored, faded = image.transpose(Image.Transpose.ROTATE_90), image.copy()
    faded.putalpha(Image.linear_gradient("L").resize(image.size))
    Path("awkward").mkdir()
    image.save("awkward/0-plain.png")
    stored.resize((301, 467)).save("awkward/1-large.jpg", exif=exif)
    faded.save("awkward/2-faded.png")
    stored.save("awkward/3-turned.png", exif=exif)
    stored.save("awkward/4-turned.tif", exif=exif)
    stored.convert("L").save("awkward/5-grey.jpg")
    image.convert("CMYK").save("awkward/6-cmyk.jpg")
    image.convert("P").save("awkward/7-palette.gif", transparency=0)
    image.resize((9, 5)).save("awkward/8-small.bmp")
    return sorted(Path("awkward").iterdir())


def shorten_timing(monkeypatch):
    monkeypatch.setattr(latency, "_SECONDS", 0)
