import argparse
import subprocess
import sys
import types
from pathlib import Path

import pytest
import timm
import torch

import foveal
from tests.models.test_internimage import MICRO as INTERNIMAGE
from tests.models.test_vim import MICRO as VIM
from tests.support import (
    TINY,
    StopAt,
    assert_same_run,
    assert_same_weights,
    weights_of,
    write_class_folders,
)

BOTH = pytest.mark.parametrize(
    ("name", "sizes"), [("vim_tiny", VIM), ("internimage_s", INTERNIMAGE)]
)
PARAMETERS = {
    "vim_tiny": 7_148_008,
    "vim_tiny_stride8": 7_250_344,
    "vim_small": 25_796_584,
    "vim_small_stride8": 26_001_256,
    "vim_base": 97_598_440,
    "internimage_t": 29_918_424,
    "internimage_s": 50_079_880,
    "internimage_b": 97_461_832,
    "internimage_l": 223_334_810,
    "internimage_xl": 334_819_780,
    "internimage_h": 1_089_636_760,
    "internimage_g": 3_076_373_352,
}


def publish(hub, name, stored, **options):
    repository, file = {
        "vim_tiny": ("hustvl/Vim-tiny-midclstok", "vim_t_midclstok_76p1acc.pth"),
        "internimage_s": ("OpenGVLab/InternImage", "internimage_s_1k_224.pth"),
    }[name]
    Path("authors").mkdir()
    torch.save(stored, Path("authors", file), **options)
    hub.push(repository, "authors")


@pytest.mark.parametrize("name", PARAMETERS)
def test_published_parameter_counts(name):
    with torch.device("meta"):
        model = foveal.create_model(name)
    assert sum(weight.numel() for weight in model.parameters()) == PARAMETERS[name]


@BOTH
def test_a_pass_reads_nothing_back_from_the_device(name, sizes):
    model = foveal.create_model(name, **sizes).to("meta")
    model(torch.empty(2, 3, 32, 32, device="meta")).sum().backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


@BOTH
def test_timm_creates_them_with_stage_features(name, sizes):
    images = torch.randn(2, 3, 32, 32)
    model = timm.create_model(name, num_classes=0, **sizes)
    assert model(images).shape == (2, model.num_features)
    assert timm.data.resolve_data_config(model=model)["input_size"] == (3, 224, 224)
    backbone = timm.create_model(name, features_only=True, out_indices=(0, -1), **sizes)
    info = zip(backbone.feature_info.channels(), backbone.feature_info.reduction(), strict=True)
    assert [m.shape for m in backbone(images)] == [(2, c, 32 // r, 32 // r) for c, r in info]


@pytest.mark.slow
def test_timm_knows_them_when_it_is_imported_second():
    program = "import foveal, timm; assert timm.is_model('vim_small')"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def yacs_node(monkeypatch):
    """Pickles as the settings in InternImage's checkpoints do."""
    node = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    for name in ("yacs", "yacs.config"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(CfgNode=node))
    settings = node(MODEL=node(NAME="intern_image"))
    settings.__dict__["__immutable__"] = True
    return settings


@pytest.mark.parametrize("zipped", [True, False])
@BOTH
def test_pretrained_fetches_the_authors_file(name, sizes, zipped, yacs_node, hub, photos):
    weights = dict(foveal.create_model(name, **sizes).state_dict())
    stored = {
        "model": weights,
        "model_ema": {},
        "args": argparse.Namespace(lr=1),
        "config": yacs_node,
    }
    publish(hub, name, stored, _use_new_zipfile_serialization=zipped)

    assert_same_weights(
        dict(foveal.create_model(name, "pretrained", **sizes).state_dict()), weights
    )
    assert_same_weights(
        dict(timm.create_model(name, pretrained=True, **sizes).state_dict()), weights
    )
    run = foveal.train(data=photos, model=name, model_args=sizes, image_size=32, steps=1, lr=1e-9)
    first = next(iter(weights))
    torch.testing.assert_close(weights_of(run)[first], weights[first])


def test_the_conversion_for_transformers_loads():
    weights = dict(foveal.create_model("internimage_s", **INTERNIMAGE).state_dict())
    torch.save(
        {f"model.{k}".replace("gamma", "layer_scale"): v for k, v in weights.items()}, "hf.bin"
    )
    assert_same_weights(
        dict(foveal.create_model("internimage_s", "hf.bin", **INTERNIMAGE).state_dict()), weights
    )
    with pytest.raises(foveal.InputError, match="does not fit"):
        foveal.create_model("internimage_s", "hf.bin", **INTERNIMAGE, layer_scale=0)


@pytest.mark.parametrize(
    ("stored", "asked"),
    [("vim_small", "vim_tiny"), ("internimage_t", "vim_tiny"), ("resnet34", "resnet18")],
)
def test_the_wrong_variant_is_named(stored, asked):
    with torch.device("meta"):
        shapes = foveal.create_model(stored, num_classes=3).state_dict()
    torch.save(
        {key: torch.zeros(()).expand(tensor.shape) for key, tensor in shapes.items()}, "other.pth"
    )
    with pytest.raises(foveal.InputError, match=f"looks like '{stored}', not '{asked}'"):
        foveal.create_model(asked, "other.pth")


def test_fine_tuning_keeps_the_rows_of_known_classes(photos, tmp_path):
    head = weights_of(foveal.train(**TINY, data=photos, steps=2, out="first"), "best")[
        "head.weight"
    ]
    again = {
        "steps": 1,
        "lr": 1e-9,
        "data": write_class_folders(tmp_path / "two", {"blue": 3, "red": 3}),
    }
    torch.testing.assert_close(
        weights_of(foveal.train(**again, weights="first"))["head.weight"], head[[0, 2]]
    )
    Path("rows.txt").write_text("1\n-1\n")
    mapped = weights_of(foveal.train(**again, weights="first", head_rows="rows.txt"))["head.weight"]
    torch.testing.assert_close(mapped[0], head[1])
    assert not torch.allclose(mapped[1], head[2])


@pytest.mark.parametrize(
    "technique",
    [
        {"precision": "bf16", "activation_checkpointing": True, "workers": 1},
        {"optimizer": "adahessian", "lr": 1e-3},
    ],
    ids=["bf16", "second order"],
)
@BOTH
def test_they_train_and_resume_exactly(name, sizes, technique, photos):
    recipe = {
        "data": photos,
        "model": name,
        "weights": "none",
        "image_size": 32,
        "steps": 4,
        "batch_size": 4,
    }
    recipe |= {"model_args": sizes | {"drop_path_rate": 0.2}, **technique}
    foveal.train(**recipe, out="broken", hooks=[StopAt(2)])
    run = foveal.train(**recipe, out="unbroken")
    assert_same_run(foveal.train(out="broken"), run)
    assert foveal.load(run).evaluate(photos) == run.metrics


@BOTH
def test_a_model_cast_to_bf16_trains(name, sizes):
    model = foveal.create_model(name, **sizes, drop_path_rate=0.5).bfloat16()
    assert model(torch.randn(2, 3, 32, 32).bfloat16()).dtype == torch.bfloat16


def test_published_weights_under_another_class_position_bring_a_notice(hub, caplog):
    publish(hub, "vim_tiny", foveal.create_model("vim_tiny", **VIM).state_dict())
    foveal.create_model("vim_tiny", "pretrained", **VIM, class_token="first")
    assert "class_token = middle" in caplog.text
