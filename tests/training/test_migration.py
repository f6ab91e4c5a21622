import tomllib
from pathlib import Path

import pytest

import foveal
from foveal.migration import cgformer, internimage, mae, migrate, vim
from foveal.migration.legacy_args import Flag
from tests.referring_support import SWIN, write_mask_table

TINY = "vim_tiny_patch16_224_bimambav2_final_pool_mean_abs_pos_embed_with_midclstok_div2"
PUBLISHED = f"--model {TINY} --batch-size 128 --drop-path 0.0 --weight-decay 0.1 --no_amp"
INTERN_YAML = """
DATA: {IMG_SIZE: 48, IMG_ON_MEMORY: True}
MODEL:
  DROP_PATH_RATE: 0.2
  INTERN_IMAGE: {DEPTHS: [1, 1], GROUPS: [1, 2], CHANNELS: 8, LAYER_SCALE: 1e-5, POST_NORM: True}
TRAIN:
  BASE_LR: 4e-4 # for 512
  WARMUP_LR: .0
  OPTIMIZER: {BETAS: "(0.8, 0.9)", DCN_LR_MUL: 0.1, FREEZE_BACKBONE: None}
"""
CGFORMER_YAML = """
DATA: {dataset: refcoco, val_lmdb: a.lmdb}
TRAIN: {swin_type: tiny, mha: 1-1-2-2, lr: 2.e-4, lr_backbone: 5e-5, workers: 8, manual_seed: 3}
"""


def recipe(cli, *arguments):
    done = cli(*arguments)
    assert done.status == 0, done.err
    Path("recipe.toml").write_text(done.out)
    fields = tomllib.loads(done.out)
    fields.pop("format", None)
    return foveal.Recipe(**fields)


def test_vims_published_commands_are_the_presets(cli):
    migrated = recipe(cli, "migrate", "main.py", "--devices", 8, "--", *PUBLISHED.split())
    assert migrated == recipe(cli, "recipes", "vim-tiny-imagenet")
    preset = recipe(cli, "recipes", "vim-tiny-stride8-imagenet")
    flags = (
        f"--model {TINY.replace('224', 'stride8_224')} --batch-size 128 --drop-path 0 --epochs 30"
    )
    flags += (
        f" --lr 5e-6 --min-lr 1e-5 --warmup-lr 1e-5 --weight-decay 1e-8 --finetune {preset.weights}"
    )
    assert recipe(cli, "migrate", "vim/main.py", "--devices", 8, "--", *flags.split()) == preset


def test_batches_and_rates_follow_each_originals_rule():
    Path("i.yaml").write_text(INTERN_YAML)
    Path("c.yaml").write_text(CGFORMER_YAML)
    cases = [
        ("main.py", PUBLISHED, 1, 128, 5e-4 / 4),
        ("main.py", "--batch-size=32 --unscale-lr", 4, 128, 5e-4),
        ("i.yaml", "", 1, 128, 1e-4),
        ("main.py", "--cfg i.yaml --batch-size 64 --accumulation-steps 2", 8, 1024, 8e-4),
        ("main_pretrain.py", "--batch_size 1024 --base_lr 1.5e-4", 8, 1024, 6e-4),
        ("main_finetune.py", "--batch_size 64", 2, 256, 1e-3),
        ("main_linprobe.py", "--batch_size 64", 2, 64, 0.025),
        ("train.py", "--config c.yaml --opts batch_size 32", 8, 32, 2e-4),
    ]
    for source, flags, processes, batch, rate in cases:
        fields = migrate(source, flags.split(), processes).fields
        assert (fields["batch_size"], fields["lr"]) == (batch, pytest.approx(rate)), source
    assert migrate("i.yaml", [], 8).fields["schedule.floor"] == 1e-5


def test_an_internimage_file_holds_its_values_and_runs(cli, photos):
    Path("base.yaml").write_text(INTERN_YAML)
    Path("a.yml").write_text("BASE: [base.yaml]\nSEED: 4", encoding="utf-16")
    migrated = recipe(cli, "migrate", "a.yml")
    sizes = {"depths": [1, 1], "groups": [1, 2], "channels": 8, "drop_path_rate": 0.2}
    assert migrated.model_args == sizes | {"layer_scale": 1e-5, "post_norm": True}
    assert (migrated.betas, migrated.offset_multiplier, migrated.seed) == ((0.8, 0.9), 0.1, 4)
    assert "DATA.IMG_ON_MEMORY is not carried over" in cli("migrate", "a.yml").err
    assert foveal.train("recipe.toml", data=photos, steps=2, batch_size=4).steps == 2


