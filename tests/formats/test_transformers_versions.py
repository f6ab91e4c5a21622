"""A stored hf: model opens and resumes, whatever Transformers calls its parameters in memory."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.models.bert.modeling_bert import BertLayer
from transformers.models.dinov2.modeling_dinov2 import Dinov2Layer
from transformers.models.vit.modeling_vit import ViTLayer

import foveal
from foveal.engine.snapshot import copy_weights, pack_optimizer, restore_weights, unpack_optimizer
from foveal.errors import InputError
from tests.formats.released import answers, data_of
from tests.formats.test_first_release import PINNED, assert_ends_alike, assert_holds, copied, read
from tests.models.backbones import CONFIGS, write_backbone
from tests.support import StopAt, assert_same_run

KINDS = ["probe", "hf", "probe-transformers-5.3.0", "hf-transformers-5.3.0", "referring"]


def rename_parameters(monkeypatch):
    """Acts as a later Transformers: layers have other names for their parts, in another order."""
    table = conversion_mapping.get_checkpoint_conversion_mapping
    added = {"attention": "mixer", "norm1": "first_norm", "norm2": "second_norm"}

    def with_renamings(name):
        known = table(name) or []
        # Later versions look a model up by its class first, and earlier ones only by its type.
        if name not in ("bert", "dinov2", "vit", "Dinov2Model", "ViTModel"):
            return known or None
        pairs = [(f"{layer}.{old}.", f"{layer}.{added[old]}.") for old in added for layer in (0, 1)]
        return known + [WeightRenaming(old, new) for old, new in pairs]

    def renaming(initialise):
        def __init__(self, *args, **kwargs):
            initialise(self, *args, **kwargs)
            for old in reversed([name for name in added if name in self._modules]):
                self.add_module(added[old], self._modules.pop(old))
                vars(self)[old] = self._modules[added[old]]

        return __init__

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", with_renamings)
    for layer in (BertLayer, Dinov2Layer, ViTLayer):
        monkeypatch.setattr(layer, "__init__", renaming(layer.__init__))


@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_releases_runs_open_and_resume_with_no_hub(kind, is_renamed, cli, monkeypatch):
    if is_renamed:
        rename_parameters(monkeypatch)
    copied("data")
    folder, pinned = copied(kind), read(PINNED / kind / "answers.json")
    assert_holds(answers(folder / "finished"), pinned)
    names = foveal.load(folder / "finished").module.state_dict()
    assert any(".mixer." in name for name in names) == is_renamed
    done = cli("resume", run := folder / "stopped", "--data", data_of(run))
    assert done.status == 0, done.err
    assert_ends_alike(run, PINNED / kind / "finished")
    assert_holds(answers(run), pinned)


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_a_new_run_resumes_after_a_renaming(photos, monkeypatch, optimizer):
    settings = {"data": photos, "model": write_backbone("hub"), "steps": 4, "optimizer": optimizer}
    settings |= {"layer_decay": 0.7, "ema": {"decay": 0.9}}
    whole = foveal.train(**settings, out="whole")
    foveal.train(**settings, out="broken", hooks=[StopAt(2)])
    shutil.rmtree("hub")
    rename_parameters(monkeypatch)
    resumed = foveal.train(**settings, out="broken")
    # Gradients are summed in the parameters' order, so the last bits may differ.
    torch.testing.assert_close(
        *(load_file(run.path / "last/model.safetensors") for run in (whole, resumed))
    )


@pytest.mark.parametrize("kind", CONFIGS)
def test_weights_are_stored_as_the_hub_has_them(kind):
    name = write_backbone("hub", kind)
    model, published = foveal.create_model(name, "pretrained"), load_file("hub/model.safetensors")
    stored = copy_weights(model, is_main=True)
    published = {f"backbone.{k.removeprefix('vision_model.')}": v for k, v in published.items()}
    torch.testing.assert_close(stored, {key: published[key] for key in stored}, rtol=0, atol=0)
    for restore in (restore_weights, torch.nn.Module.load_state_dict):
        restore(fresh := foveal.create_model(name), stored)
        torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not transformers.__version__.startswith("5.27."), reason="needs its names")
@pytest.mark.parametrize("kind", CONFIGS)
def test_names_from_5_27_are_known_without_its_help(kind, monkeypatch):
    """The first release stored them, and another version must find each one's place."""
    model = foveal.create_model(write_backbone("hub", kind))
    names = model.backbone.stored_names
    as_on_the_hub = [match._replace(own=match.hub) for match in names._matches]
    stored, wanted = model.state_dict(), copy_weights(model, is_main=True)
    monkeypatch.setattr(names, "_matches", as_on_the_hub)
    torch.testing.assert_close(names.from_stored(stored, "backbone."), wanted, rtol=0, atol=0)


def test_a_weight_that_transformers_cuts_in_two_resumes(photos):
    settings = {"data": photos, "model": write_backbone("hub", "swiglu"), "steps": 4}
    whole = foveal.train(**settings, out="whole")
    foveal.train(**settings, out="broken", hooks=[StopAt(2)])
    assert_same_run(whole, foveal.train(**settings, out="broken"))


def test_optimizer_state_is_cut_as_its_weight_is():
    model = foveal.create_model(write_backbone("hub", "swiglu"))
    name = "backbone.encoder.layer.0.mlp.weights_in.weight"
    whole = copy_weights(model, is_main=True)[name]
    state = model.backbone.stored_names.from_stored({name: {"step": 3, "m": whole}}, "backbone.")
    assert state
    for own, slots in state.items():
        assert slots["step"] == 3
        assert torch.equal(slots["m"], model.get_parameter(own))


def test_state_that_fits_no_parameter_is_refused_and_not_dropped():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    packed, tensors = pack_optimizer(optimizer, model)
    packed = json.loads(json.dumps(packed).replace('"weight":', '"kernel":'))
    with pytest.raises(InputError, match="differ in kernel"):
        unpack_optimizer(optimizer, model, packed, tensors)


def test_a_run_starts_from_a_folder_of_another_version():
    data = copied("data") / "photos"
    for kind in KINDS[:4]:
        weights = Path(PINNED, kind, "finished")
        assert foveal.train(data=data, weights=weights, steps=1, out=kind).status == "finished"
