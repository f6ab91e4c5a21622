"""Feature maps, against each library's own, on images that are not square."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from foveal.errors import InputError
from foveal.models.architectures import find_architecture
from foveal.models.backbone import create_backbone
from foveal.models.probe import Probe
from tests.models.backbones import CONFIGS, write_backbone

SHAPE = (32, 64)
VIT = {"embed_dim": 16, "depth": 8, "num_heads": 2}
SWIN = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4}


def checked_maps(backbone, images):
    """Also checks what every backbone promises, and leaves it in evaluation mode."""
    maps = backbone(images)
    assert [tuple(each.shape) for each in maps] == [
        (2, channels, SHAPE[0] // stride, SHAPE[1] // stride)
        for channels, stride in zip(backbone.channels, backbone.strides, strict=True)
    ]
    sum(each.square().mean() for each in maps).backward()
    unused = [name for name, p in backbone.named_parameters() if p.grad is None]
    assert all(name.endswith("mask_token") for name in unused)
    assert not any(backbone.get_parameter(name).requires_grad for name in unused)
    return backbone.eval()(images)


@pytest.fixture
def images():
    return torch.randn(2, 3, *SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "args", "indices", "strides"),
    [
        ("test_resnet", {}, [1, 2, 3, 4], [4, 8, 16, 32]),
        ("test_efficientnet", {}, [1, 2, 3, 4], [4, 8, 16, 32]),
        ("test_convnext", {}, [0, 1, 2, 3], [4, 8, 16, 32]),
        ("swin_tiny_patch4_window7_224", SWIN, [0, 1], [4, 8]),
        ("vit_tiny_patch16_224", VIT, [1, 3, 5, 7], [16] * 4),
    ],
)
def test_a_timm_classifiers_weights_give_timms_maps(name, args, indices, strides, images):
    theirs = timm.create_model(name, **args, **find_architecture(name).size_options(SHAPE)).eval()
    save_file(theirs.state_dict(), "model.safetensors")
    backbone = create_backbone(name, SHAPE, "model.safetensors", **args)
    expected = theirs.forward_intermediates(images, indices, norm=True, intermediates_only=True)
    torch.testing.assert_close(backbone.eval()(images), expected)
    assert backbone.strides == strides
    checked_maps(backbone.train(), images)


def test_a_square_position_table_is_resized_as_timm_does(images):
    theirs = timm.create_model("vit_tiny_patch16_224", img_size=48, dynamic_img_size=True, **VIT)
    save_file(theirs.state_dict(), "model.safetensors")
    backbone = create_backbone("vit_tiny_patch16_224", SHAPE, "model.safetensors", **VIT)
    expected = theirs.forward_features(images)[:, 1:]
    torch.testing.assert_close(backbone(images)[-1].flatten(2).mT, expected)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_transformers_model_gives_its_own_hidden_states(kind, images):
    from transformers import AutoModel, SwinBackbone, __version__

    if kind == "swin" and __version__.startswith("5.3."):
        pytest.skip("this SwinModel gives its stages only after their downsampling")
    backbone = create_backbone(write_backbone("hub", kind), SHAPE, "pretrained")
    maps = checked_maps(backbone, images)
    assert backbone.strides == {"swin": [2, 4]}.get(kind, [4, 8] if "conv" in kind else [4, 4])
    if kind == "swin":  # Its backbone adds a fresh LayerNorm to each stage.
        theirs = SwinBackbone.from_pretrained("hub", out_indices=[1], local_files_only=True)
        expected = theirs(images).feature_maps[0]
        found = torch.layer_norm(maps[0].movedim(1, -1), [4]).movedim(-1, 1)
    elif "conv" in kind:
        output = AutoModel.from_pretrained("hub")(images, output_hidden_states=True)
        found, expected = maps, output.hidden_states[-2:]
    else:
        output = AutoModel.from_pretrained("hub")(images, interpolate_pos_encoding=True)
        found, expected = maps[-1].flatten(2).mT, output.last_hidden_state[:, -8 * 16 :]
    torch.testing.assert_close(found, expected)


def test_a_transformers_resnet_gives_its_stages(images):
    from transformers import ResNetConfig, ResNetModel

    theirs = ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])).eval()
    theirs.save_pretrained("hub")
    backbone = create_backbone("hf:hub", SHAPE, "pretrained").eval()
    expected = theirs(images, output_hidden_states=True).hidden_states[1:]
    torch.testing.assert_close(backbone(images), expected)
    assert backbone.strides == [4, 8]


@pytest.mark.parametrize(
    ("name", "args", "strides"),
    [
        ("vim_tiny", {"embed_dim": 16, "depth": 2}, [16, 16]),
        ("internimage_t", {"channels": 8, "depths": (1, 1), "groups": (1, 2)}, [4, 8]),
        ("mae_tiny", VIT | {"depth": 1}, [16]),
        ("mae_vit_t", VIT | {"depth": 1}, [16]),
        ("small_cnn", {"width": 4}, [4]),
    ],
)
def test_our_own_models_take_wide_images_as_backbones_classifiers_and_probes(
    name, args, strides, images
):
    backbone = create_backbone(name, SHAPE, **args)
    checked_maps(backbone, images)
    assert backbone.strides == strides
    architecture = find_architecture(name)
    options = args | architecture.size_options(SHAPE)
    assert architecture.build(options | {"num_classes": 3})(images).shape == (2, 3)
    probe = Probe(architecture.build(options | {"num_classes": 0}), "attentive", SHAPE, 3)
    assert probe(images).shape == (2, 3)


def test_what_cannot_be_done_is_refused():
    with pytest.raises(InputError, match="needs a square --image-size"):
        find_architecture("mae_tiny").build({"img_size": SHAPE, "decoder": True, "depth": 1})
    with pytest.raises(InputError, match="gives no feature maps for 1x2 images"):
        create_backbone("test_convnext", (1, 2))
    with pytest.raises(InputError, match="lacks timm's forward_intermediates"):
        create_backbone("torch.nn:Identity", SHAPE)
