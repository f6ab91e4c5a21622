"""Each task's built-in data, its demo recipe, and `foveal data`."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import foveal
from foveal.config.recipe_files import read_recipe
from foveal.data.builtin import builtin_sets
from foveal.data.reader import open_reader
from foveal.models.text import word_encoder
from foveal.registry import BUILTIN, get_spec
from tests.models.mock_hub import serving_hub
from tests.support import StopAt, assert_same_run

# Stored runs refuse to resume on other data, so none of these may ever change.
DIGESTS = {
    "figures": "a12c67c6 d914e117 114bad8d",
    "boxes": "75a949cd ea9c1641 08bc16c2",
    "scenes": "0510dd79 cf9312cb ebe870da",
    "areas": "e526b94d 5ba62631 547dfe81",
    "masks": "be3b4bf3 3ee2286f 268f6603",
}


def read(name, data=None):
    return open_reader(builtin_sets()[f"builtin:{name}"], {}).splits(data or f"builtin:{name}")


builtin = cache(read)


@pytest.mark.parametrize("name", DIGESTS)
def test_a_drawn_set_never_changes(name):
    digests = [split.fingerprint()["digest"][:8] for split in builtin(name).values()]
    assert " ".join(digests) == DIGESTS[name]


@pytest.mark.parametrize("name", [name.partition(":")[2] for name in builtin_sets()])
def test_a_set_is_written_as_files_that_its_task_reads_back(name, cli, monkeypatch):
    spec = builtin_sets()[f"builtin:{name}"]
    few = {split: each.take(np.arange(min(24, len(each)))) for split, each in builtin(name).items()}
    monkeypatch.setattr(spec.datasets[f"builtin:{name}"].replace(":", "."), lambda: few)
    assert cli("data", name).status == 0

    checked = json.loads(cli("check", name, "--json", *["--task", "mae"] * (name == "scenes")).out)
    assert (checked["task"], checked["problems"]) == (spec.name, [])
    files = read(name, name)
    assert files.keys() == few.keys()
    for split, samples in few.items():
        own = files[split]
        rows = {np.asarray(own.images.open(at)).tobytes(): at for at in range(len(own))}
        assert len(own) == len(samples)
        for at in range(len(samples)):
            row = rows[np.asarray(samples.images.open(at)).tobytes()]
            if spec.name == "referring":
                assert own.objects[at].sentences == samples.objects[at].sentences
                assert (own.open(at)[1] == samples.open(at)[1]).all()
                continue
            assert own.label_of(row) == samples.label_of(at)
            if spec.name == "segmentation":
                assert (own.mask(row) == samples.mask(at)).all()
            elif spec.name == "detection":
                assert np.allclose(own.targets[row], samples.targets[at], atol=0.01)


@pytest.mark.parametrize("name", ["areas", "masks", "boxes"])
def test_the_targets_are_what_the_pixels_show(name):
    samples = builtin(name)["test"]
    for at, target in enumerate(samples.targets):
        pixels = np.asarray(samples.images.open(at))
        is_shape = (pixels != pixels[:, :1]).any(2)  # The backdrop has one colour in each row.
        if name == "areas":
            assert target[0] == pytest.approx(100 * is_shape.mean(), abs=0.01)
        elif name == "masks":
            assert ((samples.mask(at) > 0) == is_shape).all()
        else:
            is_boxed = np.zeros_like(is_shape)
            for x0, y0, x1, y1 in target[:, :4].astype(int):
                is_boxed[y0:y1, x0:x1], box = True, is_shape[y0:y1, x0:x1]
                assert all(edge.any() for edge in (box[0], box[-1], box[:, 0], box[:, -1]))
            assert not (is_shape & ~is_boxed).any()


@pytest.mark.parametrize("task", BUILTIN)
def test_a_task_alone_trains_with_no_network(task, monkeypatch, tmp_path):
    fields = {"task": task, "steps": 2, "batch_size": 2, "workers": 0}
    with serving_hub(monkeypatch, tmp_path / "cache") as hub:
        run = foveal.train(**fields)
    assert (run.status, run.settings["weights"], hub.requests) == ("finished", "none", [])
    assert run.settings["data"].startswith("builtin:")


def test_a_demo_resumes_with_the_words_that_it_began_with():
    fields = {"task": "referring", "steps": 2, "batch_size": 2, "workers": 0}
    whole = foveal.train(**fields, out="whole")
    stopped = foveal.train(**fields, hooks=[StopAt(1)])
    assert stopped.status == "stopped"
    assert foveal.train(**fields).path == stopped.path
    assert_same_run(stopped.path, whole.path)


@pytest.mark.parametrize(
    ("task", "folder", "released"),
    [("mae", "scenes-68e75f", "digits-68e75f"), ("referring", "shapes-35fa0b", "shapes-35fa0b")],
)
def test_a_demo_yields_to_the_run_that_its_command_began_before(task, folder, released):
    """`released` is the folder that the first release gave to `foveal train --task TASK`."""
    assert foveal.train(task=task, dry_run=True).path == Path("runs", folder)
    earlier = {"data": "builtin:digits", "model": "mae_tiny", "model_args": {"depth": 1}}
    if task == "referring":
        earlier = read_recipe(get_spec(task).demo)
    earlier |= {"task": task, "batch_size": 2, "workers": 0, "out": f"runs/{released}"}
    stopped = foveal.train(**earlier, hooks=[StopAt(1)])
    resumed = foveal.train(task=task, hooks=[StopAt(2)])
    assert (resumed.path, resumed.steps, resumed.settings["batch_size"]) == (stopped.path, 2, 2)


def test_another_image_size_gets_the_usual_model():
    run = foveal.train(task="mae", image_size=32, dry_run=True)
    assert (run.settings["data"], run.settings["model"]) == ("builtin:digits", "mae_base")


def test_a_named_model_gets_the_usual_defaults():
    run = foveal.train(task="regression", model="small_cnn", dry_run=True)
    assert (run.settings["data"], run.settings["model_args"]) == ("builtin:areas", {})


def test_the_word_tokenizer_knows_only_the_training_sentences():
    config, tokenizer = word_encoder(["The red cup", "the cup, left"], 5)
    assert tokenizer.encode("RED dog").tokens == ["red", "[UNK]", "[PAD]", "[PAD]", "[PAD]"]
    assert tokenizer.encode("red dog").attention_mask == [1, 1, 0, 0, 0]
    assert config["vocab_size"] == 7


def test_bad_requests_are_refused(cli):
    Path("mine").mkdir()
    Path("mine/a.txt").write_text("a")
    assert "already exists" in cli("data", "boxes", "--out", "mine").err
    assert [path.name for path in Path("mine").iterdir()] == ["a.txt"]
    assert "Did you mean 'builtin:boxes'?" in cli("data", "box").err
    assert "has no effect" in cli("check", "builtin:masks", "--segmentation.ignore", "1").err
    assert "builtin:boxes" in cli("data").out