def test_a_cgformer_file_holds_its_values_and_runs(cli, text_encoder, tmp_path):
    Path("c.yaml").write_text(CGFORMER_YAML)
    migrated = recipe(cli, "migrate", "c.yaml", "--devices", 4)
    assert (migrated.backbone_multiplier, migrated.workers, migrated.seed) == (0.25, 2, 3)
    small = {"steps": 2, "batch_size": 2, "image_size": 48, "weights": "none", "workers": 0}
    args = SWIN | {"token_dim": 8, "text_encoder": str(text_encoder)}
    table = write_mask_table(tmp_path / "data")
    assert foveal.train("recipe.toml", data=table, model_args=args, **small).steps == 2


@pytest.mark.parametrize("phase", mae.PHASES)
def test_maes_cifar_commands_are_the_presets(cli, phase):
    flags = "-m vit_t --dataset cifar10 --img_size 32 --patch_size 2 " + {
        "pretrain": "--max_epoch 800 --base_lr 1.5e-4",
        "finetune": "--max_epoch 100 --base_lr 5e-4 --layer_decay .65 --mixup .8 --cutmix 1",
        "linprobe": "--max_epoch 100",
    }[phase]  # fmt: skip
    migrated = recipe(cli, "migrate", f"main_{phase}.py", "--", *flags.split())
    preset = recipe(cli, "recipes", f"mae-cifar10-{phase.removeprefix('lin')}")
    apart = {"weights": True, "model_args": {"drop_path_rate"}, "schedule": {"warmup_lr"}}
    assert migrated.model_dump(exclude=apart) == preset.model_dump(exclude=apart)
    assert migrated.schedule.warmup_lr == pytest.approx(preset.schedule.warmup_lr, 1e-4)


@pytest.mark.parametrize("flag", ["--if_nan2num", "--if_continue_inf"])
def test_both_cures_for_nan_become_skipping_the_step(flag):
    assert migrate("main.py", [flag]).fields["guard.non_finite"] == "skip"


def another_value(name, default):
    special = {
        "--model": "vit_b",
        "MODEL.INTERN_IMAGE.LEVEL2_POST_NORM_BLOCK_IDS": "[1]",
        "TRAIN.OPTIMIZER.FREEZE_BACKBONE": "[0]",
        "AUG.CUTMIX_MINMAX": "[0.2,0.4]",
        "manual_seed": "4",
        "mha": "1-1-1-1",
    }
    if name in special or isinstance(default, str):
        return special.get(name, "other")
    if isinstance(default, bool | list):
        return str(not default if isinstance(default, bool) else default[::-1])
    return str(default + 2 if isinstance(default, int) else 0.9 * (default or 0.5))


def changes():
    for source, flags in {
        "main.py": vim.FLAGS,
        **{f"main_{k}.py": v for k, v in mae.PHASES.items()},
    }.items():
        for name, flag in flags.items():
            flag = flag if isinstance(flag, Flag) else Flag(type(flag), flag)
            values = [another_value(name, flag.default or flag.kind())] * (1 + flag.is_list)
            turn = [flag.off if flag.default else name] if flag.kind is bool else [name, *values]
            yield source, turn[0], turn
    for flag, (_, kind) in internimage.FLAGS.items():
        yield "i.yaml", flag, [flag] if kind is bool else [flag, another_value(flag, kind())]
    for source, original in {"i.yaml": internimage, "c.yaml": cgformer}.items():
        for key in original.KEYS | original.REASONS:
            yield source, key, ["--opts", key, another_value(key, original.KEYS.get(key))]


def test_every_flag_and_key_changes_the_recipe_or_is_listed():
    Path("i.yaml").write_text("SEED: 0")
    Path("c.yaml").write_text("epochs: 50")
    silent = []
    for source, name, words in changes():
        fields, notices = migrate(source, words)
        if fields == migrate(source, []).fields and not any(n.startswith(name) for n in notices):
            silent.append((source, name))
    assert silent == []


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        (["main.py", "--", "--drop-pth", "1"], "", "Did you mean '--drop-path'"),
        (["main.py", "--", "--lr", "fast"], "", "invalid float value"),
        (["main.py", "--", "--smoothing", "3"], "", "label_smoothing cannot be 3"),
        (["other.py"], "", "neither a YAML file nor one of the scripts"),
        (["a.yaml"], "TRAIN: {EPOCS: 3}", "Did you mean 'TRAIN.EPOCHS'"),
        (["a.yaml"], "TRAIN: {BASE_LR: fast}", "TRAIN.BASE_LR cannot be 'fast'"),
        (["a.yaml"], "TRAIN: [", "not valid YAML: line 1"),
        (["a.yaml"], "SEED: !!python/object/apply:print [1]", "not valid YAML"),
        (["a.yaml"], "BASE: [a.yaml]", "its own BASE"),
        (["gone.yaml"], "", "cannot be read"),
    ],
)
def test_bad_input_is_refused_with_its_cause(cli, arguments, text, cause):
    Path("a.yaml").write_text(text)
    done = cli("migrate", *arguments)
    assert (done.status, done.out) == (2, "")
    assert cause in done.err
