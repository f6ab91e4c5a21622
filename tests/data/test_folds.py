"""Every sample is validated on once, and no patient or copy lies on both sides of a fold."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

import foveal
from foveal.data import folds as folding
from foveal.data.folds import assign_folds, in_stored_fold
from foveal.data.run_data import RunData
from foveal.errors import InputError
from tests.data import downloads
from tests.data.test_groups import grouped
from tests.support import TINY, StopAt, assert_same_run, reader_of


def ungrouped(labels, pixels=None):
    return grouped(labels, labels, pixels).in_groups(None)


def class_counts(labels, parts):
    return np.array([np.bincount(labels[part], minlength=labels.max() + 1) for part in parts])


@pytest.mark.parametrize("folds", [2, 5, 7])
def test_each_fold_has_the_class_counts_of_scikit_learns(folds):
    labels = np.random.default_rng(folds).choice(4, 203, p=[0.6, 0.2, 0.15, 0.05])
    own = assign_folds(ungrouped(labels), folds)
    ours = class_counts(labels, [own == fold for fold in range(1, folds + 1)])
    theirs = class_counts(labels, [val for _, val in StratifiedKFold(folds).split(labels, labels)])
    assert np.sort(ours, 0).tolist() == np.sort(theirs, 0).tolist()
    assert np.ptp(ours.sum(1)) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_groups_and_copies_stay_whole_and_as_balanced_as_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(60), rng.integers(1, 9, 60))
    labels = np.where(rng.random(len(groups)) < 0.1, rng.integers(3, size=len(groups)), groups % 3)
    pixels = np.arange(len(groups))
    pixels[-1] = pixels[0]
    own = assign_folds(grouped(labels, groups, pixels), 4, copies=[[20, 120]])
    assert all(len({*own[groups == group]}) == 1 for group in range(60))
    assert (own[0], own[20]) == (own[-1], own[120])
    ours = class_counts(labels, [own == fold for fold in range(1, 5)])
    parts = [val for _, val in StratifiedGroupKFold(4).split(labels, labels, groups)]
    assert ours.sum() == len(labels)
    assert np.ptp(ours, axis=0).max() <= np.ptp(class_counts(labels, parts), axis=0).max() + 2


@pytest.mark.parametrize("size", [1, 3])
def test_the_order_of_the_files_plays_no_part(size):
    pixels = np.arange(90)
    labels, groups = pixels // 30, pixels // size
    order = np.random.default_rng(0).permutation(90)
    shuffled = assign_folds(grouped(labels[order], groups[order], pixels[order]), 3)
    assert shuffled.tolist() == assign_folds(grouped(labels, groups), 3)[order].tolist()


def test_a_class_of_one_image_always_trains():
    own = assign_folds(ungrouped([0] * 6 + [1] * 6 + [2]), 3)
    assert (own[-1], np.bincount(own).tolist()) == (0, [1, 4, 4, 4])


@pytest.mark.parametrize(
    ("labels", "groups", "cause"),
    [([0, 1, 0, 1], "aabb", "only 2 groups"), ([0, 0, 1, 1, 2, 2], "aabbcc", "cannot fill")],
)
def test_too_few_groups_are_refused(labels, groups, cause):
    with pytest.raises(InputError, match=cause):
        assign_folds(grouped(labels, groups), 3)


def held_out(run, data):
    stored = json.loads(Path(run, "data.json").read_text())
    val = in_stored_fold(RunData.read(reader_of(), data, None), stored).split(None)[1]
    return [int(Path(val.images.name(index)).stem) for index in range(len(val))]


def test_runs_validate_on_each_patient_once_whatever_their_seed():
    downloads.group_leak(Path("data"))
    parts = []
    for fold in (1, 2, 3):
        run = foveal.train(
            **TINY, data="data", steps=1, folds=3, fold=fold, seed=fold, out=f"{fold}"
        )
        parts.append(np.array(held_out(run, "data")))
        assert run.metrics["count"] == len(parts[-1])
        assert {*np.bincount(parts[-1] // 4)} == {0, 4}
    assert sorted(np.concatenate(parts)) == [*range(len(reader_of().splits("data")["train"]))]


def test_a_run_keeps_its_fold_when_scikit_learn_would_cut_elsewhere(photos, monkeypatch, cli):
    fields = TINY | {"data": photos, "steps": 4, "folds": 2, "fold": 2}
    whole = foveal.train(**fields, out="whole")
    assert whole.metrics["count"] == 18  # Half of the training split, and not the 12 of val.
    foveal.train(**fields, out="resumed", hooks=[StopAt(2)])
    monkeypatch.delattr(folding, "_folds_of_units")
    assert cli("resume", "resumed").status == 0
    assert_same_run("whole", "resumed")
    assert json.loads(cli("eval", "resumed", "--json").out) == pytest.approx(whole.metrics)

    stored = json.loads((path := Path("resumed/data.json")).read_text())
    path.write_text(json.dumps(stored | {"fold": {"held_out": "AQ=="}}))
    assert "fold in the run's data.json is damaged" in cli("eval", "resumed").err


def test_a_folds_recipe_trains_on_all_folds_with_other_validation_data(photos):
    foveal.train(**TINY, data=photos, steps=1, folds=2, fold=2, out="fold")
    final = foveal.train("fold/recipe.toml", val_data=photos / "val", out="final")
    assert final.metrics["count"] == 12
    with pytest.raises(InputError, match="fold"):
        foveal.train("fold/recipe.toml", val_data=photos / "val", out="fold")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"folds": 3}, "foveal sweep --folds 3"),
        ({"folds": 3, "fold": 4}, "from 1 to 3"),
        ({"fold": 1}, "without folds"),
        ({"folds": 3, "fold": 1, "val_share": 0.2}, "val_share"),
        ({"folds": 37, "fold": 1}, "only 36 different images"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(photos, fields, cause):
    with pytest.raises(InputError, match=cause):
        foveal.train(**TINY, data=photos, **fields)
