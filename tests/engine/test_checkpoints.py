import random
import shutil
from pathlib import Path

import pytest
from torch import nn

import foveal
from tests.support import (
    StopAt,
    assert_same_run,
    assert_same_weights,
    fit,
    lines_of,
    mlp,
    points,
    weights_of,
)


def train(out, **settings):
    settings = {"save_every": 3, "eval_every": 2, "log_every": 4, **settings}
    return fit(mlp(nn.BatchNorm1d(16)), val=points(5, seed=1), out=out, **settings)


def saved(out):
    return sorted(int(path.name[5:]) for path in Path(out).glob("checkpoints/step-*"))


def cut(path, chance):
    path.write_bytes(path.read_bytes()[: chance.randrange(path.stat().st_size - 1)])


def flip(path, chance):
    content = bytearray(path.read_bytes())
    content[chance.randrange(len(content) - 1)] ^= 1 << chance.randrange(8)
    path.write_bytes(content)


def remove(path, _chance):
    path.unlink()


@pytest.mark.parametrize("damage", [cut, flip, remove])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(damage, capsys):
    unbroken, chance = train("unbroken"), random.Random(0)
    train("stopped", hooks=[StopAt(8)])
    for file in sorted(Path("stopped/checkpoints/step-00000008").iterdir()):
        out = Path(shutil.copytree("stopped", file.name))
        damage(out / file.relative_to("stopped"), chance)
        capsys.readouterr()
        assert_same_run(train(out), unbroken)
        notices = capsys.readouterr().err
        assert "step-00000008 is damaged" in notices
        assert "Resuming after step 6" in notices


def test_with_every_checkpoint_damaged_nothing_is_overwritten():
    train("run", hooks=[StopAt(8)])
    best = weights_of("run", "best")
    for path in Path("run").glob("checkpoints/*/model.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(foveal.InputError, match="Every checkpoint"):
        train("run")
    assert_same_weights(weights_of("run", "best"), best)
    assert saved("run") == [6, 8]


def test_best_goes_back_with_the_checkpoint():
    train("early", hooks=[StopAt(6)])
    train("run", hooks=[StopAt(8)])
    shutil.rmtree("run/checkpoints/step-00000008")
    train("run", hooks=[StopAt(7)])
    assert_same_weights(weights_of("run", "best"), weights_of("early", "best"))


def test_checkpoints_come_by_steps_and_by_the_clock_and_the_newest_stay():
    assert saved(train("steps")) == [9, 12]
    assert saved(train("more", keep_checkpoints=3)) == [6, 9, 12]
    assert saved(train("end", save_every=0)) == [12]
    assert saved(train("clock", save_every=0, save_minutes=1e-9)) == [10, 12]


def test_a_finished_run_is_left_alone_unless_extended():
    first = train("run")
    weights = weights_of(first)
    recipe = Path("run/recipe.toml").read_text()
    assert train("run") == first
    train("run", micro_batch=4)
    assert Path("run/recipe.toml").read_text() == recipe
    assert_same_weights(weights_of("run"), weights)
    with pytest.raises(foveal.InputError, match="--extend"):
        train("run", steps=20)
    with pytest.raises(foveal.InputError, match="would not extend"):
        train("run", steps=8, extend=True)
    assert train("run", steps=20, extend=True).steps == 20
    assert [line["step"] for line in lines_of("run", "lr")] == [4, 8, 12, 16, 20]
