import argparse
import re

import pytest
import torch

import foveal
from foveal.data.config import Preprocessing
from foveal.data.transforms.normalize import Normalizer
from foveal.optim.config import OptimConfig
from foveal.optim.groups import parameter_groups
from foveal.tasks.mae import MaeConfig
from foveal.tasks.mae.task import MaskedModelling
from tests.models.golden import Golden, drawn
from tests.support import assert_same_weights

SIZES = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
DECODER = {"decoder": True, "decoder_dim": 8, "decoder_depth": 2, "decoder_heads": 2}


def loss_of(reconstruction, normalize_targets=False):
    task = MaskedModelling(
        Normalizer(Preprocessing(), True), MaeConfig(normalize_targets=normalize_targets), 16
    )
    return task.errors(*reconstruction[:2]).mean()


def in_place(reconstruction):
    prediction, _, indices = reconstruction
    return prediction[torch.arange(len(indices))[:, None], indices.argsort(1)]


def test_the_pretraining_golden():
    golden, noise = Golden("mae_vit_t_pretrain"), drawn("noise", (2, 256))
    ratio = golden.config.pop("mask_ratio")
    model = foveal.create_model("mae_vit_t", decoder=True, **golden.config)
    golden.seen["initial_pos_embed"] = model.mae_encoder.pos_embed.clone()
    golden.load(model)
    golden.watch("encoded", model.mae_encoder)
    with torch.no_grad():
        golden.seen["prediction"] = in_place(model(golden.input, ratio, noise, all_patches=True))
    hidden = model(golden.input, ratio, noise)
    golden.seen["mask"] = torch.zeros(2, 256).scatter(1, hidden.indices, 1)
    golden.seen |= {
        "loss": loss_of(hidden),
        "loss_norm_pix": loss_of(hidden, normalize_targets=True),
    }
    golden.check(model, 1e-4, 1e-4)


def test_the_classifier_golden():
    golden = Golden("mae_vit_t_classifier")
    model = golden.load(foveal.create_model("mae_vit_t", **golden.config))
    golden.watch("encoded", model.encoder)
    golden.classify(model)
    golden.check(model, 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        ("t", (5_524_032, 31_337_792, 5_791_336)),
        ("s", (21_664_896, 47_576_960, 22_345_960)),
        ("b", (85_797_120, 111_905_792, 87_748_072)),
        ("l", (303_299_584, 329_539_328, 306_424_808)),
        ("h", (630_915_840, 657_286_656, 635_477_480)),
    ],
)
def test_published_parameter_counts(size, counts):
    with torch.device("meta"):
        models = [
            foveal.create_model(f"mae_vit_{size}", **kind)
            for kind in ({"num_classes": 0}, {"decoder": True}, {})
        ]
    assert tuple(sum(weight.numel() for weight in model.parameters()) for model in models) == counts


def assert_equals_transformers(ours, theirs, images):
    noise = torch.rand(len(images), ours.patch_count, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = theirs.eval()(images, noise=noise)
        prediction = in_place(ours.eval()(images, noise=noise, all_patches=True))
        torch.testing.assert_close(prediction, expected.logits, rtol=0, atol=1e-4)
        assert loss_of(ours(images, noise=noise)).item() == pytest.approx(
            expected.loss.item(), abs=1e-4
        )


def test_a_folder_saved_by_transformers_gives_the_same_outputs():
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    encoder = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    config = encoder | {f"decoder_{name}": value for name, value in encoder.items()}
    theirs = ViTMAEForPreTraining(
        ViTMAEConfig(image_size=16, patch_size=4, initializer_range=0.3, **config)
    )
    theirs.save_pretrained("theirs")
    assert_equals_transformers(foveal.load("theirs").module, theirs, torch.randn(2, 3, 16, 16))


@pytest.mark.slow
def test_the_published_base_model_equals_transformers_on_a_photo():
    from huggingface_hub.errors import HfHubHTTPError
    from sklearn.datasets import load_sample_image
    from transformers import ViTMAEForPreTraining

    try:
        ours = foveal.create_model("mae_base", "hf:facebook/vit-mae-base")
    except (foveal.InputError, HfHubHTTPError) as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip("the hub cannot be reached")
    photo = torch.tensor(load_sample_image("flower.jpg")[None, 100:324, 200:424])
    theirs = ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base")
    assert_equals_transformers(ours, theirs, Normalizer(Preprocessing(), False)(photo))
    torch.testing.assert_close(
        ours.mae_encoder.position_table(768), ours.mae_encoder.pos_embed.data
    )


def facebooks(weights):
    renames = {
        r"^(mae_)?encoder\.": "",
        r"^mae_decoder\.blocks": "decoder_blocks",
        r"^mae_decoder\.": "",
    }
    renames |= {
        "qkv_proj": "qkv",
        "norm_layer": "norm",
        r"classifier\.norm": "fc_norm",
        r"classifier\.linear": "head",
    }
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}
    return weights


@pytest.mark.parametrize("kind", [DECODER, {"num_classes": 5}], ids=["pre-trained", "fine-tuned"])
@pytest.mark.parametrize(("name", "layout"), [("mae_tiny", facebooks), ("mae_vit_t", dict)])
def test_both_authors_checkpoints_load(name, layout, kind):
    weights = dict(foveal.create_model(name, **SIZES, **kind).state_dict())
    torch.save({"model": layout(weights), "args": argparse.Namespace(lr=1)}, "authors.pth")
    assert_same_weights(
        dict(foveal.create_model(name, "authors.pth", **SIZES, **kind).state_dict()), weights
    )

    larger = foveal.create_model(name, "authors.pth", 3, **SIZES | {"img_size": 24}).state_dict()
    key = "encoder.blocks.1.attn.qkv_proj.weight"
    assert torch.equal(larger[key], weights.get(key, weights.get(f"mae_{key}")))
    assert larger["encoder.pos_embed"].shape[1] == 36 + (name == "mae_tiny")


def test_the_encoder_sees_only_the_visible_patches():
    model, images = (
        foveal.create_model("mae_tiny", **SIZES, **DECODER).eval(),
        torch.randn(1, 3, 16, 16),
    )
    noise, lengths = torch.arange(16.0)[None], []
    model.mae_encoder.blocks[0].register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1])
    )
    before = model(images, noise=noise).prediction
    images[:, :, 4:] = torch.nan  # All but the first row of patches.
    assert torch.equal(model(images, noise=noise).prediction, before)
    assert lengths == [5, 5]


def test_layer_decay_and_drop_path_work():
    model = foveal.create_model("mae_vit_t", **SIZES, drop_rate=0, drop_path_rate=0.5)
    groups = parameter_groups(model, OptimConfig(layer_decay=0.5))
    scales = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    names = [
        "encoder.pos_embed",
        "encoder.blocks.0.norm1.bias",
        "encoder.blocks.1.mlp.fc1.weight",
        "encoder.norm_layer.bias",
        "classifier.cls_token",
    ]
    assert [scales[model.get_parameter(name)] for name in names] == [1 / 8, 1 / 4, 1 / 2, 1, 1]
    images = torch.randn(16, 3, 16, 16)
    assert not torch.equal(model(images), model(images))


def test_a_head_trained_on_the_class_token_is_not_put_on_the_mean():
    torch.save(
        foveal.create_model("vit_tiny_patch16_224", num_classes=5, **SIZES).state_dict(), "vit.pth"
    )
    sizes = {name: value for name, value in SIZES.items() if name != "img_size"}
    assert foveal.load("mae_tiny", weights="vit.pth", image_size=16, model_args=sizes).classes == ()
