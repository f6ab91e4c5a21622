"""The published presets against the papers' tables, whose figures are repeated here."""

import math
from typing import NamedTuple

import pytest
import torch

import foveal
from foveal.config.fields import to_settings
from foveal.config.recipe_files import presets, read_recipe
from foveal.optim.config import OptimConfig
from foveal.optim.groups import parameter_groups
from foveal.training.auto import schedule_of
from tests.referring_support import SWIN, write_mask_table
from tests.segmentation_support import write_scenes
from tests.support import lines_of


class Table(NamedTuple):
    epochs: int
    warmup: int
    batch: int
    start: float
    peak: float
    floor: float
    decay: float
    drop_path: float | None
    smoothing: float | None
    augmentation: dict


PLAIN = {"crop": "none", "flip": 0}
CROP = {"crop": "resized", "min_area": 0.08, "flip": 0.5}
RAND = CROP | {"policy": "rand-m9-mstd0.5-inc1"}
MIXED = {"mixup": 0.8, "cutmix": 1.0}
FULL = RAND | MIXED | {"erase": 0.25}
VIM, F = FULL | {"repeats": 3}, 0.00066667
TABLES = {
    "vim-tiny-imagenet": Table(300, 5, 8 * 128, 1e-6, 5e-4 * 2, 1e-5, 0.1, 0, 0.1, VIM),
    "vim-small-imagenet": Table(300, 5, 8 * 64, 1e-6, 1e-3, 1e-5, 0.05, 0.05, 0.1, VIM),
    **{
        f"vim-{size}-stride8-imagenet": Table(30, 5, 1024, 1e-5, 5e-6 * 2, 1e-5, 1e-8, 0, 0.1, VIM)
        for size in ("tiny", "small")
    },
    **{
        f"internimage-{size}-imagenet": Table(300, 20, 4096, 4e-6, 4e-3, 4e-5, 0.05, r, 0.1, FULL)
        for size, r in {"t": 0.1, "s": 0.4, "b": 0.5}.items()
    },
    **{
        f"internimage-{size}-22kto1k": Table(20, 2, 512, 0, 2e-5, 0, 0.05, r, 0.3, RAND)
        for size, r in {"l": 0.1, "xl": 0.2, "h": 0.2, "g": 0.4}.items()
    },
    "mae-imagenet-pretrain": Table(
        800, 40, 4096, 0, 1.5e-4 * 16, 0, 0.05, None, None, CROP | {"min_area": 0.2}
    ),
    "mae-imagenet-finetune": Table(100, 5, 1024, 0, 5e-4 * 4, 1e-6, 0.05, 0.1, 0.1, FULL),
    "mae-large-imagenet-finetune": Table(50, 5, 1024, 0, 1e-3 * 4, 1e-6, 0.05, 0.2, 0.1, FULL),
    "mae-huge-imagenet-finetune": Table(50, 5, 1024, 0, 1e-3 * 4, 1e-6, 0.05, 0.3, 0.1, FULL),
    "mae-imagenet-probe": Table(90, 10, 16384, 0, 0.1 * 64, 0, 0, None, 0, CROP),
    "mae-cifar10-pretrain": Table(800, 40, 256, F * 1.5e-4, 1.5e-4, 0, 0.05, None, None, PLAIN),
    "mae-cifar10-finetune": Table(100, 5, 256, F * 5e-4, 5e-4, 1e-6, 0.05, 0.1, 0.1, PLAIN | MIXED),
    "mae-cifar10-probe": Table(100, 5, 256, F * 0.1, 0.1, 0, 0.05, None, 0, PLAIN),
    "cgformer-refcoco": Table(50, 0, 64, 1e-4, 1e-4, 0, 1e-4, None, None, {}),
}
# The crop, the rate, its decay by layer, weight decay, drop path, clipping and the head's width.
ADE20K = {
    "internimage-t-ade20k": (512, 6e-5, 1, 0.05, 0.2, 0, 512),
    "internimage-s-ade20k": (512, 6e-5, 1, 0.05, 0.3, 0, 512),
    "internimage-b-ade20k": (512, 6e-5, 1, 0.05, 0.4, 0, 512),
    "internimage-l-ade20k": (640, 2e-5, 0.94, 0.05, 0.4, 0.1, 512),
    "internimage-xl-ade20k": (640, 2e-5, 0.94, 0.05, 0.4, 0.1, 512),
    "internimage-h-ade20k": (896, 2e-5, 0.95, 0.05, 0.5, 0.1, 512),
    "vim-tiny-ade20k": (512, 6e-5, 1, 0.01, None, 0, 192),
    "vim-small-ade20k": (512, 6e-5, 1, 0.01, None, 0, 384),
}
OWN = {"digits", "fine-tune", "mae-small", "cgformer-small", "small-images"}
OWN |= {f"demo-{task}" for task in ("detection", "mae", "referring", "regression", "segmentation")}


