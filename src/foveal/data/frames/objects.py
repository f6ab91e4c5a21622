"""Turns a row that lists an image's objects into a row for each box."""

from collections.abc import Mapping
from typing import Any

from foveal.data.frames.frame import Cells
from foveal.data.tables.columns import OBJECT_CLASS, column_for, column_key
from foveal.errors import InputError

# The table's column for each: COCO's corner and sides, or torchvision's two corners.
_FORMS = {"bbox": "bbox", "bboxes": "bbox", "box": "bounds", "boxes": "bounds"}
_FLAGS = ("iscrowd", "difficult")


def lists_objects(row: Cells) -> bool:
    return _fields_of(row) is not None


def box_rows(row: Cells, label: str | None, place: str) -> list[Cells]:
    """Empty for an image without objects. `label` is the user's name for the field of classes."""
    if (fields := _fields_of(row)) is None:
        return []
    box, keys = _box_field(fields), {column_key(name): name for name in fields}
    assert box is not None
    if label and column_key(label) not in keys:
        raise InputError(f"The objects have no field '{label}', only {', '.join(fields)}.")
    lists = (name for name, cell in fields.items() if isinstance(cell, list))
    classes = keys[column_key(label)] if label else column_for("label", lists)
    wanted = {_FORMS[column_key(box)]: box, label or OBJECT_CLASS: classes}
    wanted |= {flag: keys.get(flag) for flag in _FLAGS}
    columns = {name: _listed(fields[field]) for name, field in wanted.items() if field}
    if len({*map(len, columns.values())}) > 1:
        counts = " and ".join(f"{len(columns[n])} in {wanted[n]}" for n in columns)
        raise InputError(f"{place} should have one entry for each object, but has {counts}.")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _fields_of(row: Cells) -> Mapping[str, Any] | None:
    """A list for each field. They lie in one cell, by field or by object, or in the row itself."""
    for cell in row.values():
        if isinstance(cell, list) and cell and all(isinstance(each, dict) for each in cell):
            cell = {name: [each.get(name) for each in cell] for name in cell[0]}
        if isinstance(cell, dict) and _box_field(cell):
            return cell
    return row if _box_field(row) else None


def _box_field(fields: Mapping[str, Any]) -> str | None:
    for name, cell in fields.items():
        if column_key(name) in _FORMS and any(isinstance(box, list) for box in _listed(cell)):
            return name
    return None


def _listed(cell: Any) -> list[Any]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return cell if isinstance(cell, list) else []
