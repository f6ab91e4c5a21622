"""A stand-in must give the bits of the library's model, and leave to it what it cannot honour."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import foveal
from foveal.config.options import InferenceOptions
from foveal.engine.snapshot import copy_weights
from foveal.inference.load import load_predictor
from foveal.models.backbone import all_maps, as_backbone
from foveal.models.blank import BlankParameters
from foveal.models.config import ModelConfig
from foveal.models.ref import use_channels_last
from foveal.models.stand_ins import find_stand_in
from foveal.models.stand_ins.resnet import RESNETS
from foveal.models.transformers_parts import fetch_config
from foveal.models.weights import load_weights
from tests.dense_support import tiny_dinov2
from tests.models.backbones import write_backbone
from tests.support import REPOSITORY


def stand_in(name, task="classification", **args):
    card = {"task": task, "architecture": name, "model_args": args, "classes": ()}
    return find_stand_in(ModelConfig.parse(card | {"preprocessing": {}}))


def has_stand_in(module):
    return any("stand_ins" in type(part).__module__ for part in module.modules())


@torch.no_grad()
def assert_same_bits(library, architecture, shapes):
    # Fresh norms and scales are all alike, and would hide a mix-up.
    for tensor in library.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.3, 0.8)
    with BlankParameters():
        own = architecture.build({"num_classes": 3})
    load_weights(own, copy_weights(library, is_main=True), "the library's", "required")
    for model in (own, library):
        use_channels_last(model.eval())
    for shape in shapes:
        images = torch.randn(2, *shape, 3).permute(0, 3, 1, 2)
        ours, theirs = ([model(images), *all_maps(model, images)] for model in (own, library))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert [each["reduction"] for each in own.feature_info] == [
        each["reduction"] for each in library.feature_info
    ]


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50"])
def test_a_resnet_gives_timms_bits(name):
    assert_same_bits(foveal.create_model(name, num_classes=3), stand_in(name), [(40, 70)])


@pytest.mark.parametrize("name", RESNETS)
def test_each_resnet_has_timms_tensors(name):
    with torch.device("meta"):
        models = stand_in(name).build({"num_classes": 3}), foveal.create_model(name, num_classes=3)
    ours, theirs = ({k: v.shape for k, v in model.state_dict().items()} for model in models)
    assert ours == theirs


@pytest.mark.parametrize("is_mixed", [False, True])
def test_dinov2_gives_transformers_bits(is_mixed):
    name = write_backbone("hub")
    library = foveal.create_model(name, "pretrained", 3)
    with torch.autocast("cpu", enabled=is_mixed):
        shapes = [(16, 16), (8, 32), (27, 27)]
        assert_same_bits(library, stand_in(name, config=fetch_config(name)), shapes)


def test_anything_unusual_is_left_to_the_library():
    config = fetch_config(name := write_backbone("hub"))
    for change in ({"use_swiglu_ffn": True}, {"hidden_act": "relu"}, {"head_dim": 2}):
        assert stand_in(name, config=config | change) is None
    assert stand_in(name, config=[]) is None
    assert stand_in(name, config=config, num_hidden_layers=1) is None
    assert stand_in("resnet18", output_stride=8) is None
    assert stand_in("resnet18", task="mine") is None
    assert stand_in("resnet18d") is None
    assert stand_in("resnet18.mine:build") is None


@pytest.mark.parametrize(
    ("model", "probe"), [("dinov2", "attentive"), ("dinov2", "fused"), ("resnet18", "none")]
)
def test_predict_writes_what_the_librarys_model_answers(photos, cli, model, probe):
    name = tiny_dinov2(Path("hub").resolve()) if model == "dinov2" else model
    fields = {"image_size": 42, "steps": 1, "batch_size": 4, "precision": "fp32", "device": "cpu"}
    fields |= {} if model == "dinov2" else {"weights": "none"}
    run = foveal.train(data=photos, model=name, probe=probe, **fields).path
    assert has_stand_in(
        load_predictor(str(run), InferenceOptions(), only_answers=True).model.module
    )
    library = foveal.load(run)
    assert not has_stand_in(library.module)
    assert cli("predict", run, photos / "val", "--out", "answers.jsonl").status == 0
    rows = map(json.loads, Path("answers.jsonl").read_text().splitlines())
    assert [(row["label"], row["confidence"]) for row in rows] == [
        (each.label, each.confidence) for each in library.predict(photos / "val")
    ]


@pytest.mark.parametrize("kind", ["probe", "probe-transformers-5.3.0"])
def test_the_first_releases_names_load(kind):
    folder = REPOSITORY / "tests/formats/54e9e3a" / kind / "finished"
    ours, theirs = (
        load_predictor(str(folder), InferenceOptions(device="cpu"), only_answers=only).model.module
        for only in (True, False)
    )
    assert has_stand_in(ours)
    assert torch.equal(ours(images := torch.randn(2, 3, 28, 28)), theirs(images))


def test_a_size_that_cannot_work_is_still_refused(cli, photos):
    folder = REPOSITORY / "tests/formats/54e9e3a/probe/finished"
    done = cli("predict", folder, photos, "--image-size", 1)
    assert done.status == 2
    assert "cannot take images of 1 pixels" in done.err


def test_blank_parameters_leave_buffers_random():
    with BlankParameters():
        layer, buffer = nn.Linear(4, 4), nn.init.normal_(torch.empty(4))
    assert not layer.weight.any()
    assert not layer.bias.any()
    assert buffer.all()


@pytest.mark.parametrize("name", ["resnet18", "dinov2"])
def test_an_empty_trial_finds_the_same_backbone(name):
    args = {}
    if name == "dinov2":
        args["config"] = fetch_config(name := write_backbone("hub"))
    bodies = stand_in(name, **args).build({"num_classes": 0}), foveal.create_model(name, None, 0)
    ours, theirs = (
        (each.indices, each.channels, each.strides, sum(map(torch.numel, each.parameters())))
        for each in (as_backbone(body, name, 64) for body in bodies)
    )
    assert ours == theirs
