import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import foveal
from tests.support import TINY, StopAt, assert_same_run, weights_of, write_class_folders


def test_the_same_call_continues_and_another_recipe_gets_its_own_folder(photos):
    first = foveal.train(**TINY, data=photos, steps=6, hooks=[StopAt(2)])
    again = foveal.train(**TINY, data=photos, steps=6, log_every=1, hooks=[StopAt(1)])
    assert (again.path, again.status) == (first.path, "finished")
    assert foveal.train(**TINY, data=photos, steps=6, lr=0.1).path != first.path


def test_open_fields_keep_their_frozen_values(photos):
    foveal.train(**TINY, data=photos, steps=6, lr=0.123, out="run", hooks=[StopAt(2)])
    assert foveal.train(out="run").settings["lr"] == 0.123


def test_other_settings_are_refused_and_shown(photos):
    foveal.train(**TINY, data=photos, steps=6, lr=0.1, out="run", hooks=[StopAt(2)])
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file()}
    with pytest.raises(foveal.InputError, match=r"lr: 0\.1 -> 0\.2"):
        foveal.train(lr=0.2, out="run")
    assert before == {path: path.read_bytes() for path in before}


def test_data_may_move_but_not_change(photos):
    shutil.copytree(photos, "here")
    run = foveal.train(**TINY, data="here", steps=6, hooks=[StopAt(2)])
    Path("here").rename("there")

    image = Path("there/train/red/0.png")
    content = image.read_bytes()
    image.write_bytes(content[:-20] + bytes(20))
    with pytest.raises(foveal.InputError, match="other names or contents"):
        foveal.train(data="there", out=run.path)
    image.unlink()
    with pytest.raises(foveal.InputError, match=r"36 -> 35 samples \(red 12 -> 11\)"):
        foveal.train(data="there", out=run.path)
    image.write_bytes(content)

    assert foveal.train(**TINY, data="there", steps=6).path == run.path
    assert_same_run(run, foveal.train(**TINY, data=photos, steps=6, out="unbroken"))


def test_other_data_of_the_same_name_gets_its_own_folder(tmp_path):
    folders = [write_class_folders(tmp_path / str(n) / "pics", {"a": 3, "b": 3}, n) for n in (0, 1)]
    assert len({foveal.train(**TINY, data=data, steps=1).path for data in folders * 2}) == 2


def test_a_folder_of_other_things_is_not_overwritten(photos):
    Path("mine/best").mkdir(parents=True)
    with pytest.raises(foveal.InputError, match="would overwrite"):
        foveal.train(**TINY, data=photos, out="mine")


def test_a_finished_run_without_checkpoints_is_not_trained_over(photos):
    foveal.train(**TINY, data=photos, steps=2, out="run")
    shutil.rmtree("run/checkpoints")
    with pytest.raises(foveal.InputError, match="has finished"):
        foveal.train(out="run")


def test_a_run_starts_from_another_and_outlives_it(photos, tmp_path):
    first = foveal.train(**TINY, data=photos, steps=4, out="first")
    before = weights_of(first, "best")
    renamed = write_class_folders(tmp_path / "renamed", {"x": 4, "y": 4, "z": 4})
    foveal.train(data=renamed, weights="first", steps=2, lr=1e-9, out="second", hooks=[StopAt(1)])
    shutil.rmtree("first")
    after = weights_of(foveal.train(out="second"))
    torch.testing.assert_close(after["stages.0.1.weight"], before["stages.0.1.weight"])
    assert not torch.allclose(after["head.weight"], before["head.weight"])


def test_a_users_architecture_is_imported_only_when_named_again(photos, monkeypatch):
    Path("own_net.py").write_text(
        "from torch import nn\n"
        "def make(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, num_classes))\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = foveal.train(data=photos, model="own_net:make", image_size=12, steps=3)
    del sys.modules["own_net"]
    with pytest.raises(foveal.InputError, match="--model own_net:make"):
        foveal.load(run)
    with pytest.raises(foveal.InputError, match="--model own_net:make"):
        foveal.train(data=photos, weights=run.path)
    assert "own_net" not in sys.modules
    assert foveal.load(run, model="own_net:make").evaluate(photos) == run.metrics


def test_a_timm_model_is_stored_with_its_size_and_preprocessing(photos):
    args = {"patch_size": 4, "embed_dim": 12, "depth": 1}
    name = "vit_tiny_patch16_224"
    run = foveal.train(
        data=photos, model=name, model_args=args, weights="none", image_size=16, steps=2
    )
    config = json.loads((run.path / "best" / "config.json").read_text())
    assert config["classes"] == ["blue", "green", "red"]
    assert config["preprocessing"]["mean"] == [0.5, 0.5, 0.5]
    assert foveal.load(run).evaluate(photos) == run.metrics


def test_a_recipe_object_trains_and_names_a_misspelt_field(photos):
    assert foveal.train(foveal.Recipe(**TINY, data=photos, epochs=9), steps=2).steps == 2
    with pytest.raises(foveal.InputError, match=r"Did you mean 'augment\.flip'"):
        foveal.Recipe(augment={"flips": 0})


def test_a_run_that_failed_at_once_keeps_its_recipe_unless_given_another(photos, cli):
    with pytest.raises(foveal.RunError):
        foveal.train(**TINY, data=photos, steps=1, lr=1e300, out="run")
    assert (cli("resume", "run").status, cli("train", "--out", "run").status) == (1, 1)
    assert cli("resume", "run", "--lr", 0.1).status == 0
    assert foveal.load("run").classes == ("blue", "green", "red")


def test_a_run_folder_may_bear_its_models_name(photos, cli):
    foveal.train(**TINY, data=photos, steps=4, out="small_cnn", hooks=[StopAt(2)])
    assert cli("resume", "small_cnn").status == 0
