"""Translates the flags of Vision Mamba's main.py."""

import re
from collections.abc import Sequence

from foveal.config.fields import Fields
from foveal.migration import legacy_args as why
from foveal.migration import timm_settings as timm
from foveal.migration.legacy_args import Flag, LegacyArgs, parse_args

FLAGS = {
    "--batch-size": 64,
    "--epochs": 300,
    "--bce-loss": False,
    "--unscale-lr": False,
    "--model": "deit_base_patch16_224",
    "--input-size": 224,
    "--drop": 0.0,
    "--drop-path": 0.1,
    "--model-ema": Flag(bool, True, off="--no-model-ema"),
    "--model-ema-decay": 0.99996,
    "--model-ema-force-cpu": False,
    "--opt": "adamw",
    "--opt-eps": 1e-8,
    "--opt-betas": Flag(float, is_list=True),
    "--clip-grad": Flag(float),
    "--momentum": 0.9,
    "--weight-decay": 0.05,
    "--sched": "cosine",
    "--lr": 5e-4,
    "--lr-noise": Flag(float, is_list=True),
    "--lr-noise-pct": 0.67,
    "--lr-noise-std": 1.0,
    "--warmup-lr": 1e-6,
    "--min-lr": 1e-5,
    "--decay-epochs": 30.0,
    "--warmup-epochs": 5,
    "--cooldown-epochs": 10,
    "--patience-epochs": 10,
    "--decay-rate": Flag(float, 0.1, aliases=("--dr",)),
    "--color-jitter": 0.3,
    "--aa": "rand-m9-mstd0.5-inc1",
    "--smoothing": 0.1,
    "--train-interpolation": "bicubic",
    "--repeated-aug": Flag(bool, True, off="--no-repeated-aug"),
    "--train-mode": Flag(bool, True, off="--no-train-mode"),
    "--ThreeAugment": False,
    "--src": False,
    "--reprob": 0.25,
    "--remode": "pixel",
    "--recount": 1,
    "--resplit": False,
    "--mixup": 0.8,
    "--cutmix": 1.0,
    "--cutmix-minmax": Flag(float, is_list=True),
    "--mixup-prob": 1.0,
    "--mixup-switch-prob": 0.5,
    "--mixup-mode": "batch",
    "--teacher-model": "regnety_160",
    "--teacher-path": "",
    "--distillation-type": "none",
    "--distillation-alpha": 0.5,
    "--distillation-tau": 1.0,
    "--cosub": False,
    "--finetune": "",
    "--attn-only": False,
    "--data-path": "",
    "--data-set": "IMNET",
    "--inat-category": "name",
    "--output_dir": "",
    "--device": "cuda",
    "--seed": 0,
    "--resume": "",
    "--start_epoch": 0,
    "--eval": False,
    "--eval-crop-ratio": 0.875,
    "--dist-eval": False,
    "--num_workers": 10,
    "--pin-mem": Flag(bool, True, off="--no-pin-mem"),
    "--distributed": False,
    "--world_size": 1,
    "--dist_url": "env://",
    "--if_amp": Flag(bool, False, off="--no_amp"),
    "--if_continue_inf": Flag(bool, False, off="--no_continue_inf"),
    "--if_nan2num": Flag(bool, False, off="--no_nan2num"),
    "--if_random_cls_token_position": Flag(bool, False, off="--no_random_cls_token_position"),
    "--if_random_token_rank": Flag(bool, False, off="--no_random_token_rank"),
    "--local-rank": Flag(int, 0, aliases=("--local_rank",)),
}
_REASONS = {
    **dict.fromkeys(("--distributed", "--world_size", "--dist_url", "--local-rank"), why.LAUNCH),
    **dict.fromkeys(("--lr-noise", "--lr-noise-pct", "--lr-noise-std"), "the lr has no noise"),
    "--cooldown-epochs": "the original never runs its cool-down either",
    "--patience-epochs": "the lr depends on the step alone, so there is no plateau schedule",
    "--color-jitter": "the policy of --aa overrides it, in the original too",
    "--resplit": why.UNSPLIT,
    "--data-set": why.LAYOUT,
    "--inat-category": why.LAYOUT,
    "--resume": why.RESUME,
    "--start_epoch": why.START,
    "--eval": why.EVALUATE,
    "--dist-eval": "evaluation is always distributed, and counts each image once",
    "--pin-mem": why.PINNED,
    "--if_random_cls_token_position": (
        "the middle position overrides it in every published model; for a random one, set "
        'model_args.class_token = "random"'
    ),
}
_SCHEDULE = "--sched --warmup-epochs --warmup-lr --min-lr --decay-epochs --decay-rate"
_MIXING = "--mixup --cutmix --cutmix-minmax --mixup-prob --mixup-switch-prob --mixup-mode"


