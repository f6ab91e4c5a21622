import pytest
import torch

import foveal
from foveal.optim.config import OptimConfig
from foveal.optim.groups import parameter_groups
from tests.models.golden import Golden

MICRO = {"channels": 16, "depths": [1, 1, 2, 1], "groups": [1, 2, 4, 8]}


@pytest.mark.parametrize(
    "case", ["t", "micro_postnorm", "micro_h", "micro_g", "micro_remove_center"]
)
def test_goldens(case):
    golden = Golden(f"internimage_{case}")
    model = golden.load(
        foveal.create_model("internimage_t", **({} if case == "t" else golden.config))
    )
    first = model.levels[0].blocks[0]
    for name, module in {
        "stem": model.patch_embed,
        "offset0": first.dcn.offset,
        "dcn0": first.dcn,
        "block0": first,
    }.items():
        golden.watch(name, module)
    for index, level in enumerate(model.levels):
        golden.watch(f"stage{index}", level, lambda _, outputs: outputs[0])
    golden.classify(model)
    golden.check(model, 1e-4, 5e-3)


def test_internimages_layer_decay_and_offset_multiplier():
    extras = {
        "center_feature_scale": True,
        "level2_post_norm": True,
        "level2_post_norm_block_ids": [0],
    }
    model = foveal.create_model("internimage_t", **MICRO, **extras)
    groups = parameter_groups(model, OptimConfig(layer_decay=0.5, offset_multiplier=0.1))
    scales = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    expected = {
        "patch_embed.conv1.weight": 1 / 16,
        "levels.0.blocks.0.dcn.mask.weight": 1 / 16,
        "levels.0.blocks.0.dcn.offset.bias": 0.1 / 16,
        "levels.0.downsample.conv.weight": 1 / 8,
        "levels.1.norm.0.weight": 1 / 4,
        "levels.2.blocks.1.dcn.center_feature_scale_proj_weight": 0.1 / 2,
        "levels.2.post_norms.0.0.weight": 1,
        "levels.3.blocks.0.mlp.fc1.weight": 1,
        "levels.3.norm.0.bias": 1,
        "head.weight": 1,
    }
    assert {name: scales[model.get_parameter(name)] for name in expected} == pytest.approx(expected)


def test_weights_with_a_centre_point_load_into_a_model_without():
    golden = Golden("internimage_micro_postnorm")
    weights = golden.load(foveal.create_model("internimage_t", **golden.config)).state_dict()
    for name in weights:
        if name.endswith("mask.bias"):
            weights[name][4::9] = -1e4  # With no weight on it, dropping the centre changes nothing.
    torch.save(weights, "full.pth")
    full, lean = (
        foveal.create_model(
            "internimage_t", "full.pth", **golden.config | {"remove_center": remove}
        ).eval()
        for remove in (False, True)
    )
    torch.testing.assert_close(lean(golden.input), full(golden.input))


def test_a_new_layer_samples_its_regular_grid_evenly():
    layer = foveal.create_model("internimage_t", **MICRO).levels[0].blocks[0].dcn
    x = torch.randn(1, 5, 6, 16)
    blurred = torch.nn.functional.avg_pool2d(layer.input_proj(x).permute(0, 3, 1, 2), 3, 1, 1)
    torch.testing.assert_close(layer(x), layer.output_proj(blurred.permute(0, 2, 3, 1)))
