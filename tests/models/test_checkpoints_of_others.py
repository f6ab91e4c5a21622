"""Checkpoints as other trainers write them: wrapped, prefixed, and with several sets of weights."""

import argparse
import dataclasses
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import foveal
from tests.referring_support import tiny_cgformer, write_mask_table
from tests.support import TINY, StopAt, assert_same_run, assert_same_weights, weights_of

SIZES = {"img_size": 32, "num_classes": 3}


def vit(seed):
    torch.manual_seed(seed)
    return dict(timm.create_model("test_vit", **SIZES).state_dict())


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def loaded(content, **options):
    torch.save(content, "weights.pth")
    return dict(foveal.create_model("test_vit", "weights.pth", **SIZES, **options).state_dict())


def adam_state():
    optimizer = torch.optim.Adam(
        parameters := [torch.zeros(2, requires_grad=True) for _ in range(99)]
    )
    sum(parameters).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


ONE_SET = {
    "net": lambda w: {"net": w, "epoch": 3},
    "teacher": lambda w: {"teacher": prefixed("backbone.", w)},
    "lightning": lambda w: {"state_dict": prefixed("net.", w) | {"loss.weight": torch.ones(3)}},
    "compiled blocks": lambda w: {k.replace(".0.", ".0._orig_mod."): v for k, v in w.items()},
    "any entry": lambda w: {"run": {"mine": w}, "best": torch.tensor(0.9), "opt": adam_state()},
    "any prefix": lambda w: prefixed("a._orig_mod.b.module.", w),
    "settings under model": lambda w: {"model": {"name": "vit"}, "state_dict": w},
    "a separate head": lambda w: {k if "head" in k else f"trunk.{k}": v for k, v in w.items()},
    "beside a loss": lambda w: {"model": w, "loss": {"center": torch.ones(3)}, "o": adam_state()},
}


@pytest.mark.parametrize("form", ONE_SET)
def test_any_wrapper_or_prefix_is_seen_through(form, caplog):
    assert_same_weights(loaded(ONE_SET[form](vit(0))), vit(0))
    assert "several sets" not in caplog.text


# The file, from the set that is taken and the other; and the keys of both.
TWO_SETS = {
    "timm": (lambda a, b: {"state_dict_ema": b, "state_dict": a}, "state_dict", "state_dict_ema"),
    "deit": (lambda a, b: {"model": a, "model_ema": prefixed("module.", b)}, "model", "model_ema"),
    "net": (lambda a, b: {"ema": b, "net": a}, "net", "ema"),
    "dino": (
        lambda a, b: {
            "student": prefixed("module.backbone.", b),
            "teacher": prefixed("backbone.", a),
        },
        "teacher.backbone",
        "student.module.backbone",
    ),
    "lightning": (
        lambda a, b: {"state_dict": prefixed("ema.module.", b) | prefixed("model.", a)},
        "model",
        "ema.module",
    ),
    "moco": (
        lambda a, b: {"state_dict": prefixed("module.q.", a) | prefixed("module.k.", b)},
        "module.q",
        "module.k",
    ),
}


@pytest.mark.parametrize("form", TWO_SETS)
def test_the_set_that_is_taken_is_named_and_the_key_takes_the_other(form, caplog):
    write, taken, other = TWO_SETS[form]
    assert_same_weights(loaded(content := write(vit(0), vit(1))), vit(0))
    assert caplog.text.count(f"'{taken}' is taken. For another, give --weights-key {other} (") == 1
    caplog.clear()
    for key in {other, other.removesuffix(".module.backbone")}:
        assert_same_weights(loaded(content, weights_key=key), vit(1))
    assert_same_weights(loaded(content, weights_key=taken), vit(0))
    assert "several sets" not in caplog.text


def test_of_two_models_the_one_that_fits_is_taken():
    narrow = {name: tensor[:1] for name, tensor in vit(1).items()}
    assert_same_weights(loaded({"teacher": narrow, "student": vit(0)}), vit(0))


