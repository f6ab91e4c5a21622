"""A patient never lies on both sides of a split that foveal makes."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import foveal
from foveal.data.samples import Groups, LabelledSamples
from foveal.data.splits import cut_validation
from foveal.data.stores.arrays import ImageArray
from foveal.errors import InputError
from tests.data import downloads
from tests.support import TINY, StopAt, assert_same_run, reader_of


def grouped(labels, groups, pixels=None):
    pixels = np.arange(len(labels)) if pixels is None else np.asarray(pixels)
    images = np.stack([pixels // 256, pixels % 256, 0 * pixels], 1).astype(np.uint8)
    samples = LabelledSamples.named(
        ImageArray.of("images", images.reshape(-1, 1, 1, 3)), [*map(str, labels)]
    )
    return samples.in_groups(Groups.of("the column", [*map(str, groups)], is_given=True))


def pixels_of(samples):
    return {samples.images.open(index).tobytes() for index in range(len(samples))}


@pytest.mark.parametrize("seed", range(20))
def test_groups_and_copies_stay_whole_and_every_class_gives_its_share(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(150), rng.integers(1, 9, 150))
    labels = np.where(rng.random(len(groups)) < 0.05, rng.integers(3, size=len(groups)), groups % 3)
    pixels = np.arange(len(groups))
    pixels[rng.integers(len(groups), size=5)] = rng.integers(len(groups), size=5)
    train, val = cut_validation(grouped(labels, groups, pixels), 0.2)
    assert not {*train.groups.ids} & {*val.groups.ids}
    assert not pixels_of(train) & pixels_of(val)
    assert np.bincount(val.labels) / np.bincount(labels) == pytest.approx([0.2] * 3, abs=0.07)
    order = rng.permutation(len(groups))
    shuffled = grouped(labels[order], groups[order], pixels[order])
    assert pixels_of(cut_validation(shuffled, 0.2)[1]) == pixels_of(val)


def test_one_huge_group_neither_is_held_out_nor_drains_another_class():
    labels, groups = [0] * 200 + [1] * 20, [0] * 200 + [*range(1, 21)]
    held = cut_validation(grouped(labels, groups), 0.2)[1].counts()
    assert held == {"0": 0, "1": pytest.approx(4, abs=1)}


def test_groups_that_are_the_classes_are_refused():
    with pytest.raises(InputError, match="whole class"):
        cut_validation(grouped([0, 0, 1, 1], "aabb"), 0.5)


def held_patients(run, cli):
    """How many images of each patient `eval` scores."""
    outcome = cli("eval", run.path, "--json")
    assert outcome.status == 0, outcome.err
    samples = reader_of().splits("data")["train"]
    _, val = cut_validation(
        samples if "val_by_group = true" in recipe(run) else plain(samples), 0.2
    )
    assert json.loads(outcome.out)["count"] == len(val)
    return np.bincount([int(Path(val.images.name(n)).stem) // 4 for n in range(len(val))])


def recipe(run):
    return Path(run, "recipe.toml").read_text()


def plain(samples):
    return samples.in_groups(None)


def test_a_likely_column_is_used_unasked_and_can_be_declined(cli, capsys):
    downloads.group_leak(Path("data"))
    run = foveal.train(**TINY, data="data", steps=2, out="grouped")
    assert "patient_id" in capsys.readouterr().err
    assert {*held_patients(run, cli)} == {0, 4}
    run = foveal.train(**TINY, data="data", steps=2, val_by_group=False, out="plain")
    assert 1 in held_patients(run, cli)


def test_a_run_resumes_on_its_groups_and_refuses_others():
    downloads.group_leak(Path("data"))
    table = Path("data/labels.csv")
    table.write_text(table.read_text().replace("patient_id", "who"))
    fields = TINY | {"data": "data", "steps": 4, "columns": {"group": "who"}}
    foveal.train(**fields, out="whole")
    for out in ("resumed", "changed"):
        foveal.train(**fields, out=out, hooks=[StopAt(2)])
    foveal.train(**fields, out="resumed")
    assert_same_run("whole", "resumed")
    table.write_text(table.read_text().replace("P1,", "P2,"))
    with pytest.raises(InputError, match="groups"):
        foveal.train(**fields, out="changed")


def test_groups_that_the_given_splits_share_are_named(cli):
    downloads.group_leak(Path("data"))
    header, *rows = Path("data/labels.csv").read_text().splitlines()
    Path("data/labels.csv").unlink()
    downloads.lines(Path("data/train.csv"), [header, *rows[:70]])
    downloads.lines(Path("data/val.csv"), [header, *rows[70:]])
    assert "patient_id, 2 of the val images" in cli("check", "data").out
    with pytest.raises(InputError, match="val_by_group has no effect"):
        foveal.train(**TINY, data="data", val_by_group=True)


def test_val_by_group_needs_groups(photos):
    with pytest.raises(InputError, match="--columns group=NAME"):
        foveal.train(**TINY, data=photos / "train", val_by_group=True)


def test_every_source_of_labels_can_give_groups():
    names = [f"{'ab'[n % 2]}_p{n // 2}_{n}.5.png" for n in range(6)]
    for name in names:
        downloads.photo(Path("data", name), 0)
    rows = [f"data/{name},{n}.5,{n // 2}" for n, name in enumerate(names)]
    downloads.lines(Path("numbers.csv"), ["image,mass,video", *rows])
    images = [downloads.encoded(0) for _ in names]
    columns = {"image": images, "label": [0, 1] * 3, "scene": [0, 0, 1, 1, 2, 2]}
    pq.write_table(pa.table(columns), "a.parquet")
    numbered = {"regression.pattern": r"_(?P<group>p\d)_(?P<mass>[\d.]+)\.png"}
    for reader, data in (
        (reader_of(label_pattern=r"(\w)_(?P<group>p\d)"), "data"),
        (reader_of("regression", **numbered), "data"),
        (reader_of("regression"), "numbers.csv"),
        (reader_of("mae"), "numbers.csv"),
        (reader_of(), "a.parquet"),
    ):
        samples = reader.splits(data)["train"]
        assert np.unique(samples.groups.ids, return_counts=True)[1].tolist() == [2, 2, 2]
        assert getattr(samples, "names", ("mass",)) == ("mass",)
