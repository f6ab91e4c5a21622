"""Tiny segmentation models, beside the masks that they gave. They are never regenerated."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import foveal

HERE = Path(__file__).parent / "segmentation"


@pytest.mark.parametrize("head", ["light", "upernet"])
def test_a_stored_segmentation_model_answers_as_it_did(head):
    [answer] = foveal.load(HERE / head).predict(HERE / "scene.png")
    # A pixel on an edge may go either way with the last bits of a sum.
    assert np.count_nonzero(answer.mask != np.asarray(Image.open(HERE / f"{head}.png"))) <= 2