def translate(words: Sequence[str], processes: int) -> tuple[LegacyArgs, Fields]:
    legacy = parse_args(FLAGS, words, _REASONS)
    batch = legacy["--batch-size"] * processes
    peak = legacy["--lr"] * (1 if legacy["--unscale-lr"] else batch / 512)
    return legacy, {
        **_model(legacy),
        "data": legacy.given("--data-path"),
        "out": legacy.given("--output_dir"),
        "epochs": legacy["--epochs"],
        "batch_size": batch,
        "seed": legacy["--seed"],
        "device": legacy.given("--device"),
        "workers": legacy.given("--num_workers"),
        "precision": "fp16" if legacy["--if_amp"] else "fp32",
        "train_mode": None if legacy["--train-mode"] else False,
        **_non_finite(legacy),
        **timm.optimizer(legacy, "--opt", "--opt-eps", "--opt-betas", "--momentum"),
        "weight_decay": legacy["--weight-decay"],
        "clip": legacy["--clip-grad"],
        **timm.schedule(legacy, peak, 1, _SCHEDULE.split()),
        **_ema(legacy),
        **_images(legacy),
        **timm.mixing(legacy, _MIXING.split()),
        **_loss(legacy),
    }


def _model(legacy: LegacyArgs) -> Fields:
    name, args = legacy["--model"], {"drop_path_rate": legacy["--drop-path"]}
    if vim := re.match(r"vim_(tiny|small|base)_patch16_(stride8_)?224", name):
        if not re.search(r"pos_embed_with_(midclstok|middle_cls_token)_div2$", name):
            legacy.note("--model", "it becomes the published form, with a middle class token")
        name = f"vim_{vim[1]}{'_stride8' if vim[2] else ''}"
        if legacy["--if_random_token_rank"]:
            args["random_token_order"] = True
    if legacy["--drop"]:
        args["drop_rate"] = legacy["--drop"]
    if legacy["--attn-only"] and vim:
        legacy.note("--attn-only", "the mixers train too, which the original's pattern misses")
    return {
        "model": name,
        "model_args": args,
        "weights": legacy["--finetune"] or "none",
        "attention_only": legacy["--attn-only"] or None,
    }


def _non_finite(legacy: LegacyArgs) -> Fields:
    flags = {name: legacy.given(name) for name in ("--if_continue_inf", "--if_nan2num")}
    if flags["--if_nan2num"]:
        legacy.note(
            "--if_nan2num", "the step is skipped, as a loss set to 0 keeps its NaN gradient"
        )
    if any(flags.values()):
        return {"guard.non_finite": "skip"}
    return {"guard.non_finite": "stop" if False in flags.values() else None}


def _ema(legacy: LegacyArgs) -> Fields:
    if not legacy["--model-ema"] or not legacy["--model-ema-decay"]:
        return {}
    on_cpu = legacy["--model-ema-force-cpu"] or None
    return {"ema.decay": legacy["--model-ema-decay"], "ema.warmup": False, "ema.on_cpu": on_cpu}


def _images(legacy: LegacyArgs) -> Fields:
    fields = {"image_size": legacy["--input-size"], "interpolation": "bicubic"}
    fields |= timm.crop(legacy["--input-size"])
    fields |= {"augment.repeats": 3 if legacy["--repeated-aug"] else None}
    if fields["augment.crop"] == "resized":
        fields["crop_ratio"] = legacy["--eval-crop-ratio"]
        if legacy["--ThreeAugment"] and legacy["--src"]:
            fields |= {"augment.crop": "simple", "augment.min_area": None}
        elif legacy.given("--train-interpolation"):
            chosen = legacy.choose("--train-interpolation", timm.FILTERS, "bicubic")
            fields["augment.interpolation"] = chosen
    if legacy["--ThreeAugment"]:
        return fields | {
            "augment.policy": "three",
            "augment.color_jitter": legacy["--color-jitter"],
        }
    fields |= timm.colours(legacy, "--aa", "--color-jitter")
    return fields | timm.erasing(legacy, "--reprob", "--remode", "--recount")


def _loss(legacy: LegacyArgs) -> Fields:
    fields = {"label_smoothing": legacy["--smoothing"], "cosub": legacy["--cosub"] or None}
    if legacy["--bce-loss"]:
        if legacy["--smoothing"]:
            legacy.note("--smoothing", "it becomes 0, as with --bce-loss it makes every target 1")
        fields |= {"loss": "bce", "label_smoothing": 0.0}
    kinds = {"none": "none", "soft": "soft", "hard": "hard"}
    kind = legacy.choose("--distillation-type", kinds, "none")
    if kind == "none" or not legacy["--distillation-alpha"]:
        return fields
    if legacy["--cosub"]:
        legacy.note("--cosub", "it is added to distillation, which the original would drop")
    if legacy["--distillation-alpha"] == 1:
        fields["label_smoothing"] = 0.0
    return fields | {
        "distill.kind": kind,
        "distill.teacher": legacy["--teacher-model"],
        "distill.weights": legacy["--teacher-path"] or "pretrained",
        "distill.alpha": legacy["--distillation-alpha"],
        "distill.temperature": legacy["--distillation-tau"] if kind == "soft" else None,
    }
