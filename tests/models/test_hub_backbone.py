"""Transformers' models as backbones and text encoders."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import foveal
from foveal.errors import InputError
from foveal.models.text import build_text_encoder, pretrained_text_tensors
from tests.models.backbones import write_backbone


def edit_config(folder, **entries):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_no_pretrained_model_takes_kernels_from_the_hub(text_encoder, monkeypatch):
    from transformers import PreTrainedModel

    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, on, *__: asked.append(on))
    foveal.create_model(write_backbone("hub"), "pretrained")
    pretrained_text_tensors(str(text_encoder), build_text_encoder(str(text_encoder)))
    assert len(asked) >= 2
    assert not any(asked)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "auto_map"])
def test_neither_a_config_nor_an_argument_can_name_code(key):
    name = write_backbone("hub")
    value = {"AutoModel": "nobody/none--code.Model"} if key == "auto_map" else "nobody/none"
    with pytest.raises(InputError, match=f"has no entry '{key}'"):
        foveal.create_model(name, **{key: value})
    edit_config("hub", **{key: value})
    backbone = foveal.create_model(name, "pretrained").backbone
    assert not backbone.use_kernels
    assert "nobody" not in str(vars(backbone.config))


@pytest.mark.parametrize("kind", ["rwkv", "yoso", "mra"])
def test_a_model_that_fetches_its_own_kernels_is_refused(kind):
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "vocab_size": 8}
    with pytest.raises(InputError, match="runs no downloaded code"):
        build_text_encoder({"model_type": kind, **sizes})


def test_a_config_cannot_have_timm_open_a_file():
    config = {"model_type": "timm_wrapper", "architecture": "test_resnet"}
    with pytest.raises(InputError, match="its name in timm"):
        foveal.create_model("hf:hub", config=config | {"model_args": {"checkpoint_path": "a.pth"}})


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_pickled_weights_run_no_code():
    name = write_backbone("hub")
    Path("hub/model.safetensors").unlink()
    torch.save({"weight": Touch()}, "hub/pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(InputError, match="plain tensors"):
        foveal.create_model(name, "pretrained")
    assert not Path("touched").exists()


@pytest.mark.parametrize("kind", ["vit", "deit", "beit", "dinov2", "dinov3", "clip", "convnext"])
def test_layers_are_numbered_from_the_embeddings_to_the_head(kind):
    model = foveal.create_model(write_backbone("hub", kind), num_classes=2)
    numbers = {name: model.layer_number(name) for name, _ in model.named_parameters()}
    assert set(numbers.values()) == {0, 1, 2, 3}
    assert numbers["head.weight"] == 3


@pytest.mark.parametrize("weights", [None, "pretrained"])
def test_the_depth_can_be_changed(weights):
    model = foveal.create_model(write_backbone("hub"), weights, num_hidden_layers=1)
    assert len(model.backbone.encoder.layer) == 1
