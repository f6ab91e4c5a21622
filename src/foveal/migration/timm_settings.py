"""Translates the timm settings that Vim, InternImage and MAE share under different names."""

from collections.abc import Sequence

from foveal.config.fields import Fields
from foveal.migration.legacy_args import LegacyArgs

FILTERS = {name: name for name in ("bicubic", "bilinear", "lanczos", "nearest")}
_FILLS = {"pixel": "noise", "rand": "colour", "const": "mean"}
_MODES = {"batch": "batch", "pair": "pair", "elem": "element"}


def rounded(value: float) -> float:
    """Round away the floating-point error of scaling."""
    return float(f"{value:.12g}")


def crop(size: int) -> Fields:
    """Tiny images are padded and cropped, not resized."""
    if size <= 32:
        return {"augment.crop": "shift", "augment.shift": 4, "augment.flip": 0.5, "crop_ratio": 1.0}
    return {"augment.crop": "resized", "augment.min_area": 0.08, "augment.flip": 0.5}


def colours(legacy: LegacyArgs, policy: str, jitter: str) -> Fields:
    """Translate colour augmentation. In timm an AutoAugment policy overrides colour jitter."""
    if legacy[policy].lower() not in ("", "none"):
        return {"augment.policy": legacy[policy]}
    return {"augment.color_jitter": legacy[jitter] or None}


def erasing(legacy: LegacyArgs, chance: str, mode: str, count: str) -> Fields:
    if not legacy[chance]:
        return {}
    return {
        "augment.erase": legacy[chance],
        "augment.erase_fill": legacy.choose(mode, _FILLS, "noise"),
        "augment.erase_count": legacy[count],
    }


def mixing(legacy: LegacyArgs, names: Sequence[str]) -> Fields:
    mixup, cutmix, sides, chance, switch, mode = names
    cuts: Fields = (
        {"mix.cutmix_sides": legacy[sides]} if legacy[sides] else {"mix.cutmix": legacy[cutmix]}
    )
    fields = {"mix.mixup": legacy[mixup], **cuts}
    if not any(fields.values()):
        return fields
    if not legacy[chance]:
        return {"mix.mixup": 0.0, "mix.cutmix": 0.0}
    if all(fields.values()):
        if legacy[switch] in (0, 1):
            fields = {"mix.mixup": 0.0, **cuts} if legacy[switch] else {"mix.mixup": legacy[mixup]}
        else:
            fields["mix.cutmix_chance"] = legacy[switch]
    return fields | {"mix.chance": legacy[chance], "mix.mode": legacy.choose(mode, _MODES, "batch")}


def optimizer(legacy: LegacyArgs, name: str, eps: str, betas: str, momentum: str) -> Fields:
    """In these scripts sgd has Nesterov's momentum, and "momentum" is the plain kind."""
    kind = legacy[name].lower().removeprefix("fused")
    if kind in ("sgd", "nesterov", "momentum"):
        is_nesterov = kind != "momentum" and legacy[momentum] > 0
        return {"optimizer": "sgd", "momentum": legacy[momentum], "nesterov": is_nesterov}
    if any(part in kind for part in ("sgd", "rmsprop", "lar")):
        return {"optimizer": kind, "momentum": legacy[momentum], "eps": legacy.given(eps)}
    return {"optimizer": kind, "eps": legacy.given(eps), "betas": legacy.given(betas)}


def schedule(legacy: LegacyArgs, peak: float, scale: float, names: Sequence[str]) -> Fields:
    """Translate timm's schedule, which decays from step 0. `scale` is for warm-up and min lr."""
    shape, warmup, start, floor, every, factor = names
    fields: Fields = {"lr": rounded(peak), "schedule.warmup_epochs": legacy[warmup]}

    def at_most_peak(name: str) -> float:
        if rounded(scale * legacy[name]) > fields["lr"]:
            legacy.note(name, f"it is lowered to the peak lr, {fields['lr']}")
        return min(rounded(scale * legacy[name]), rounded(peak))

    kind = legacy.choose(shape, {name: name for name in ("cosine", "step", "linear")}, "cosine")
    if kind == "step":
        fields |= {"schedule.step_epochs": legacy[every], "schedule.step_factor": legacy[factor]}
    elif kind == "linear":
        fields["schedule.floor"] = rounded(peak / 100)
    elif (lowest := at_most_peak(floor)) < fields["lr"]:
        fields["schedule.floor"] = lowest
    else:
        kind = "constant"
    if legacy[warmup] and (first := at_most_peak(start)) == fields["lr"]:
        fields["schedule.warmup_epochs"] = 0
    elif legacy[warmup]:
        fields["schedule.warmup_lr"] = first
        fields["schedule.from_start"] = kind in ("cosine", "step") or None
    return fields | {"schedule.shape": kind}
