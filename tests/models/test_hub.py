"""What is asked of the hub, and when nothing is."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import foveal
from foveal.errors import InputError
from foveal.models.hub import download
from tests.models.backbones import write_backbone
from tests.referring_support import tiny_cgformer, write_mask_table
from tests.support import StopAt, assert_same_run, write_class_folders

DEFAULT, PINNED = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"


def config_of(run):
    return json.loads(Path(run, "best", "config.json").read_text())


def downloaded_weights():
    return [p for p in Path("hub-cache").rglob("*") if p.suffix in (".safetensors", ".pth", ".bin")]


@pytest.fixture
def backbone(hub):
    write_backbone("backbone")
    hub.push("org/backbone", "backbone")
    return "hf:org/backbone"


@pytest.fixture
def timm_weights(hub):
    Path("timm").mkdir()
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, "timm/model.safetensors")
    hub.push(timm.get_pretrained_cfg("test_resnet").hf_hub_id, "timm")
    return weights


def test_the_default_model_is_pinned_and_its_commit_recorded(hub):
    for folder, commit in (("old", PINNED), ("new", None)):
        write_backbone(folder, hidden_size=8 if commit else 16)
        hub.push(DEFAULT, folder, commit)
    data = write_class_folders(Path("data"), {"red": 6, "blue": 6}, size=(90, 80))
    run = foveal.train(data=data, steps=1)
    config = config_of(run)
    assert run.settings["model"] == f"hf:{DEFAULT}"
    assert config["model_args"]["config"]["hidden_size"] == 8
    assert config["revisions"] == {DEFAULT: PINNED}


def test_weights_come_from_the_commit_of_their_config_and_it_is_handed_on(hub, backbone, photos):
    import transformers

    first = hub.main["org/backbone"]
    foveal.train(data=photos, model=backbone, dry_run=True)
    write_backbone("wider", hidden_size=16)
    hub.push("org/backbone", "wider")
    run = foveal.train(data=photos, model=backbone, steps=1)
    assert config_of(run)["transformers_version"] == transformers.__version__
    shutil.rmtree("hub-cache")
    for each in (run, foveal.train(data=photos, weights=run, steps=1)):
        assert config_of(each)["revisions"] == {"org/backbone": first}


def test_cached_files_are_used_without_a_request(hub, backbone, timm_weights, text_encoder, photos):
    hub.push("org/text", text_encoder)
    table = write_mask_table(Path("masks"))

    def use_everything():
        foveal.train(data=photos, model=backbone, dry_run=True)
        foveal.train(**tiny_cgformer("org/text"), data=table, dry_run=True)
        foveal.create_model(backbone, "pretrained")
        for weights in ("pretrained", "hf:timm/test_resnet.r160_in1k"):
            model = foveal.create_model("test_resnet", weights)
            torch.testing.assert_close(model.state_dict(), timm_weights)

    use_everything()
    hub.is_down, hub.requests = True, []
    use_everything()
    assert not hub.requests


def test_pickled_and_sharded_weights_are_fetched_too(hub):
    from transformers import AutoModel

    write_backbone("whole")
    theirs = AutoModel.from_pretrained("whole")
    theirs.save_pretrained("shards", max_shard_size="4KB")
    hub.push("org/shards", "shards")
    ours = foveal.create_model("hf:org/shards", "pretrained")
    torch.testing.assert_close(ours.backbone.state_dict(), theirs.state_dict())

    Path("pickled").mkdir()
    torch.save(weights := timm.create_model("test_vit").state_dict(), "pickled/pytorch_model.bin")
    hub.push(timm.get_pretrained_cfg("test_vit").hf_hub_id, "pickled")
    torch.testing.assert_close(foveal.create_model("test_vit", "pretrained").state_dict(), weights)


def test_of_several_that_share_a_cache_one_asks(hub, backbone):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(download, ["org/backbone"] * 4))) == 1
    assert len([path for path in hub.requests if path.startswith("/api")]) == 1


@pytest.mark.parametrize(
    ("model", "weights"),
    [("hf:org/a", "pretrained"), ("test_resnet", "hf:org/a"), ("test_resnet", "pretrained")],
)
def test_a_dead_connection_is_tried_once(hub, model, weights):
    hub.is_down = True
    with pytest.raises(InputError, match=r"(?s)Could not download.*the connection"):
        foveal.create_model(model, weights)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("name", ["org/backbone", "org/private"])
def test_a_closed_repository_says_how_to_log_in(hub, backbone, name):
    hub.gated.add(name)
    with pytest.raises(InputError, match="hf auth login"):
        foveal.create_model(f"hf:{name}", "pretrained")


def test_a_dry_run_downloads_no_weights(hub, backbone, timm_weights, photos):
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    sizes |= {f"decoder_{name}": sizes[name] for name in list(sizes)[:3]}
    sizes |= {"intermediate_size": 32, "decoder_intermediate_size": 32}
    ViTMAEForPreTraining(ViTMAEConfig(**sizes)).save_pretrained("mae")
    hub.push("org/mae", "mae")
    plans = [
        {"model": backbone},
        {"model": "test_resnet"},
        {"model": "test_resnet", "weights": "hf:timm/test_resnet.r160_in1k"},
        {"model": "test_resnet", "weights": "hf:timm/test_resnet.r160_in1k/model.safetensors"},
        {"model": "small_cnn", "distill": {"teacher": "test_resnet"}},
        {"weights": "hf:org/mae"},
        {"weights": "hf:org/mae", "task": "mae"},
    ]
    planned = [foveal.train(data=photos, dry_run=True, **plan).settings for plan in plans]
    assert not downloaded_weights()
    download("org/mae")
    assert foveal.train(data=photos, dry_run=True, **plans[-1]).settings == planned[-1]


@pytest.mark.parametrize("kind", ["fine-tuned", "probe", "referring"])
@pytest.mark.parametrize("has_models", [True, False])
def test_resuming_needs_neither_the_hub_nor_its_cache(
    hub, backbone, text_encoder, photos, kind, has_models
):
    settings = {"data": photos, "model": backbone, "probe": "linear" if kind == "probe" else "none"}
    if kind == "referring":
        hub.push("org/text", text_encoder)
        settings = tiny_cgformer("org/text") | {"data": write_mask_table(Path("masks"))}
    whole = foveal.train(**settings, steps=3, out="whole")
    foveal.train(**settings, steps=3, out="broken", hooks=[StopAt(2)])
    for folder in ["hub-cache", *([] if has_models else ["broken/best", "broken/last"])]:
        shutil.rmtree(folder, ignore_errors=True)
    hub.is_down, hub.requests = True, []
    assert_same_run(whole, foveal.train(**settings, steps=3, out="broken"))
    assert not hub.requests
    assert config_of("broken") == config_of(whole)
    assert config_of(whole)["revisions"]
