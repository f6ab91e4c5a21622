"""Translates CGFormer's YAML file, whose sections are ignored, and the flags of its train.py."""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from foveal.config.fields import Fields
from foveal.errors import InputError, suggestion
from foveal.migration import legacy_args as why
from foveal.migration.legacy_args import Flag, LegacyArgs, parse_flags
from foveal.migration.timm_settings import rounded
from foveal.migration.yaml_files import pairs, read_yaml, typed
from foveal.optim.config import SWIN_PARTS

KEYS = {
    "swin_type": "base",
    "swin_pretrain": "",
    "window12": False,
    "bert": "bert-base-uncased",
    "mha": "8-8-8-8",
    "input_size": 480,
    "word_len": 20,
    "num_token": 2,
    "token_dim": 512,
    "sync_bn": True,
    "workers": 32,
    "batch_size": 64,
    "epochs": 50,
    "lr_backbone": 5e-5,
    "lr_text_encoder": 5e-5,
    "lr": 1e-4,
    "weight_decay": 1e-4,
    "amsgrad": True,
    "manual_seed": None,
    "print_freq": 100,
    "exp_name": "",
    "output_folder": "",
    "weight": "",
}
_IN_PLACE = "the refer layout is read in place, with no database: give --data refer/refcoco"
_LAUNCH_KEYS = ("dist_url", "dist_backend", "multiprocessing_distributed", "world_size", "rank")
REASONS = {
    **dict.fromkeys(("dataset", "train_lmdb", "val_lmdb", "test_lmdb", "mask_root"), _IN_PLACE),
    **dict.fromkeys(("train_split", "val_split"), "a run trains on train and validates on val"),
    **dict.fromkeys(("word_dim", "vis_dim"), "it follows from the text encoder and token_dim"),
    **dict.fromkeys(("dropout", "fusion_drop"), "the dropouts are fixed at the published values"),
    **dict.fromkeys(_LAUNCH_KEYS, why.LAUNCH),
    "workers_val": "validation uses as many workers as training",
    "batch_size_val": "validation's batch follows from the image size",
    "start_epoch": why.START,
    "save_freq": why.SAVE_EVERY,
    "resume": why.RESUME,
    "evaluate": "a run always validates",
    "test_split": "give it to foveal eval --split",
    "visualize": "foveal predict draws masks and overlays",
    "swin_pretrain": "weight holds the backbone too",
}
_PARTS = {"lr_backbone": SWIN_PARTS, "lr_text_encoder": ["text_encoder"]}
_SIZES = {name: name[0] for name in ("tiny", "small", "base", "large")}


def recognises(values: Mapping[str, Any]) -> bool:
    """Tell CGFormer's files from InternImage's, whose keys are in capitals."""
    return any(key.rpartition(".")[2] in KEYS | REASONS for key in values)


def translate(words: Sequence[str], processes: int) -> tuple[LegacyArgs, Fields]:
    legacy = _parse(words)
    lr, workers = legacy["lr"], legacy.given("workers")
    if lr <= 0:
        raise InputError("lr must be above 0.")
    folder = [part for key in ("output_folder", "exp_name") if (part := legacy[key])]
    if legacy.given("manual_seed") is None:
        legacy.note("manual_seed", "it is 0 where the original would draw one")
    return legacy, {
        "task": "referring",
        **_model(legacy),
        "out": str(PurePath(*folder)) if folder else None,
        "image_size": legacy["input_size"],
        "referring.text_length": legacy["word_len"],
        "epochs": legacy["epochs"],
        "batch_size": legacy["batch_size"],
        "seed": legacy["manual_seed"],
        "workers": workers and math.ceil(workers / processes),
        "log_every": legacy.given("print_freq"),
        "parallel.sync_batchnorm": legacy["sync_bn"],
        "optimizer": "adamw",
        "amsgrad": legacy["amsgrad"],
        "lr": lr,
        "backbone_multiplier": rounded(legacy["lr_backbone"] / lr) or None,
        "text_multiplier": rounded(legacy["lr_text_encoder"] / lr) or None,
        "freeze": [name for key, names in _PARTS.items() if not legacy[key] for name in names]
        or None,
        "weight_decay": legacy["weight_decay"],
        "decay_all": legacy["weight_decay"] > 0,
        "schedule.shape": "polynomial",
        "schedule.warmup_steps": 0,
    }


def _parse(words: Sequence[str]) -> LegacyArgs:
    flags = parse_flags({"--config": Flag(str), "--opts": Flag(str, is_list=True)}, words)
    if "--config" not in flags:
        raise InputError("CGFormer's train.py needs --config FILE.yaml.")
    values = read_yaml(flags["--config"][0]) | pairs(flags.get("--opts", ((),))[0])
    names = {spelling: spelling.rpartition(".")[2] for spelling in values}
    unknown = {
        key: f"CGFormer has no such key.{suggestion(key, KEYS | REASONS)}".removesuffix(".")
        for key in names.values() - (KEYS | REASONS).keys()
    }
    legacy = LegacyArgs(KEYS, REASONS | unknown)
    for spelling, key in names.items():
        legacy.give(key, typed(spelling, values[spelling], KEYS.get(key, "")), spelling)
    return legacy


def _model(legacy: LegacyArgs) -> Fields:
    letter = legacy.choose("swin_type", _SIZES, "b")
    weights = legacy["weight"] or legacy["swin_pretrain"] or "pretrained"
    has_window12 = legacy["window12"] or "window12" in weights
    if weights == "pretrained":
        legacy.note("window12", "timm's Swin is used, with a window of 12 from Swin-B up")
        has_window12 = letter in "bl"
    args = {
        "window_size": 12 if has_window12 else 7,
        "text_encoder": legacy["bert"],
        "token_dim": legacy["token_dim"],
        "num_tokens": legacy["num_token"],
        "fusion_heads": typed("mha", (legacy["mha"] or "1-1-1-1").split("-"), [8]),
    }
    return {"model": f"cgformer_swin_{letter}", "model_args": args, "weights": weights}