def recipe_of(name):
    return to_settings(foveal.Recipe, read_recipe(presets()[name]))


def rate_in_the_paper(name, epoch):
    table = TABLES[name]
    if epoch < table.warmup:
        return table.start + (table.peak - table.start) * epoch / table.warmup
    if name.startswith("cgformer"):
        return table.peak * (1 - epoch / table.epochs) ** 0.9
    origin = table.warmup if name.startswith("mae") else 0
    height = (1 + math.cos(math.pi * (epoch - origin) / (table.epochs - origin))) / 2
    return table.floor + (table.peak - table.floor) * height


def groups_on_meta(name):
    """The full-size model's parameters, each with its weight decay and its share of the rate."""
    recipe = recipe_of(name)
    options = recipe.model_args | ({"decoder": True} if recipe.task == "mae" else {})
    if not name.startswith("internimage"):
        options["img_size"] = recipe.image_size
    with torch.device("meta"):
        model = foveal.create_model(recipe.model, **options)
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter]: (group["weight_decay"], group["lr_scale"], parameter.ndim)
        for group in parameter_groups(model, recipe.part(OptimConfig))
        for parameter in group["params"]
    }


def test_every_preset_is_foveals_own_or_has_a_table():
    assert presets().keys() == TABLES.keys() | ADE20K.keys() | OWN


@pytest.mark.parametrize("name", ADE20K)
def test_segmentation_follows_the_papers(name):
    recipe = recipe_of(name)
    rates = (recipe.lr, recipe.layer_decay, recipe.weight_decay)
    rest = (recipe.model_args.get("drop_path_rate"), recipe.clip, recipe.segmentation.head_width)
    assert (recipe.image_size, *rates, *rest) == ADE20K[name]
    schedule = schedule_of(recipe, samples=20_210)
    assert (recipe.batch_size, schedule.steps) == (16, 160_000)
    shares = [schedule(step) / recipe.lr for step in (0, 1500, 80_000)]
    assert shares == pytest.approx([1e-6, 1 - 1500 / 160_000, 0.5], 1e-4)


@pytest.mark.parametrize("name", TABLES)
def test_rates_and_augmentation_are_the_papers(name):
    recipe, table = recipe_of(name), TABLES[name]
    schedule = schedule_of(recipe, samples=10 * table.batch)
    assert (recipe.batch_size, schedule.steps) == (table.batch, 10 * table.epochs)
    expected = [rate_in_the_paper(name, step / 10) for step in range(schedule.steps)]
    assert [schedule(step) for step in range(schedule.steps)] == pytest.approx(expected, 1e-4, 0)
    changes = [part.model_dump(exclude_defaults=True) for part in (recipe.augment, recipe.mix)]
    assert changes[0] | changes[1] == table.augmentation
    assert recipe.label_smoothing == table.smoothing
    assert recipe.model_args.get("drop_path_rate") == table.drop_path
    family = name.partition("-")[0]
    assert recipe.ema.decay == {"vim": 0.99996, "internimage": 0.9999}.get(family, 0)
    assert recipe.clip == (5 if family == "internimage" else 0)
    assert recipe.optimizer == ("lars" if name.endswith("probe") else "adamw")


