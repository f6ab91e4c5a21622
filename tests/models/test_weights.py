import argparse
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import foveal
from tests.support import assert_same_weights

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 2}


@pytest.fixture
def weights():
    return dict(foveal.create_model("small_cnn", width=4).state_dict())


@pytest.mark.parametrize(
    "wrapper", ["model", "model_ema", "state_dict", "model_state_dict", "module"]
)
@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod.", "model."])
def test_wrappers_and_prefixes_are_seen_through(weights, wrapper, prefix):
    named = {prefix + name: tensor for name, tensor in weights.items()}
    torch.save({wrapper: named, "args": argparse.Namespace(lr=1), "epoch": 3}, "weights.pth")
    assert_same_weights(
        dict(foveal.create_model("small_cnn", "weights.pth", width=4).state_dict()), weights
    )


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_code_in_a_file_runs(weights):
    torch.save({"model": weights, "extra": Touches()}, "weights.pth")
    with pytest.raises(foveal.InputError, match="more than plain tensors"):
        foveal.create_model("small_cnn", "weights.pth", width=4)
    assert not Path("ran").exists()


def test_another_class_count_replaces_the_head_alone(weights):
    save_file(weights, "weights.safetensors")
    loaded = foveal.create_model("small_cnn", "weights.safetensors", 3, width=4).state_dict()
    assert loaded["head.weight"].shape == (3, 16)
    assert all(torch.equal(loaded[name], weights[name]) for name in weights if "head" not in name)


def test_another_resolution_resizes_the_position_table_as_timm_does():
    small = foveal.create_model("vit_tiny_patch16_224", **VIT)
    torch.save(small.state_dict(), "vit.pth")
    large = foveal.create_model("vit_tiny_patch16_224", "vit.pth", **VIT | {"img_size": 48})
    torch.testing.assert_close(
        large.pos_embed, timm.layers.resample_abs_pos_embed(small.pos_embed, [6, 6])
    )


@pytest.mark.parametrize(
    ("change", "finding"),
    [({"depth": 1}, "Left over"), ({"depth": 3}, "Missing"), ({"embed_dim": 24}, "another shape")],
)
def test_another_variant_is_refused(change, finding):
    torch.save(foveal.create_model("vit_tiny_patch16_224", **VIT).state_dict(), "vit.pth")
    with pytest.raises(foveal.InputError, match=finding):
        foveal.create_model("vit_tiny_patch16_224", "vit.pth", **VIT | change)


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
def test_a_cut_file_is_refused(weights, name):
    (save_file if "safe" in name else torch.save)(weights, name)
    content = Path(name).read_bytes()
    for length in (0, 5, 100, len(content) // 2, len(content) - 1):
        Path(name).write_bytes(content[:length])
        with pytest.raises(foveal.InputError, match="damaged"):
            foveal.create_model("small_cnn", name, width=4)
