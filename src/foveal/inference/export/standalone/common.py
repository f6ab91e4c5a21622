"""Reads and resizes an image as foveal does, and answers for each file on the command line."""

import argparse
import json
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from foveal.inference.export.standalone.on_onnx import Model


class Photo:
    """An image file. Sizes are (width, height), after its EXIF rotation."""

    def __init__(self, path: str | Path, model: Model) -> None:
        self.path, self.rule = path, json.loads(model.metadata["preprocessing"])
        side = self.rule["image_size"]
        self.input_size = (side, side) if isinstance(side, int) else (side[1], side[0])
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")) or image.format == "EPS":
                raise ValueError("this script reads only 8-bit pictures")
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            is_sideways = orientation in (5, 6, 7, 8) and image.format != "TIFF"
            self.size = image.size[::-1] if is_sideways else image.size

    def resized(self, size: tuple[int, int]) -> Image.Image:
        """As RGB, on white where it is transparent."""
        (width, height), step = self.size, 1
        with Image.open(self.path) as file:
            if file.format in ("JPEG", "MPO") and file.mode in ("RGB", "L"):
                # A large JPEG is decoded more coarsely, to no less than twice the size.
                spare = min(width / size[0], height / size[1]) / 2
                step = next((each for each in (8, 4, 2) if each <= spare), 1)
                file.draft(None, (file.width // step, file.height // step))
            image = ImageOps.exif_transpose(file)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        smooth = Image.Resampling[self.rule["interpolation"].upper()]
        return image.convert("RGB").resize(size, smooth, (0, 0, width / step, height / step))

    def placement(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size that it is resized to, and the corner at which the input is cut out of that."""
        (width, height), fit = self.size, self.rule["fit"]
        across, down = (max(1, int(side / self.rule["crop_ratio"])) for side in self.input_size)
        if fit != "squash":  # It covers the input ("center"), or fits inside it ("pad").
            if (across * height >= down * width) == (fit == "center"):
                down = max(1, across * height // width)
            else:
                across = max(1, down * width // height)
        left, top = (across - self.input_size[0]) / 2, (down - self.input_size[1]) / 2
        return (across, down), (round(left), round(top))

    def as_input(self) -> Image.Image:
        (size, (left, top)), (width, height) = self.placement(), self.input_size
        return self.resized(size).crop((left, top, left + width, top + height))


def main(predict: Callable[..., dict[str, Any]], *flags: str) -> None:
    """Prints a line of JSON for each image. A mask is saved in masks/, and replaces nothing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+")
    for flag in flags:
        parser.add_argument(f"--{flag}", required=True)
    options = vars(parser.parse_args())
    model, paths = Model(), options.pop("images")
    for path in paths:
        try:
            answer = predict(model, path, **options)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            answer = {"error": str(error)}
        if isinstance(answer.get("mask"), Image.Image):
            names = (Path(path).stem + f"-{n}" * (n > 1) for n in count(1))
            file = next(f for name in names if not (f := Path("masks", f"{name}.png")).exists())
            file.parent.mkdir(exist_ok=True)
            answer["mask"].save(file)
            answer["mask"] = str(file)
        print(json.dumps({"path": path, **answer}))
