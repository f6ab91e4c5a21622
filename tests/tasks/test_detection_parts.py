"""Detection's scores, loss and tiles, against independent answers."""

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import batched_nms

from foveal.data.config import Preprocessing
from foveal.tasks.detection.data.samples import CLASS, CROWD, DIFFICULT, PLAIN
from foveal.tasks.detection.matching import is_scored, match
from foveal.tasks.detection.models.dense_loss import dense_loss
from foveal.tasks.detection.models.edges import snap_to_edges
from foveal.tasks.detection.models.light import DenseHead
from foveal.tasks.detection.models.suppression import suppress
from foveal.tasks.detection.scores import Ranking
from foveal.tasks.detection.views import Framing, padded

CLASSES = 4


def ranking(images):
    counts = sum(
        np.array(
            [np.bincount(o[own, CLASS].astype(int), minlength=CLASSES) for own in is_scored(o)]
        )
        for _, o in images
    )
    return Ranking(
        {
            "detections": [torch.from_numpy(found) for found, _ in images],
            "outcomes": [torch.from_numpy(match(*image)[0]) for image in images],
            "objects": torch.from_numpy(counts).double(),
        }
    )


def random_image(rng):
    count = rng.choice([0, 3, 12])
    corner, sides = rng.integers(0, 150, (count, 2)), rng.choice([8, 32, 50, 96, 140], (count, 2))
    kinds = rng.choice([PLAIN, CROWD], count, p=[0.9, 0.1])
    areas = sides.prod(1) * rng.choice([0.5, 1], count)
    objects = np.c_[corner, corner + sides, rng.integers(3, size=count), kinds, areas].astype(float)
    copies = np.repeat(objects[:, :5], rng.choice([0, 1, 3, 60], count), 0)
    found = np.r_[copies, [[0, 0, 40, 40, 3], [5, 5, 30, 90, 1]]]
    found[:, :4] += rng.integers(-3, 4, (len(found), 4))
    confidences = rng.random(len(found)).round(2)  # With many ties.
    return np.c_[found, confidences][np.argsort(-confidences)].astype(np.float32), objects