def test_the_key_takes_a_prefix_in_safetensors():
    save_file(prefixed("student.", vit(0)) | prefixed("teacher.", vit(1)), "w.safetensors")
    model = foveal.create_model("test_vit", "w.safetensors", weights_key="student", **SIZES)
    assert_same_weights(dict(model.state_dict()), vit(0))


def test_a_prefix_is_removed_before_a_model_renames_its_keys():
    sizes = {"img_size": 32, "depth": 1, "num_classes": 3}
    model = foveal.create_model("mae_tiny", **sizes)
    theirs = {k.removeprefix("encoder."): v for k, v in model.state_dict().items()}
    torch.save({"net": prefixed("vit_model.", theirs)}, "weights.pth")
    again = foveal.create_model("mae_tiny", "weights.pth", **sizes)
    assert_same_weights(again.state_dict(), model.state_dict())


def test_a_cgformer_takes_its_backbone_from_the_set_named(text_encoder):
    settings = tiny_cgformer(text_encoder) | {"steps": 1, "lr": 1e-9}
    settings["model_args"] = {"text_encoder": str(text_encoder), "backbone": "test_resnet"}
    settings["model"] = "cgformer_small"
    raw, ema = (timm.create_model("test_resnet").state_dict() for _ in "ab")
    torch.save({"net": raw, "ema": prefixed("wrapped.", ema)}, "both.pth")
    settings |= {"weights": "both.pth", "weights_key": "ema"}
    run = foveal.train(**settings, data=write_mask_table(Path("data")))
    first = next(iter(ema))
    torch.testing.assert_close(weights_of(run)[f"backbone.body.{first}"], ema[first])


@pytest.fixture
def two_sets():
    """A checkpoint whose raw weights always answer blue, and whose averaged ones red."""
    raw, average = vit(0), vit(1)
    raw["head.bias"][0] = average["head.bias"][2] = 50
    torch.save({"epoch": 9, "state_dict": raw, "state_dict_ema": average}, "best.pth.tar")
    return average


def test_every_command_takes_the_key(two_sets, photos, cli):
    model = ["test_vit", "--weights", "best.pth.tar", "--image-size", 32]
    key, image = ["--weights-key", "state_dict_ema"], photos / "val/red/0.png"
    plain = cli("predict", *model[:1], image, *model[1:])
    assert plain.out.split()[1] == "0"
    assert plain.err.count("--weights-key state_dict_ema") == 1
    assert cli("predict", *model[:1], image, *model[1:], *key).out.split()[1] == "2"
    scores = json.loads(cli("eval", *model, *key, "--data", photos, "--json", "--details").out)
    assert [each["recall"] for each in scores["per_class"]] == [0, 0, 100]
    opened = foveal.load("test_vit", weights="best.pth.tar", weights_key=key[1], image_size=32)
    assert_same_weights(dict(opened.module.state_dict()), two_sets)