@pytest.mark.parametrize("name", TABLES)
def test_the_full_model_builds_with_the_papers_decay_groups(name):
    for parameter, (decay, _, dimensions) in groups_on_meta(name).items():
        is_spared = dimensions <= 1 and name != "cgformer-refcoco"
        if name == "mae-cifar10-pretrain":
            is_spared = parameter.endswith((".bias", ".norm1.weight", ".norm2.weight"))
        elif name.startswith("vim") or name.endswith("imagenet-finetune"):
            is_spared |= parameter.endswith(("cls_token", "pos_embed"))
        assert decay == (0 if is_spared else TABLES[name].decay), parameter


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        (
            "internimage-l-22kto1k",
            {
                "patch_embed.conv1.weight": 0.9**36,
                "levels.3.blocks.3.dcn.mask.weight": 0.9,
                "levels.3.blocks.3.dcn.offset.weight": 0.09,
                "head.weight": 1,
            },
        ),
        (
            "mae-cifar10-finetune",
            {"encoder.pos_embed": 0.65**13, "encoder.blocks.11.mlp.fc1.weight": 0.65},
        ),
        ("mae-imagenet-finetune", {"encoder.blocks.0.mlp.fc1.weight": 0.65**12}),
        ("mae-large-imagenet-finetune", {"encoder.blocks.0.mlp.fc1.weight": 0.75**24}),
        (
            "cgformer-refcoco",
            {
                "backbone.layers.2.blocks.5.attn.qkv.weight": 0.5,
                "backbone.norm1.weight": 0.5,
                "text_encoder.embeddings.word_embeddings.weight": 0.5,
                "backbone.layers.2.pwam_gate.0.weight": 1,
                "backbone.layers.0.pwam_fusion.project_mm.0.weight": 1,
                "decoder.proj.txt.weight": 1,
            },
        ),
    ],
)
def test_layers_get_the_papers_share_of_the_rate(name, shares):
    groups = groups_on_meta(name)
    assert {parameter: groups[parameter][1] for parameter in shares} == pytest.approx(shares)


@pytest.mark.parametrize("name", presets())
def test_every_preset_trains_a_shrunken_model(name, photos, text_encoder, tmp_path):
    recipe = recipe_of(name)
    shrunken = {
        "vim": {"embed_dim": 16, "depth": 2},
        "internimage": {"channels": 8, "depths": [1, 1, 2, 1], "groups": [1, 1, 2, 2]},
        "mae": {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8},
        "cgformer": {"token_dim": 8, "text_encoder": str(text_encoder)},
    }.get(name.partition("-")[0], {})
    if recipe.task == "mae":
        shrunken |= {"decoder_dim": 16, "decoder_depth": 1, "decoder_heads": 2}
    elif recipe.model in ("internimage_h", "internimage_g"):
        shrunken |= {"level2_post_norm_block_ids": [0], "use_clip_projector": False}
    shrunken |= SWIN if name == "cgformer-refcoco" else {}
    data = write_mask_table(tmp_path / "data") if recipe.task == "referring" else photos
    small = {"image_size": 32, "batch_size": 4, "steps": 2, "weights": "none", "device": "cpu"}
    if recipe.task == "segmentation":
        data = write_scenes(tmp_path / "data")
        shrunken |= {"depth": 4} if "depth" in shrunken else {}
        small["segmentation"] = {"head_width": 8, "shorter_side": 32}
    if name == "fine-tune":
        small["model"] = "test_resnet"
    fields = {"data": data, "model_args": shrunken, **small}
    is_demo = name.startswith("demo-")  # It is small already, and has its own data.
    run = foveal.train(name, **({"steps": 2, "device": "cpu"} if is_demo else fields))
    assert (run.status, run.steps) == ("finished", 2)
    assert math.isfinite(lines_of(run, "lr")[-1]["loss"])
