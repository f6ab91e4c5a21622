"""Detection's scores against pycocotools': their speed, and a published model's on real images.

    python benchmarks/box_scores.py [COCO_FOLDER]

The folder holds annotations/instances_val2017.json and val2017/.
"""

import io
import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from boxes import DETR
from domains import timed
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert

from foveal.tasks.detection.matching import is_scored, match
from foveal.tasks.detection.scores import Ranking

IMAGES, BOXES, CLASSES, PEER_IMAGES = 5000, 100, 80, 250


def coco_map(truth, results):
    with redirect_stdout(io.StringIO()):
        truth.createIndex()
        peer = COCOeval(truth, truth.loadRes(results), "bbox")
        peer.evaluate(), peer.accumulate(), peer.summarize()
    return 100 * peer.stats[0]


def random_image(rng):
    """As many objects as detections, each near one."""
    corners, sides = rng.uniform(0, 500, (BOXES, 2)), rng.uniform(10, 150, (BOXES, 2))
    boxes, labels = np.c_[corners, corners + sides], rng.integers(CLASSES, size=BOXES)
    found = np.c_[boxes + rng.uniform(-4, 4, boxes.shape), labels, np.sort(rng.random(BOXES))[::-1]]
    return found.astype(np.float32), np.c_[boxes, labels, np.zeros(BOXES), sides.prod(1)]


def with_foveal(images):
    objects = np.concatenate([own for _, own in images])
    counts = [np.bincount(objects[own, 4].astype(int), None, CLASSES) for own in is_scored(objects)]
    totals = {
        "detections": [torch.from_numpy(found) for found, _ in images],
        "outcomes": [torch.from_numpy(match(*image)[0]) for image in images],
        "objects": torch.from_numpy(np.array(counts)),
    }
    (ranking := Ranking(totals)).by_size()
    return ranking.metrics()["map"]


def with_pycocotools(images):
    results, annotations, truth = [], [], COCO()
    for image, pair in enumerate(images):
        for rows, records, key in zip(pair, (results, annotations), ("score", "area"), strict=True):
            for x0, y0, x1, y1, label, *_, last in rows.tolist():
                box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "id": len(records) + 1, "iscrowd": 0}
                records.append({"image_id": image, "category_id": int(label), key: last} | box)
    counts = {"images": len(images), "categories": CLASSES}
    truth.dataset = {name: [{"id": n} for n in range(count)] for name, count in counts.items()}
    truth.dataset |= {"info": {}, "annotations": annotations}
    return coco_map(truth, results)


@torch.no_grad()
def with_transformers(folder):
    """From its processor's boxes, and from those cut to whole pixels, as `pipeline` gives them."""
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained(DETR).eval()
    processor, exact, whole = AutoImageProcessor.from_pretrained(DETR), [], []
    with redirect_stdout(io.StringIO()):
        truth = COCO(folder / "annotations/instances_val2017.json")
    for record in truth.dataset["images"]:
        image = Image.open(folder / "val2017" / record["file_name"]).convert("RGB")
        output = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(output, 0, [image.size[::-1]])
        for results, boxes in ((exact, found["boxes"]), (whole, found["boxes"].trunc())):
            rows = torch.column_stack(
                [box_convert(boxes, "xyxy", "xywh"), found["scores"], found["labels"]]
            )
            results += ([record["id"], *row] for row in rows.tolist())
    return [coco_map(truth, np.array(results)) for results in (exact, whole)]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    made = [random_image(rng) for _ in range(IMAGES)]
    runs = [(with_foveal, IMAGES), (with_foveal, PEER_IMAGES), (with_pycocotools, PEER_IMAGES)]
    for score, count in runs:
        started, value = time.perf_counter(), score(made[:count])
        seconds = time.perf_counter() - started
        print(f"{count:,} images {score.__name__}: {value:.6f} in {seconds:.1f} s")
    for folder in map(Path, sys.argv[1:]):
        _, printed = timed("-m", "foveal", "eval", f"hf:{DETR}", "--data", folder, "--json")
        ours, (exact, whole) = json.loads(printed)["map"], with_transformers(folder)
        print(f"DETR: foveal {ours:.2f}, Transformers {exact:.2f}, in whole pixels {whole:.2f}")
