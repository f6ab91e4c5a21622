"""Tiles, crops, losses, scores and heads, each against a peer or a formula."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

from foveal.data.config import Preprocessing
from foveal.data.transforms.normalize import Normalizer
from foveal.errors import InputError
from foveal.tasks.segmentation import blending
from foveal.tasks.segmentation.config import SegmentationConfig, TileConfig
from foveal.tasks.segmentation.crops import draw_corner
from foveal.tasks.segmentation.losses import pixel_loss
from foveal.tasks.segmentation.models.upernet import AuxiliaryHead, UperHead
from foveal.tasks.segmentation.scores import per_class
from foveal.tasks.segmentation.task import Segmentation
from foveal.tasks.segmentation.tiling import Tiling, cut


def tiling_of(size, **config):
    return Tiling(Preprocessing(image_size=size), TileConfig(**config))


def joined(tiles, tiling, size):
    return torch.cat([*blending.strips_of(iter(tiles), tiling, size)])


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_and_overlap_as_asked(seed):
    rng = np.random.default_rng(seed)
    tile, overlap, length = 32 * int(rng.integers(4, 12)), rng.uniform(0, 0.75), rng.integers(3000)
    starts = np.array(tiling_of(tile, tiles=True, overlap=overlap).starts((length, 1))[0])
    assert starts[0] == 0
    assert length <= starts[-1] + tile < max(length + 32, tile + 1)
    assert not (starts % 32).any()
    assert all(0 < step <= tile * (1 - overlap) for step in np.diff(starts))


@pytest.mark.parametrize("size", [(200, 170), (30, 500), (64, 64), (1, 1), (333, 47)])
@pytest.mark.parametrize("scale", [1, 2])
def test_tiles_of_one_picture_blend_into_that_picture(size, scale, monkeypatch):
    monkeypatch.setattr(blending, "_VALUES_IN_A_STRIP", 5000)
    tiling = tiling_of((64, 96), tiles=True, overlap=0.25, scale=2 * scale)
    width, height = (scale * side for side in size)
    whole = np.random.default_rng(0).random((height, width, 3), np.float32)
    corners = tiling.corners(tiling.scaled(size))
    tiles = [torch.from_numpy(cut(whole, (x // 2, y // 2), (48, 32), 99)) for x, y in corners]
    planes = torch.from_numpy(whole).permute(2, 0, 1)[None]
    expected = functional.interpolate(planes, size[::-1], mode="bilinear")[0].permute(1, 2, 0)
    torch.testing.assert_close(joined(tiles, tiling, size), expected)


@pytest.mark.parametrize("size", [(200, 170), (9, 20)])
def test_a_whole_images_logits_are_resized_bilinearly(size):
    logits = torch.randn(1, 4, 16, 24, generator=torch.Generator().manual_seed(0))
    expected = functional.interpolate(logits, size[::-1], mode="bilinear")[0].permute(1, 2, 0)
    found = joined(logits.permute(0, 2, 3, 1), tiling_of((64, 96), tiles=False), size)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_tiles_that_disagree_leave_no_seam():
    tiling, size = tiling_of(128, tiles=True, overlap=0.25), (700, 600)
    tiles = [torch.full((64, 64, 1), n % 2.0) for n, _ in enumerate(tiling.corners(size))]
    logits = joined(tiles, tiling, size)
    assert (logits.min(), logits.max()) == pytest.approx((0, 1))
    assert max(logits.diff(dim=axis).abs().max() for axis in (0, 1)) <= 1 / 32 + 1e-6


def test_a_size_off_the_grid_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="Use 96x224"):
        tiling_of((100, 220))


def test_crops_find_a_rare_class():
    mask = np.zeros((512, 512), np.uint8)
    mask[400:404, 100:104] = 1

    def hits(**config):
        config, rng = SegmentationConfig(**config), np.random.default_rng(0)
        corners = [draw_corner(mask, (64, 64), config, rng, grid=16) for _ in range(400)]
        assert all(0 <= side <= 448 and not side % 16 for corner in corners for side in corner)
        return np.mean([cut(mask, corner, (64, 64)).any() for corner in corners])

    assert hits(rare_crops=0) < 0.06
    assert hits(rare_crops=1) == pytest.approx(0.5, abs=0.08)


def test_crops_avoid_a_single_class_if_asked():
    mask = np.repeat([[0, 1]], 64, 1).repeat(64, 0).astype(np.uint8)
    config, rng = SegmentationConfig(rare_crops=0, max_class_share=0.75), np.random.default_rng(0)
    assert all(16 <= draw_corner(mask, (64, 64), config, rng)[0] <= 48 for _ in range(50))


def test_the_loss_is_cross_entropy_and_dice_and_adds_up_over_micro_batches():
    torch.manual_seed(0)
    logits, masks = torch.randn(4, 3, 8, 8), torch.randint(3, (4, 8, 8), dtype=torch.uint8)
    masks[0], masks[1, :5], weights = 255, 255, torch.tensor([1.0, 2.0, 0.5])
    entropy = functional.cross_entropy(logits, masks.long(), weights, None, 255, reduction="none")
    assert pixel_loss(logits, masks, weights, False) == pytest.approx(entropy.mean())
    dice = 0
    for probs, mask in zip(logits.softmax(1)[1:], masks[1:], strict=True):
        for c in range(3):
            overlap = (
                2 * probs[c][mask == c].sum() / (probs[c][mask != 255].sum() + (mask == c).sum())
            )
            dice += (1 - overlap) * weights[c] / weights.sum() / 4
    whole = pixel_loss(logits, masks, weights, True)
    assert whole == pytest.approx(entropy.mean() + dice)
    halves = [pixel_loss(logits[n : n + 2], masks[n : n + 2], weights, True) for n in (0, 2)]
    assert whole == pytest.approx(sum(halves) / 2)


def test_scores_equal_scikit_learns():
    torch.manual_seed(0)
    model, tiling = nn.Conv2d(3, 5, 4, stride=4), tiling_of(32, tiles=False)
    model.bias.data[4] = -99  # A class that is neither true nor answered.
    task = Segmentation(Normalizer(tiling.preprocessing, True), tiling, 2, torch.ones(5))
    sizes = [(50, 31), (20, 70), (32, 32)]
    masks = [torch.tensor([0, 1, 2, 255]).byte()[torch.randint(4, size[::-1])] for size in sizes]
    images = [*torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)]
    batch = {"image": images, "mask": masks, "size": sizes}
    with torch.no_grad():
        totals = {name: rows.sum(0) for name, rows in task.score(model, batch).items()}
        answers = np.concatenate([*task.segment(model, batch)], None)
    truth = np.concatenate(masks, None)
    pair = truth[truth != 255], answers[truth != 255]
    scores = task.summarize(totals, 3)
    assert scores["miou"] == pytest.approx(100 * metrics.jaccard_score(*pair, average="macro"))
    assert scores["dice"] == pytest.approx(100 * metrics.f1_score(*pair, average="macro"))
    assert scores["pixel_accuracy"] == pytest.approx(100 * metrics.accuracy_score(*pair))
    ious = [each["iou"] for each in per_class(totals["confusion"], "abcde")]
    assert ious[:4] == pytest.approx(100 * metrics.jaccard_score(*pair, average=None))
    assert ious[4] is None


def test_upernet_agrees_with_transformers_on_the_same_weights():
    from transformers import UperNetConfig
    from transformers.models.upernet.modeling_upernet import UperNetFCNHead, UperNetHead

    torch.manual_seed(0)
    channels = [4, 6, 8, 10]
    config = UperNetConfig(hidden_size=12, num_labels=5, auxiliary_channels=24)
    config.auxiliary_in_channels = channels[2]
    maps = [torch.randn(2, c, 40 >> n, 56 >> n) for n, c in enumerate(channels)]
    for ours, theirs in [
        (UperHead(channels, 5, 12), UperNetHead(config, channels)),
        (AuxiliaryHead(channels, 5, 12), UperNetFCNHead(config, channels)),
    ]:
        ours(maps)  # Moves the running statistics.
        nn.init.normal_(ours.conv_seg.weight)
        weights = ours.state_dict().items()
        theirs.load_state_dict(
            {
                k.replace(".bn.", ".batch_norm.").replace("conv_seg", "classifier"): v
                for k, v in weights
            }
        )
        torch.testing.assert_close(ours.eval()(maps), theirs.eval()(maps))
