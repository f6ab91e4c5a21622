"""Tiny images of coloured boxes, written in each format."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 60, 50), "blue": (50, 90, 220)}
TINY = {"model": "test_resnet", "weights": "none", "image_size": 64, "device": "cpu", "workers": 0}


def scene(seed, size=(80, 48)):
    """A box of each colour on grey, one in each half, as (name, x0, y0, x1, y1)."""
    rng, (width, height), objects = np.random.default_rng(seed), size, []
    pixels = np.full((height, width, 3), 40)
    for half, name in enumerate(rng.permutation([*COLOURS]).tolist()):
        across, down = rng.integers(16, 30, 2).tolist()
        left = half * width // 2 + int(rng.integers(width // 2 - across))
        top = int(rng.integers(height - down))
        pixels[top : top + down, left : left + across] = COLOURS[name]
        objects.append((name, left, top, left + across, top + down))
    return (pixels + rng.integers(-20, 20, pixels.shape)).astype(np.uint8), objects


def text(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def write_images(root, train=8, val=3, sizes=((80, 48),)):
    """Returns each image's size and objects, by its path."""
    found = {}
    for split, seeds in {"train": range(train), "val": range(100, 100 + val)}.items():
        for seed in seeds:
            pixels, objects = scene(seed, size := sizes[seed % len(sizes)])
            (path := Path(root, split, "images", f"{seed}.png")).parent.mkdir(0o777, True, True)
            Image.fromarray(pixels).save(path)
            found[path] = size, objects
    return found


def beside(image, suffix):
    return image.parent.with_name("labels") / f"{image.stem}{suffix}"


def as_yolo(root, images):
    for path, ((width, height), objects) in images.items():
        rows = [
            f"{[*COLOURS].index(name)} {(a + c) / 2 / width} {(b + d) / 2 / height} "
            f"{(c - a) / width} {(d - b) / height}\n"
            for name, a, b, c, d in objects
        ]
        text(beside(path, ".txt"), "".join(rows))
    text(Path(root, "data.yaml"), "train: train/images\nval: val/images\nnames: [red, blue]\n")


def voc(objects, size=(80, 48)):
    """Any further entry of an object is XML for inside it."""
    rows = [
        f"<object><name>{name}</name>{''.join(more)}<bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
        f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
        for name, a, b, c, d, *more in objects
    ]
    head = "<filename>wrong</filename><size><width>{}</width><height>{}</height></size>"
    return "\n".join([f"<annotation>{head.format(*size)}", *rows, "</annotation>"])


def as_voc(root, images):
    for path, (size, objects) in images.items():
        text(beside(path, ".xml"), voc(objects, size))


def as_labelme(root, images):
    for path, ((width, height), objects) in images.items():
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [[c, b], [a, d]]}
            for name, a, b, c, d in objects
        ]
        content = {"shapes": shapes, "imageWidth": width, "imageHeight": height}
        text(path.with_suffix(".json"), content)


def coco(images, ids):
    content = {"info": {}, "images": [], "annotations": []}
    for path, ((width, height), objects) in images.items():
        image = {"id": 1000 + int(path.stem), "file_name": f"images/{path.name}"}
        content["images"].append(image | {"width": width, "height": height})
        for name, a, b, c, d in objects:
            box = {"bbox": [a, b, c - a, d - b], "area": (c - a) * (d - b), "iscrowd": 0}
            owner = {"image_id": image["id"], "category_id": ids[name]}
            content["annotations"].append({"id": len(content["annotations"]) + 1} | owner | box)
    return content | {"categories": [{"id": n, "name": name} for name, n in ids.items()]}


def as_coco(root, images, ids=None):
    for split in ("train", "val"):
        own = {path: each for path, each in images.items() if path.parts[-3] == split}
        content = coco(own, ids or {"colours": 0, "red": 3, "blue": 17})
        text(Path(root, split, "_annotations.coco.json"), content)


def as_table(root, images):
    with Path(root, "boxes.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["filename", "class", "xmin", "ymin", "xmax", "ymax"])
        for path, (_, objects) in images.items():
            table.writerows([path.relative_to(root).as_posix(), *each] for each in objects)


FORMATS = {
    "yolo": as_yolo,
    "voc": as_voc,
    "coco": as_coco,
    "labelme": as_labelme,
    "table": as_table,
}


def write_scenes(root, kind="yolo", **counts):
    FORMATS[kind](root, write_images(root, **counts))
    return root
