"""`foveal.check`, and what the public functions say to an argument of the wrong type."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch import nn

import foveal
from tests.support import TINY, Regression, mlp, points, write_class_folders

WRONG = [object(), np.zeros((40, 40)), [object()]]
FIELDS = [name for name in foveal.Recipe.field_names() if name not in ("data", "val_data")]


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    return foveal.train(**TINY, data=photos, steps=2, out=tmp_path_factory.mktemp("run")).path


def test_check_gives_what_the_command_prints(photos, cli):
    report = foveal.check(photos, task="mae")
    flags = ("check", photos, "--task", "mae")
    assert report == json.loads(cli(*flags, "--json").out)
    assert f"{report!r}\n" == cli(*flags).out
    assert (report.task, report.images) == ("mae", {"train": 36, "val": 12})
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


def test_check_raises_for_data_that_train_would_refuse_and_keeps_its_findings():
    write_class_folders(Path("few"), {"red": 1, "green": 1})
    Path("few/blue").mkdir()
    Path("few/blue/1.png").write_bytes(b"?")
    with pytest.raises(foveal.InputError, match="No image can be held out") as raised:
        foveal.check("few")
    assert [each["path"] for each in raised.value.report.problems] == ["few/blue/1.png"]


def test_a_wrong_type_is_named_briefly_with_its_argument(run, photos):
    model, image = foveal.load(run), next(photos.rglob("*.png"))
    loading = ("task", "weights", "weights_key", "model", "device", "batch_size", "image_size")
    calls = [
        (foveal.train, TINY | {"data": photos}, ("data", "val_data", "hooks", *FIELDS)),
        (foveal.train, {"out": run}, ("data", "exclude", "lr", "distill.teacher", "image_size")),
        (lambda recipe: foveal.train(recipe), {}, ["recipe"]),
        (foveal.Recipe, {}, ("data", "task", "model", "augment")),
        (
            lambda source, **options: foveal.load(source, **options),
            {"source": run},
            ("source", *loading),
        ),
        (foveal.check, {"data": photos}, ("data", "deep", "out", "device", "task", "columns")),
        (model.predict, {"paths": image}, ("paths", "text", "top_k", "unfamiliar")),
        (model.embed, {}, ["paths"]),
        (model.evaluate, {"data": photos}, ("data", "split", "classes", "columns")),
        (foveal.read_image, {"path": image}, ("path", "pixel_range", "bands")),
        (
            foveal.create_model,
            {"name": "small_cnn"},
            ("name", "weights", "num_classes", "weights_key"),
        ),
        (
            foveal.Trainer,
            {"model": mlp(), "task": Regression(), "train_data": points(4)},
            ("task", "hooks", "lr"),
        ),
    ]
    failures = []
    for function, sound, names in calls:
        for name, value in ((name, value) for name in names for value in WRONG):
            if value is not WRONG[0] and (name == "paths" or len(names) > 20):
                continue
            try:
                function(**sound | {name: value})
                failures.append((name, type(value), "accepted"))
            except Exception as error:
                is_clear = isinstance(error, foveal.InputError) and name.split(".")[-1] in str(
                    error
                )
                if not is_clear or len(str(error)) > 250:
                    failures.append((name, type(value), repr(error)[:200]))
    assert not failures, "\n".join(map(str, failures))


def test_numpys_numbers_are_settings_too(photos):
    run = foveal.train(**TINY, data=photos, steps=np.int64(2), mean=np.full(3, 0.5), dry_run=True)
    assert (run.settings["steps"], run.settings["mean"]) == (2, [0.5, 0.5, 0.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: foveal.load(nn.ReLU()), "source takes a run, .* but was given a torch.ReLU"),
        (lambda: foveal.read_image(3), "path takes the path of an image file, .* the int 3"),
        (lambda: foveal.train(data=points(4)), "a torch.TensorDataset. foveal.Trainer takes"),
        (lambda: foveal.train(pd.DataFrame()), r"foveal.train\(data=...\)"),
        (lambda: foveal.train(hooks=foveal.Hook()), "a list of foveal.Hook"),
        (lambda: foveal.train(hooks=[foveal.Hook]), "was given the class Hook"),
        (
            lambda: foveal.train(lr=nn.Linear(2, 2)),
            "lr cannot be a torch.Linear. It should be a number",
        ),
        (lambda: foveal.Trainer("resnet18", Regression(), points(4)), "the str 'resnet18'"),
    ],
)
def test_the_message_says_what_was_given_and_what_is_taken(call, message):
    with pytest.raises(foveal.InputError, match=message):
        call()
