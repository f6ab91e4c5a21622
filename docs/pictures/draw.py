"""Draws the README's picture of each task, from a model's answers for held-out built-in images.

    python docs/pictures/draw.py runs/builtin

It opens runs/builtin-TASK, or first trains it as `foveal train --task TASK` does.
"""

import sys
import tomllib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import foveal
from foveal.data.reader import open_reader
from foveal.registry import get_spec
from foveal.tasks.detection.pictures import GREEN, Mark, draw_boxes

WIDTH, HEIGHT = 360, 180
FONT = ImageFont.load_default(14)


def captioned(image, text, side=HEIGHT):
    panel = Image.new("RGB", (side, side))
    panel.paste(image.resize((side - 22, side - 22), Image.Resampling.BICUBIC), (11, 2))
    ImageDraw.Draw(panel).text((side // 2, side - 10), text, "white", FONT, anchor="mm")
    return panel


def busiest(samples, count):
    """The images with the most contrast. The choice does not look at the model's answers."""
    images = [samples.images.open(at) for at in range(len(samples))]
    return sorted(images, key=lambda image: -np.asarray(image).std())[:count]


def classification(model, samples):
    images = [samples.images.open(at) for at in range(0, len(samples), 46)]
    return [
        captioned(image, f"{answer.label}: {answer.confidence:.0%}", HEIGHT // 2)
        for image, answer in zip(images, model.predict(images), strict=True)
    ]


def regression(model, samples):
    order = samples.targets[:, 0].argsort()
    for at in order[[len(order) // 4, -1]]:
        [answer] = model.predict([image := samples.images.open(at)])
        truth = samples.targets[at, 0]
        yield captioned(image, f"covers {answer.values['area']:.1f}% (truly {truth:.1f})")


def segmentation(model, samples):
    [answer] = model.predict(images := busiest(samples, 1))
    mask = Image.fromarray(answer.mask)
    mask.putpalette([245, 245, 245, 230, 120, 20, 20, 150, 170, 150, 70, 190])
    return [captioned(images[0], "image"), captioned(mask, "each pixel's class")]


def detection(model, samples):
    images = busiest(samples, 2)
    for image, answer in zip(images, model.predict(images), strict=True):
        marks = (
            Mark(box, GREEN, label) for box, label in zip(answer.boxes, answer.labels, strict=True)
        )
        yield draw_boxes(image, marks, HEIGHT)


def mae(model, samples):
    [answer] = model.predict(busiest(samples, 1))
    picture = Image.fromarray(answer.picture)  # The image, masked and filled in, each with margins.
    side, step = picture.height, picture.width // 3
    shown, filled = (picture.crop((x, 0, x + side, side)) for x in (step + 2, 2 * step + 2))
    return [captioned(shown, "what it is shown"), captioned(filled, "what it fills in")]


def referring(model, samples):
    for at in (0, 1):
        image, text = samples.images.open(at), samples.objects[at].sentences[0]
        [answer] = model.predict([image], text)
        dimmed = np.where(answer.mask[..., None], np.asarray(image), np.asarray(image) // 4)
        yield captioned(Image.fromarray(dimmed), f'"{text}"')


def main(prefix):
    for draw in (classification, regression, segmentation, detection, mae, referring):
        task = draw.__name__
        if not (run := Path(f"{prefix}-{task}")).exists():
            foveal.train(task=task, out=run)
        data = tomllib.loads((run / "recipe.toml").read_text())["data"]
        splits = open_reader(get_spec(task), {}).splits(data)
        picture, x, y = Image.new("RGB", (WIDTH, HEIGHT)), 0, 0
        for panel in draw(foveal.load(run, workers=0), splits.get("test", splits["val"])):
            picture.paste(panel, (x, y))
            rows, x = divmod(x + panel.width, WIDTH)
            y += rows * panel.height
        picture.save(Path(__file__).with_name(f"{task}.png"), optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