@pytest.mark.slow
def test_export_takes_the_key(cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    raw, ema = (foveal.create_model("small_cnn", None, 3, width=4).state_dict() for _ in "ab")
    raw["head.bias"][0] = ema["head.bias"][2] = 50
    torch.save({"model": raw, "model_ema": ema}, "both.pth")
    flags = "--weights both.pth --weights-key model_ema --model-args width=4 --image-size 16"
    assert cli("export", "small_cnn", *flags.split()).status == 0
    images = {"image": np.zeros((1, 3, 16, 16), np.float32)}
    assert onnxruntime.InferenceSession("model.onnx").run(None, images)[0].argmax() == 2


def test_a_run_starts_from_the_set_named_and_resumes_without_the_file(two_sets, photos):
    recipe = {"data": photos, "model": "test_vit", "image_size": 32, "steps": 2, "lr": 1e-9}
    recipe |= {"weights": "best.pth.tar", "weights_key": "state_dict_ema", "batch_size": 8}
    whole = foveal.train(**recipe, out="whole")
    assert_same_weights(weights_of(whole), two_sets, 1e-6)
    foveal.train(**recipe, out="parts", hooks=[StopAt(1)])
    Path("best.pth.tar").unlink()
    assert_same_run(foveal.train(**recipe, out="parts"), whole)


def test_a_key_that_does_nothing_is_refused(two_sets, photos):
    run = foveal.train(**TINY, data=photos, steps=1, out="run")
    key = {"weights_key": "model_ema"}
    for call in (
        lambda: foveal.create_model("small_cnn", **key),
        lambda: foveal.create_model("resnet18", "pretrained", **key),
        lambda: foveal.load(run, **key),
        lambda: foveal.load("resnet18", weights="pretrained", **key),
        lambda: foveal.train(**TINY, data=photos, **key),
        lambda: foveal.train(data=photos, weights=run.path, **key),
        lambda: foveal.train(data=photos, task="mae", **key),
    ):
        with pytest.raises(foveal.InputError, match="weights_key has no effect"):
            call()


def test_a_key_that_the_file_lacks_or_has_twice_is_refused():
    with pytest.raises(foveal.InputError, match=r"mean 'model_ema'.*under: model, model_ema"):
        loaded({"model": vit(0), "model_ema": vit(1)}, weights_key="model_em")
    with pytest.raises(foveal.InputError, match=r"any of a\.net, b\.net"):
        loaded({"a": {"net": vit(0)}, "b": {"net": vit(1)}}, weights_key="net")


@pytest.mark.parametrize("share", [0, 0.5])
def test_few_matching_keys_are_refused_under_any_prefix(share):
    some = dict(list(vit(0).items())[: int(share * len(vit(0)))])
    with pytest.raises(foveal.InputError, match="does not fit"):
        loaded({"net": prefixed("trunk.", some) | {"other.weight": torch.ones(2)}})


def test_a_checkpoint_that_holds_itself_is_read_in_bounded_time():
    content = {"state_dict": vit(0), "links": {}}
    content["links"] |= dict.fromkeys("abc", content["links"])
    assert_same_weights(loaded(content), vit(0))


class EasyDict(dict):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    lr: float


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        argparse.Namespace(out=Path("runs"), best=np.float64(1), mean=np.ones(3)),
        EasyDict(model=EasyDict(name="vit"), history=defaultdict(list, loss=[np.float32(1)])),
        Slotted(0.1),
    ],
    ids=["namespace", "dictionaries", "slots"],
)
def test_settings_of_any_class_are_passed_over(settings, zipped):
    torch.save({"net": vit(0), "args": settings}, "w.pth", _use_new_zipfile_serialization=zipped)
    model = foveal.create_model("test_vit", "w.pth", **SIZES)
    assert_same_weights(dict(model.state_dict()), vit(0))


@pytest.mark.parametrize(
    ("stored", "asked", "sizes"),
    [
        ("vim_tiny_stride8", "vim_tiny", {}),
        ("vim_tiny", "vim_tiny_stride8", {}),
        ("vit_tiny_patch16_384", "vit_tiny_patch16_224", {}),
        ("vim_tiny", "vim_tiny", {"img_size": 64}),
    ],
)
def test_a_position_table_of_another_variants_size_is_named(stored, asked, sizes, caplog):
    torch.save({"model": foveal.create_model(stored, depth=1).state_dict()}, "other.pth")
    foveal.create_model(asked, "other.pth", depth=1, **sizes)
    assert (f"the size of that of '{stored}'" in caplog.text) == (stored != asked)


def test_the_wrong_variant_is_named_under_a_prefix_and_at_another_size():
    with torch.device("meta"):
        shapes = timm.create_model("vit_small_patch16_224", img_size=96).state_dict()
    weights = {key: torch.zeros(()).expand(tensor.shape) for key, tensor in shapes.items()}
    torch.save({"teacher": prefixed("backbone.", weights)}, "other.pth")
    with pytest.raises(foveal.InputError, match="looks like 'vit_small_patch16_224'"):
        foveal.create_model("vit_tiny_patch16_224", "other.pth")
