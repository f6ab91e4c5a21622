"""What Vim, InternImage and MAE all hand to timm, each under its own names."""

from collections.abc import Sequence

from foveal.recipes.fields import Fields
from foveal.recipes.migration.sheet import Sheet

FILTERS = {name: name for name in ("bicubic", "bilinear", "lanczos", "nearest")}
_FILLS = {"pixel": "noise", "rand": "colour", "const": "mean"}
_MODES = {"batch": "batch", "pair": "pair", "elem": "element"}


def rounded(rate: float) -> float:
    """Without the dust that scaling leaves."""
    return float(f"{rate:.12g}")


def crop(size: int) -> Fields:
    """Tiny images are padded and cropped, not resized."""
    if size <= 32:
        return {"augment.crop": "shift", "augment.shift": 4, "augment.flip": 0.5, "crop_ratio": 1.0}
    return {"augment.crop": "resized", "augment.min_area": 0.08, "augment.flip": 0.5}


def colours(sheet: Sheet, policy: str, jitter: str) -> Fields:
    """In timm a policy displaces the jitter."""
    if sheet[policy].lower() not in ("", "none"):
        return {"augment.policy": sheet[policy]}
    return {"augment.color_jitter": sheet[jitter] or None}


def erasing(sheet: Sheet, chance: str, mode: str, count: str) -> Fields:
    if not sheet[chance]:
        return {}
    return {
        "augment.erase": sheet[chance],
        "augment.erase_fill": sheet.choose(mode, _FILLS, "noise"),
        "augment.erase_count": sheet[count],
    }


def mixing(sheet: Sheet, names: Sequence[str]) -> Fields:
    mixup, cutmix, sides, chance, switch, mode = names
    cuts: Fields = (
        {"mix.cutmix_sides": sheet[sides]} if sheet[sides] else {"mix.cutmix": sheet[cutmix]}
    )
    fields = {"mix.mixup": sheet[mixup], **cuts}
    if not any(fields.values()):
        return fields
    if not sheet[chance]:
        return {"mix.mixup": 0.0, "mix.cutmix": 0.0}
    if all(fields.values()):
        if sheet[switch] in (0, 1):
            fields = {"mix.mixup": 0.0, **cuts} if sheet[switch] else {"mix.mixup": sheet[mixup]}
        else:
            fields["mix.cutmix_chance"] = sheet[switch]
    return fields | {"mix.chance": sheet[chance], "mix.mode": sheet.choose(mode, _MODES, "batch")}


def optimizer(sheet: Sheet, name: str, eps: str, betas: str, momentum: str) -> Fields:
    """In these scripts sgd has Nesterov's momentum, and "momentum" is the plain kind."""
    kind = sheet[name].lower().removeprefix("fused")
    if kind in ("sgd", "nesterov", "momentum"):
        is_nesterov = kind != "momentum" and sheet[momentum] > 0
        return {"optimizer": "sgd", "momentum": sheet[momentum], "nesterov": is_nesterov}
    if any(part in kind for part in ("sgd", "rmsprop", "lar")):
        return {"optimizer": kind, "momentum": sheet[momentum], "eps": sheet.given(eps)}
    return {"optimizer": kind, "eps": sheet.given(eps), "betas": sheet.given(betas)}


def schedule(sheet: Sheet, peak: float, scale: float, names: Sequence[str]) -> Fields:
    """timm's, which times its decay from the first step. `scale` is on the two lesser rates."""
    shape, warmup, start, floor, every, factor = names
    fields: Fields = {"lr": rounded(peak), "schedule.warmup_epochs": sheet[warmup]}

    def at_most_peak(name: str) -> float:
        if rounded(scale * sheet[name]) > fields["lr"]:
            sheet.remark(name, f"it is lowered to the peak rate, {fields['lr']}, which is below it")
        return min(rounded(scale * sheet[name]), rounded(peak))

    kind = sheet.choose(shape, {name: name for name in ("cosine", "step", "linear")}, "cosine")
    if kind == "step":
        fields |= {"schedule.step_epochs": sheet[every], "schedule.step_factor": sheet[factor]}
    elif kind == "linear":
        fields["schedule.floor"] = rounded(peak / 100)
    elif (lowest := at_most_peak(floor)) < fields["lr"]:
        fields["schedule.floor"] = lowest
    else:
        kind = "constant"
    if sheet[warmup] and (first := at_most_peak(start)) == fields["lr"]:
        fields["schedule.warmup_epochs"] = 0
    elif sheet[warmup]:
        fields["schedule.warmup_lr"] = first
        fields["schedule.from_start"] = kind in ("cosine", "step") or None
    return fields | {"schedule.shape": kind}
