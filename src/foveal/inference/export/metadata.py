"""What an exported file says about itself, for people and for the script beside it."""

import json

from foveal.data.config import Preprocessing
from foveal.inference.export.deployed import Deployed
from foveal.version import __version__


def metadata_of(module: Deployed) -> dict[str, str]:
    own = module.preprocessing
    return {
        "producer": f"foveal {__version__}",
        "task": module.task,
        "input": "float32 (batch, 3, {}, {}), RGB from 0 to 1; it is normalised inside".format(
            *own.shape
        ),
        **({"pixels": _decoding_rule(own)} if own.has_decoding else {}),
        "resize": resizing_rule(own),
        "preprocessing": json.dumps(own.model_dump(exclude={"mean", "std"})),
        **module.spec.metadata,
    }


def _decoding_rule(own: Preprocessing) -> str:
    steps = []
    if own.bands:
        steps.append(f"of a TIFF with several bands take {list(own.bands)}, counted from 1")
    if own.pixel_range:
        low, high = own.pixel_range
        steps.append(
            f"in an image of more than 8 bits map {low} to 0 and {high} to 255, clip and round, "
            "with 0 for no data"
        )
    return f"before resizing, {'; '.join(steps)}"


def resizing_rule(own: Preprocessing) -> str:
    height, width = own.shape
    rows, columns = (max(1, int(side / own.crop_ratio)) for side in own.shape)
    how = f"({own.interpolation}, antialiased, as Pillow's resize)"
    if own.fit == "squash":
        rule = (
            f"both sides to {rows} {how}"
            if rows == columns
            else f"the height to {rows} and the width to {columns} {how}"
        )
    elif own.fit == "center" and rows == columns:
        rule = (
            f"the shorter side to {rows} {how} and the longer to floor({rows} * longer / shorter)"
        )
    else:
        scale = f"{'max' if own.fit == 'center' else 'min'}({columns} / width, {rows} / height)"
        rule = f"both sides times {scale}, rounded down {how}"
    return (
        f"{rule}; then crop {width} x {height} at left = round((width - {width}) / 2) and "
        f"top = round((height - {height}) / 2), with halves rounded to even and black outside"
    )
