"""Translates the flags of the three scripts of yjh0410's MAE."""

import re
from collections.abc import Sequence
from typing import Any

from foveal.config.fields import Fields
from foveal.errors import InputError
from foveal.migration import legacy_args as why
from foveal.migration import timm_settings as timm
from foveal.migration.legacy_args import Flag, LegacyArgs, parse_args

_COMMON = {
    "--seed": 42,
    "--img_size": 224,
    "--img_dim": 3,
    "--patch_size": 16,
    "--cuda": False,
    "--batch_size": 256,
    "--num_workers": 4,
    "--path_to_save": "weights/",
    "--tfboard": False,
    "--eval": False,
    "--start_epoch": 0,
    "--dataset": "cifar10",
    "--root": "",
    "--num_classes": Flag(int),
    "--model": Flag(str, "vit_t", aliases=("-m",)),
    "--resume": "",
    "--drop_path": 0.0,
    "--lr_scheduler": Flag(str, "cosine", aliases=("-lrs",)),
    "--weight_decay": Flag(float, 0.05, aliases=("-wd",)),
    "--base_lr": 1e-3,
    "--min_lr": 0.0,
    "--grad_accumulate": Flag(int, 1, aliases=("-accu",)),
    "--max_grad_norm": Flag(float),
    "--distributed": Flag(bool, False, aliases=("-dist",)),
    "--dist_url": "env://",
    "--world_size": 1,
    "--local_rank": Flag(int, -1, aliases=("--local-rank",)),
}
_OPTIMIZER = {"--optimizer": Flag(str, "adamw", aliases=("-opt",))}
_SUPERVISED = _COMMON | {
    "--wp_epoch": 5,
    "--max_epoch": 50,
    "--eval_epoch": 5,
    "--pretrained": "",
    "--ema": False,
    "--learnable_pos": False,
    "--sybn": False,
}
PHASES: dict[str, dict[str, Any]] = {
    "pretrain": {
        **_COMMON,
        **_OPTIMIZER,
        "--wp_epoch": 40,
        "--max_epoch": 400,
        "--eval_epoch": 20,
        "--mask_ratio": 0.75,
        "--loss_type": "mae",
        "--norm_pix_loss": False,
    },
    "finetune": {
        **_SUPERVISED,
        **_OPTIMIZER,
        "--drop_path": 0.1,
        "--min_lr": 1e-6,
        "--layer_decay": 0.75,
        "--color_jitter": Flag(float),
        "--aa": "rand-m9-mstd0.5-inc1",
        "--smoothing": 0.1,
        "--reprob": 0.25,
        "--remode": "pixel",
        "--recount": 1,
        "--resplit": False,
        "--mixup": 0.0,
        "--cutmix": 0.0,
        "--cutmix_minmax": Flag(float, is_list=True),
        "--mixup_prob": 1.0,
        "--mixup_switch_prob": 0.5,
        "--mixup_mode": "batch",
    },
    "linprobe": {**_SUPERVISED, "--base_lr": 0.1},
}
_IGNORED = "the original accepts it and does nothing with it"
_REASONS = {
    **dict.fromkeys(("--distributed", "--dist_url", "--world_size", "--local_rank"), why.LAUNCH),
    "--img_dim": "every image is read as RGB",
    "--cuda": "a GPU is used if there is one",
    "--eval": why.EVALUATE,
    "--start_epoch": why.START,
    "--eval_epoch": why.EVAL_EVERY,
    "--num_classes": why.LAYOUT,
    "--resume": why.RESUME,
    "--loss_type": _IGNORED,
    "--ema": f"{_IGNORED}; for an EMA, set ema.decay",
    "--drop_path": "a probe's encoder is frozen",
    "--learnable_pos": "fine-tuning always trains the position embedding, and a probe never does",
    "--resplit": why.UNSPLIT,
}
_MIXING = "--mixup --cutmix --cutmix_minmax --mixup_prob --mixup_switch_prob --mixup_mode"
_WARMUP_START = 0.00066667