@pytest.mark.parametrize("seed", range(5))
def test_scores_equal_those_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    images, truth = [random_image(rng) for _ in range(12)], COCO()

    def records(side):
        for image, pair in enumerate(images):
            for x0, y0, x1, y1, label, *rest in pair[side].tolist():
                box = [x0, y0, x1 - x0, y1 - y0]
                yield {"image_id": image, "category_id": int(label), "bbox": box}, rest

    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": number} for number in range(CLASSES)],
        "annotations": [
            each | {"id": number, "iscrowd": int(kind == CROWD), "area": area}
            for number, (each, (kind, area)) in enumerate(records(1), 1)
        ],
    }
    truth.createIndex()
    peer = COCOeval(truth, truth.loadRes([r | {"score": s} for r, (s,) in records(0)]), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    ours = ranking(images)
    scores = [*ours.metrics().values(), *ours.by_size().values()]
    assert scores == pytest.approx(100 * peer.stats[:6], abs=1e-9)


def test_a_difficult_object_is_neither_a_hit_nor_a_miss():
    boxes = [[20 * n, 0, 20 * n + 10, 10, 0] for n in range(3)]
    objects = np.c_[boxes, [PLAIN, DIFFICULT, DIFFICULT], [100] * 3].astype(float)
    found = np.c_[boxes[1::-1], [0.9, 0.8]].astype(np.float32)
    assert ranking([(found, objects)]).metrics()["map"] == 100


def test_only_the_average_precision_stops_at_a_hundred_boxes_of_a_class():
    boxes = np.array([[20 * n, 0, 20 * n + 10, 10, 0] for n in range(200)], float)
    found = np.c_[boxes, np.linspace(0.9, 0.6, 200)].astype(np.float32)
    (scores,) = ranking([(found, np.c_[boxes, [PLAIN] * 200, [100] * 200])]).per_class("abcd", 0.5)
    assert (scores["ap"], scores["recall"]) == (pytest.approx(100 * 51 / 101), 100)


def test_the_threshold_lies_below_the_last_box_that_raises_f1():
    boxes = [[20 * n, 0, 20 * n + 10, 10, 0] for n in range(6)]
    objects = np.c_[boxes[:3], [PLAIN] * 3, [100] * 3].astype(float)
    # F1 is 2/4, 2/5, 4/6, 4/7, 4/8 and 6/9; the first of the best wins.
    found = np.c_[np.take(boxes, [0, 3, 1, 4, 5, 2], 0), [0.9, 0.8, 0.7, 0.5, 0.4, 0.3]]
    assert ranking([(found.astype(np.float32), objects)]).best_threshold() == pytest.approx(0.6)


def test_suppression_keeps_what_torchvision_keeps():
    generator = torch.Generator().manual_seed(0)
    corners = 50 * torch.rand(3, 200, 2, generator=generator) - 10
    labels, confidences = torch.rand(2, 3, 200, 1, generator=generator)
    rows = torch.cat([corners, corners + 20, (3 * labels).floor(), confidences], 2)
    for own, kept in zip(rows, suppress(rows), strict=True):
        expected = own[batched_nms(own[:, :4], own[:, 5], own[:, 4], 0.5)]
        assert torch.equal(kept[kept[:, 5] > 0, 4:], expected[:, 4:])
        assert (kept[: len(expected), :4] - expected[:, :4]).abs().max() < 5


def test_each_side_moves_to_the_edge_that_its_cells_agree_on():
    rows, columns = 8 * (
        torch.stack(torch.meshgrid(*map(torch.arange, (8, 12)), indexing="ij")) + 0.5
    )
    offsets = (torch.tensor([21, 10, 70, 45])[:, None, None] - torch.stack([columns, rows] * 2)) / 8
    edges = torch.cat([offsets, torch.full_like(offsets, 15)])[None]
    boxes = torch.tensor([[[18.0, 13, 73, 43], [18, 13, 200, 43]]])
    expected = torch.tensor([[[21.0, 10, 70, 45], [21, 10, 200, 45]]])
    torch.testing.assert_close(snap_to_edges(boxes, edges, 8), expected, atol=1e-3, rtol=0)


def test_an_images_loss_is_its_own_and_finite_without_objects():
    torch.manual_seed(0)
    head = DenseHead([8], [16], CLASSES, 16).eval()
    outputs = head([torch.randn(3, 4, 6, 8)], torch.randn(3, 3, 64, 96))
    tiny, huge = [40.0, 40, 41, 41, 1], [-200.0, -200, 296, 264, 3]
    targets = [torch.tensor([tiny, huge]), torch.zeros(0, 5), torch.tensor([tiny])]
    together = dense_loss(*outputs, padded(targets), (64, 96))
    apart = [
        dense_loss(*(each[[at]] for each in outputs), padded([own]), (64, 96))
        for at, own in enumerate(targets)
    ]
    torch.testing.assert_close(together, torch.cat(apart))
    assert together[0] > together[2] > together[1] > 0


@pytest.mark.parametrize("size", [(3000, 2000), (5000, 300), (200, 100)])
def test_any_object_is_claimed_by_a_tile_that_shows_all_of_it(size):
    preprocessing = Preprocessing(image_size=(256, 320), crop_ratio=1, fit="pad")
    rng, windows = np.random.default_rng(0), Framing(preprocessing, 1).windows(size)
    sides = np.exp(rng.uniform(np.log(8), np.log(size), (500, 2)))
    corners = rng.random((500, 2)) * (size - sides)
    boxes, is_claimed = np.c_[corners, corners + sides], np.zeros(500, bool)
    for window in windows:
        shown = window.view.boxes(boxes)
        claims = window.claims(shown) & (shown[:, 2:] > shown[:, :2]).all(1)
        np.testing.assert_allclose(window.view.inverse_boxes(shown[claims]), boxes[claims])
        is_claimed |= claims
    assert is_claimed.all()
