"""Translates InternImage's YAML files, and the flags of its main.py, which override them."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from foveal.config.fields import Fields, flatten
from foveal.errors import InputError, suggestion
from foveal.migration import legacy_args as why
from foveal.migration import timm_settings as timm
from foveal.migration.legacy_args import Flag, LegacyArgs, parse_flags
from foveal.migration.yaml_files import pairs, read_yaml, typed
from foveal.models.variants import VARIANTS

# Under MODEL.INTERN_IMAGE. In lower case, each is an argument of the model.
_ARCHITECTURE: dict[str, Any] = {
    "CHANNELS": 64,
    "DEPTHS": [4, 4, 18, 4],
    "GROUPS": [4, 8, 16, 32],
    "LAYER_SCALE": None,
    "OFFSET_SCALE": 1.0,
    "MLP_RATIO": 4.0,
    "POST_NORM": False,
    "RES_POST_NORM": False,
    "DW_KERNEL_SIZE": None,
    "USE_CLIP_PROJECTOR": False,
    "LEVEL2_POST_NORM": False,
    "LEVEL2_POST_NORM_BLOCK_IDS": None,
    "CENTER_FEATURE_SCALE": False,
    "REMOVE_CENTER": False,
}
KEYS = {
    "DATA.BATCH_SIZE": 128,
    "DATA.DATA_PATH": "",
    "DATA.IMG_SIZE": 224,
    "DATA.INTERPOLATION": "bicubic",
    "DATA.NUM_WORKERS": 8,
    "MODEL.TYPE": "intern_image",
    "MODEL.PRETRAINED": "",
    "MODEL.DROP_PATH_RATE": 0.1,
    "MODEL.LABEL_SMOOTHING": 0.1,
    **{f"MODEL.INTERN_IMAGE.{key}": value for key, value in _ARCHITECTURE.items()},
    "TRAIN.EPOCHS": 300,
    "TRAIN.WARMUP_EPOCHS": 20.0,
    "TRAIN.WEIGHT_DECAY": 0.05,
    "TRAIN.BASE_LR": 5e-4,
    "TRAIN.WARMUP_LR": 5e-7,
    "TRAIN.MIN_LR": 5e-6,
    "TRAIN.CLIP_GRAD": 5.0,
    "TRAIN.ACCUMULATION_STEPS": 0,
    "TRAIN.USE_CHECKPOINT": False,
    "TRAIN.LR_SCHEDULER.NAME": "cosine",
    "TRAIN.LR_SCHEDULER.DECAY_EPOCHS": 30.0,
    "TRAIN.LR_SCHEDULER.DECAY_RATE": 0.1,
    "TRAIN.OPTIMIZER.NAME": "adamw",
    "TRAIN.OPTIMIZER.EPS": 1e-8,
    "TRAIN.OPTIMIZER.BETAS": [0.9, 0.999],
    "TRAIN.OPTIMIZER.MOMENTUM": 0.9,
    "TRAIN.OPTIMIZER.USE_ZERO": False,
    "TRAIN.OPTIMIZER.FREEZE_BACKBONE": None,
    "TRAIN.OPTIMIZER.DCN_LR_MUL": None,
    "TRAIN.EMA.ENABLE": False,
    "TRAIN.EMA.DECAY": 0.9998,
    "TRAIN.LR_LAYER_DECAY": False,
    "TRAIN.LR_LAYER_DECAY_RATIO": 0.875,
    "AUG.COLOR_JITTER": 0.4,
    "AUG.AUTO_AUGMENT": "rand-m9-mstd0.5-inc1",
    "AUG.REPROB": 0.25,
    "AUG.REMODE": "pixel",
    "AUG.RECOUNT": 1,
    "AUG.MIXUP": 0.8,
    "AUG.CUTMIX": 1.0,
    "AUG.CUTMIX_MINMAX": None,
    "AUG.MIXUP_PROB": 1.0,
    "AUG.MIXUP_SWITCH_PROB": 0.5,
    "AUG.MIXUP_MODE": "batch",
    "AUG.MEAN": [0.485, 0.456, 0.406],
    "AUG.STD": [0.229, 0.224, 0.225],
    "TEST.CROP": True,
    "AMP_OPT_LEVEL": "",
    "AMP_TYPE": "float16",
    "OUTPUT": "",
    "TAG": "default",
    "PRINT_FREQ": 10,
    "SEED": 0,
    "SAVE_CKPT_NUM": 1,
}
_IN_PLACE = "images and archives are read in place"
_NEVER_PASSED = "the original never passes it to the model"
REASONS = {
    "DATA.DATASET": why.LAYOUT,
    **dict.fromkeys(("DATA.ZIP_MODE", "DATA.CACHE_MODE", "DATA.IMG_ON_MEMORY"), _IN_PLACE),
    "DATA.PIN_MEMORY": why.PINNED,
    "MODEL.NAME": "a run is named by --out",
    "MODEL.RESUME": why.RESUME,
    "MODEL.NUM_CLASSES": why.LAYOUT,
    "MODEL.DROP_RATE": _NEVER_PASSED,
    "MODEL.DROP_PATH_TYPE": _NEVER_PASSED,
    "MODEL.INTERN_IMAGE.CORE_OP": "the operator's backend is chosen for the device",
    "TRAIN.START_EPOCH": why.START,
    "TRAIN.AUTO_RESUME": "the same command always continues its run",
    "TRAIN.RAND_INIT_FT_HEAD": "a head for other classes starts fresh, unless head_rows maps it",
    "AUG.COLOR_JITTER": "AUG.AUTO_AUGMENT overrides it, in the original too",
    "AUG.RANDOM_RESIZED_CROP": "evaluation never crops at random",
    "TEST.SEQUENTIAL": "evaluation is always distributed, and counts each image once",
    "SAVE_FREQ": why.SAVE_EVERY,
    "EVAL_FREQ": why.EVAL_EVERY,
    "EVAL_MODE": why.EVALUATE,
    "THROUGHPUT_MODE": "timing is a command of its own, foveal throughput",
    "LOCAL_RANK": why.LAUNCH,
    "EVAL_22K_TO_1K": "give the map to foveal eval --classes",
}
# Each flag's key and type.
FLAGS: dict[str, tuple[str, type]] = {
    "--batch-size": ("DATA.BATCH_SIZE", int),
    "--dataset": ("DATA.DATASET", str),
    "--data-path": ("DATA.DATA_PATH", str),
    "--zip": ("DATA.ZIP_MODE", bool),
    "--cache-mode": ("DATA.CACHE_MODE", str),
    "--pretrained": ("MODEL.PRETRAINED", str),
    "--resume": ("MODEL.RESUME", str),
    "--accumulation-steps": ("TRAIN.ACCUMULATION_STEPS", int),
    "--use-checkpoint": ("TRAIN.USE_CHECKPOINT", bool),
    "--amp-opt-level": ("AMP_OPT_LEVEL", str),
    "--output": ("OUTPUT", str),
    "--tag": ("TAG", str),
    "--eval": ("EVAL_MODE", bool),
    "--throughput": ("THROUGHPUT_MODE", bool),
    "--save-ckpt-num": ("SAVE_CKPT_NUM", int),
    "--use-zero": ("TRAIN.OPTIMIZER.USE_ZERO", bool),
    "--local-rank": ("LOCAL_RANK", int),
    "--local_rank": ("LOCAL_RANK", int),
}
_OPTIMIZER = [f"TRAIN.OPTIMIZER.{key}" for key in ("NAME", "EPS", "BETAS", "MOMENTUM")]
_SCHEDULE = [
    *("TRAIN.LR_SCHEDULER.NAME", "TRAIN.WARMUP_EPOCHS", "TRAIN.WARMUP_LR", "TRAIN.MIN_LR"),
    *("TRAIN.LR_SCHEDULER.DECAY_EPOCHS", "TRAIN.LR_SCHEDULER.DECAY_RATE"),
]
_MIXING = [
    *("AUG.MIXUP", "AUG.CUTMIX", "AUG.CUTMIX_MINMAX"),
    *("AUG.MIXUP_PROB", "AUG.MIXUP_SWITCH_PROB", "AUG.MIXUP_MODE"),
]


def translate(words: Sequence[str], processes: int) -> tuple[LegacyArgs, Fields]:
    legacy = _parse(words)
    per_gpu, passes = legacy["DATA.BATCH_SIZE"], max(1, legacy["TRAIN.ACCUMULATION_STEPS"])
    scale = per_gpu * processes * passes / 512
    fields = {
        **_model(legacy),
        **_run(legacy),
        "epochs": legacy["TRAIN.EPOCHS"],
        "batch_size": per_gpu * processes * passes,
        **timm.optimizer(legacy, *_OPTIMIZER),
        "weight_decay": legacy["TRAIN.WEIGHT_DECAY"],
        "clip": legacy["TRAIN.CLIP_GRAD"],
        **timm.schedule(legacy, legacy["TRAIN.BASE_LR"] * scale, scale, _SCHEDULE),
        **_lr_multipliers(legacy),
        **_images(legacy),
        **timm.mixing(legacy, _MIXING),
        "label_smoothing": legacy["MODEL.LABEL_SMOOTHING"],
    }
    if legacy["TRAIN.EMA.ENABLE"] and legacy["TRAIN.EMA.DECAY"]:
        fields |= {"ema.decay": legacy["TRAIN.EMA.DECAY"], "ema.warmup": False}
    return legacy, fields


def _parse(words: Sequence[str]) -> LegacyArgs:
    known = {flag: Flag(kind) for flag, (_, kind) in FLAGS.items()}
    flags = parse_flags(known | {"--cfg": Flag(str), "--opts": Flag(str, is_list=True)}, words)
    file, _ = flags.pop("--cfg", ("", ""))
    values = read_yaml(file) if file else {}
    values |= pairs(flags.pop("--opts")[0]) if "--opts" in flags else {}
    legacy = LegacyArgs(KEYS | {"--cfg": PurePath(file).stem}, REASONS)
    for key, value in values.items():
        if value is None and any(known.startswith(f"{key}.") for known in KEYS):
            continue  # An empty section.
        if key not in KEYS | REASONS:
            raise InputError(f"InternImage has no key {key}.{suggestion(key, KEYS | REASONS)}")
        no_clipping = key == "TRAIN.CLIP_GRAD" and value in (None, "None")
        legacy.give(key, 0.0 if no_clipping else typed(key, value, KEYS.get(key, "")))
    for flag, (value, spelling) in flags.items():
        legacy.give(FLAGS[flag][0], value, spelling)
    return legacy


def _model(legacy: LegacyArgs) -> Fields:
    if legacy["MODEL.TYPE"].lower() != "intern_image":
        legacy.note("MODEL.TYPE", "only intern_image exists here")
    wanted = {key.lower(): legacy[f"MODEL.INTERN_IMAGE.{key}"] for key in _ARCHITECTURE}
    plain = {key.lower(): value for key, value in _ARCHITECTURE.items()}
    variants = {
        name: plain | flatten(variant.options)
        for name, variant in VARIANTS.items()
        if name.startswith("internimage")
    }
    # Use the variant of this width, unless an argument would have to be None, which TOML lacks.
    name = next(
        (
            name
            for name, own in variants.items()
            if own["channels"] == wanted["channels"]
            and all(own[key] is None for key, value in wanted.items() if value is None)
        ),
        "internimage_t",
    )
    args = {key: value for key, value in wanted.items() if value != variants[name][key]}
    weights = legacy["MODEL.PRETRAINED"]
    if "22k" in PurePath(weights).name and "22kto1k" not in PurePath(weights).name:
        legacy.note("MODEL.PRETRAINED", "to keep the head's ImageNet-1k rows, add --head-rows MAP")
    return {
        "model": name,
        "model_args": args | {"drop_path_rate": legacy["MODEL.DROP_PATH_RATE"]},
        "weights": weights or "none",
        "activation_checkpointing": legacy["TRAIN.USE_CHECKPOINT"] or None,
    }


def _run(legacy: LegacyArgs) -> Fields:
    fields = {
        "data": legacy.given("DATA.DATA_PATH"),
        "seed": legacy["SEED"],
        "workers": legacy.given("DATA.NUM_WORKERS"),
        "log_every": legacy.given("PRINT_FREQ"),
        "parallel.exchange": "fp16",
    }
    if (output := legacy.given("OUTPUT")) or legacy.given("TAG"):
        fields["out"] = str(
            PurePath(output or "output", legacy["--cfg"], legacy.given("TAG") or "")
        )
    if kept := legacy.given("SAVE_CKPT_NUM"):
        fields["keep_checkpoints"] = max(2, kept)
        if kept < 2:
            legacy.note("SAVE_CKPT_NUM", "two are kept, in case the newer one is damaged")
    if legacy["TRAIN.OPTIMIZER.USE_ZERO"]:
        legacy.note("TRAIN.OPTIMIZER.USE_ZERO", "it becomes fsdp, which shards the weights too")
        fields["parallel.strategy"] = "fsdp"
    if legacy["AMP_OPT_LEVEL"] == "O0":
        legacy.note(
            "AMP_OPT_LEVEL", "O0 is fp32; in a file, the original's default flag overrode it"
        )
        fields["precision"] = "fp32"
    elif legacy["AMP_OPT_LEVEL"] or legacy.given("AMP_TYPE"):
        kinds = {"float16": "fp16", "bfloat16": "bf16"}
        fields["precision"] = legacy.choose("AMP_TYPE", kinds, "fp16")
    return fields


def _lr_multipliers(legacy: LegacyArgs) -> Fields:
    offsets, frozen = "TRAIN.OPTIMIZER.DCN_LR_MUL", "TRAIN.OPTIMIZER.FREEZE_BACKBONE"
    fields = {"offset_multiplier": legacy[offsets]}
    if legacy["TRAIN.LR_LAYER_DECAY"]:
        fields["layer_decay"] = legacy["TRAIN.LR_LAYER_DECAY_RATIO"]
    elif legacy[offsets] is not None:
        legacy.note(offsets, "it acts here, though in the original only with layer decay")
    if legacy[frozen] is not None:
        stages = typed(frozen, legacy[frozen], [0])
        fields["freeze"] = [f"levels.{stage}" for stage in stages]
    return fields


def _images(legacy: LegacyArgs) -> Fields:
    return {
        "image_size": legacy["DATA.IMG_SIZE"],
        "crop_ratio": 1.0,
        "fit": None if legacy["TEST.CROP"] else "squash",
        "interpolation": legacy.choose("DATA.INTERPOLATION", timm.FILTERS, "bicubic"),
        "mean": legacy.given("AUG.MEAN"),
        "std": legacy.given("AUG.STD"),
        **timm.crop(legacy["DATA.IMG_SIZE"]),
        **timm.colours(legacy, "AUG.AUTO_AUGMENT", "AUG.COLOR_JITTER"),
        **timm.erasing(legacy, "AUG.REPROB", "AUG.REMODE", "AUG.RECOUNT"),
    }