def translate(phase: str, words: Sequence[str], processes: int) -> tuple[LegacyArgs, Fields]:
    legacy = parse_args(PHASES[phase], words, _REASONS)
    size = re.fullmatch(r"(mae_)?vit_([tsblh])(iny|mall|ase|arge|uge)?", legacy["--model"])
    if size is None:
        raise InputError(
            f"MAE has no model '{legacy['--model']}'. It has vit_t, _s, _b, _l and _h."
        )
    batch, passes = max(1, legacy["--batch_size"]), max(1, legacy["--grad_accumulate"])
    if batch % processes:
        raise InputError(f"A total batch of {batch} cannot be shared by {processes} processes.")
    if phase != "linprobe":
        passes = max(passes, 256 // batch)
    if legacy["--dataset"].startswith("cifar") and legacy.given("--img_size") is None:
        legacy.note("--img_size", "it is the default, 224; CIFAR's recipe has 32, in patches of 2")
    args = {"patch_size": legacy["--patch_size"]}
    fields = {
        "model": f"mae_vit_{size[2]}",
        "model_args": args,
        "data": legacy.given("--root"),
        "out": legacy.given("--path_to_save"),
        "image_size": legacy["--img_size"],
        "epochs": legacy["--max_epoch"],
        "batch_size": batch * passes,
        "seed": legacy["--seed"],
        "workers": legacy.given("--num_workers"),
        "track.tensorboard": legacy["--tfboard"] or None,
        "weight_decay": legacy["--weight_decay"],
        "clip": legacy["--max_grad_norm"],
        **_schedule(legacy, timm.rounded(legacy["--base_lr"] * batch * passes / 256)),
        **_images(legacy, phase),
    }
    if phase != "linprobe":
        fields["optimizer"] = legacy["--optimizer"].lower()
        args["drop_path_rate"] = legacy["--drop_path"]
        if legacy["--drop_path"]:
            legacy.note("--drop_path", "it acts here, though in the original it does nothing")
    if phase == "pretrain":
        return legacy, fields | _pretraining(legacy)
    fields["weights"] = legacy["--pretrained"] or "none"
    fields["parallel.sync_batchnorm"] = legacy["--sybn"] or None
    if phase == "linprobe":
        return legacy, fields | {"probe": "linear", "optimizer": "lars", "label_smoothing": 0.0}
    if legacy["--layer_decay"] != 1:
        legacy.note("--layer_decay", "it acts here; for the original's single lr, set it to 1")
    fields |= {"layer_decay": legacy["--layer_decay"], "label_smoothing": legacy["--smoothing"]}
    return legacy, fields | timm.mixing(legacy, _MIXING.split())


def _pretraining(legacy: LegacyArgs) -> Fields:
    fields = {
        "task": "mae",
        "weights": "none",
        "mae.mask_ratio": legacy["--mask_ratio"],
        "mae.normalize_targets": legacy["--norm_pix_loss"],
        "betas": [0.9, 0.95] if "adam" in legacy["--optimizer"].lower() else None,
    }
    no_decay = {"decay_all": True, "no_decay": ["*.bias", "*.norm1", "*.norm2"]}
    return fields | no_decay if legacy["--weight_decay"] else fields


def _schedule(legacy: LegacyArgs, peak: float) -> Fields:
    shape = legacy.choose("--lr_scheduler", {"cosine": "cosine", "step": "step"}, "cosine")
    fields = {
        "lr": peak,
        "schedule.shape": shape,
        "schedule.warmup_epochs": legacy["--wp_epoch"],
        "schedule.warmup_lr": timm.rounded(_WARMUP_START * peak) if legacy["--wp_epoch"] else None,
    }
    if shape == "cosine":
        return fields | {"schedule.floor": legacy["--min_lr"]}
    # The floor stops it after two drops.
    drops = {"schedule.step_epochs": max(1, legacy["--max_epoch"] // 3)}
    return fields | drops | {"schedule.floor": timm.rounded(peak / 100)}


def _images(legacy: LegacyArgs, phase: str) -> Fields:
    if legacy["--dataset"].startswith("cifar"):
        plain = {"augment.crop": "none", "augment.flip": 0.0, "crop_ratio": 1.0}
        return plain | {"mean": [0.5] * 3, "std": [0.5] * 3}
    fields = {
        "crop_ratio": 0.875 if legacy["--img_size"] <= 224 else 1.0,
        "augment.crop": "resized",
        "augment.min_area": 0.2 if phase == "pretrain" else 0.08,
        "augment.flip": 0.5,
    }
    if phase == "finetune":
        fields |= timm.colours(legacy, "--aa", "--color_jitter")
        fields |= timm.erasing(legacy, "--reprob", "--remode", "--recount")
    return fields
