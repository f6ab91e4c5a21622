"""A tiny detector, and models with what a finished run fits, beside the answers that they gave.
They are never regenerated."""

import json
from pathlib import Path

import numpy as np
import pytest

import foveal

HERE = Path(__file__).with_name("reviewed")


def answers_of(name):
    answers = foveal.load(HERE / name).predict([HERE / "red.png", HERE / "scene.png"])
    return [
        {
            "words": [each.label, each.unfamiliar, *getattr(each, "labels", ())],
            "numbers": np.concatenate(
                [
                    [each.confidence or 0, *getattr(each, "confidences", ())],
                    getattr(each, "boxes", ()),
                    [*getattr(each, "intervals", {}).values()],
                ],
                None,
            ).tolist(),
        }
        for each in answers
    ]


@pytest.mark.parametrize("name", ["classes", "flags", "numbers", "boxes"])
def test_a_stored_model_answers_as_it_did(name):
    expected = json.loads((HERE / "answers.json").read_text())[name]
    for found, pinned in zip(answers_of(name), expected, strict=True):
        assert found["words"] == pinned["words"]
        assert found["numbers"] == pytest.approx(pinned["numbers"], rel=1e-3, abs=1e-4)
