"""A table with a row for each box."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.tables.columns import column_for, column_key
from foveal.data.tables.entries import Entry, images_of
from foveal.errors import InputError, listing
from foveal.tasks.detection.data.samples import CROWD, DIFFICULT, PLAIN
from foveal.tasks.detection.data.source import Box, Corners, Labels, Source, recorded_size

_CORNERS = ("xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom")
_ORIGINS = ("x y", "left top", "xmin ymin", "x0 y0", "x1 y1")
_CENTRES = ("xcenter ycenter", "centerx centery", "xcentre ycentre", "cx cy", "xc yc")
_SIDES = ("w h", "width height")
_FORMS = {
    **dict.fromkeys(_CORNERS, "xyxy"),
    "minx miny maxx maxy": "xyxy",
    **{f"{point} {sides}": "cxcywh" for point in _CENTRES for sides in _SIDES},
    **{f"{point} {sides}": "xywh" for point in _ORIGINS for sides in _SIDES},
    "bbox": "xywh",
    "bounds": "xyxy",
    "2 3 4 5": "xyxy",  # Without a header: the path, the corners and the class.
}
_PREFIX = re.compile(r"^(bbox|box|roi)(?=.)")
_NUMBER = re.compile(r"[^\s,;()\[\]]+")
_LIKE_A_LABEL = re.compile(
    r"6|(object)?name|object|.*(type|class|label|category|kind|species)(name|id)?"
)
_ONLY_CLASS = "object"


class BoxColumns(NamedTuple):
    box: Sequence[str]
    form: str
    """Whether the numbers are two corners, or the sides after the origin or the centre."""
    label: str | None
    size: Sequence[str]
    """Those of the image's width and height, if it has them."""

    @classmethod
    def find(cls, header: Sequence[str], label: str | None = None) -> Self | None:
        # A column such as bbox_width is the box's, even beside the image's width.
        names = {column_key(name): name for name in header}
        names |= {_PREFIX.sub("", key): name for key, name in names.items() if _PREFIX.match(key)}
        form = next((keys for keys in _FORMS if names.keys() >= {*keys.split()}), None)
        if form is None or (form[0].isdigit() and len(header) != 5):
            return None
        box = [names[key] for key in form.split()]
        others = {column_key(name): name for name in header if name not in box}
        if label and column_key(label) not in others:
            raise InputError(f"The table has no column '{label}', only {listing(header, 12)}.")
        spare = next((name for key, name in others.items() if _LIKE_A_LABEL.fullmatch(key)), None)
        found = others[column_key(label)] if label else column_for("label", others.values())
        sizes = ([others.get(f"{p}width"), others.get(f"{p}height")] for p in ("image", "img", ""))
        size = next(([*filter(None, pair)] for pair in sizes if all(pair)), [])
        return cls(box, _FORMS[form], found or spare, size)

    def corners(self, cells: Mapping[str, str]) -> Corners | None:
        """None for a row that only names an image without objects."""
        texts = [cells.get(name, "").strip() for name in self.box]
        if len(texts) == 1:
            texts = _NUMBER.findall(texts[0])
        if all(text.lower() in ("", "nan") for text in texts):
            return None
        x, y, third, fourth = (float(text.replace(",", ".")) for text in texts)
        if self.form == "cxcywh":
            x, y = x - third / 2, y - fourth / 2
        return (x, y, third, fourth) if self.form == "xyxy" else (x, y, x + third, y + fourth)


def table_source(
    splits: Mapping[str, Sequence[Entry]], label: str | None, form: str | None, problems: Problems
) -> Source:
    names = [name for name, entries in splits.items() for _ in entries]
    entries = [entry for own in splits.values() for entry in own]
    images, found, layouts = images_of(entries), dict[tuple[str, str], Labels](), {}
    for entry, path, split in zip(entries, images.paths, names, strict=True):
        cells = entry.row.others or {}
        if (header := (*cells,)) not in layouts:
            own = BoxColumns.find(header, label)
            layouts[header] = own and own._replace(form=form or own.form)
            if (
                own
                and not own.label
                and (unused := [n for n in header if n not in (*own.box, *own.size)])
            ):
                cure = f"If one of {listing(unused)} holds classes, give --columns label=NAME"
                problems.tell(
                    entry.table, f"all its boxes are of the class '{_ONLY_CLASS}'. {cure}"
                )
        if (columns := layouts[header]) is None:
            if split == "test":  # As competitions ship it.
                continue
            raise InputError(f"{entry.place} has no columns for a box, such as xmin and ymin.")
        size = recorded_size(*map(cells.get, columns.size)) if columns.size else None
        boxes = found.setdefault((path, split), Labels(entry.table, [], size)).boxes
        place = f"line {entry.row.line}"
        try:
            boxes += filter(None, [_box(columns, cells, place)])
        except ValueError:
            problems.note(entry.table, f"{place} is left out: it lacks four numbers or its class")
    # Boxes in pixels would hardly lie within the first two.
    are_small = [all(c < 2 for c in box.corners) for each in found.values() for box in each.boxes]
    is_relative = 2 * sum(are_small) > len(are_small)
    return Source(
        "a table of boxes",
        images.of(images.root, [path for path, _ in found]),
        [e._replace(size=None, is_relative=True) if is_relative else e for e in found.values()],
        [split for _, split in found],
        problems,
        most_misfits=0.5 if form else 0.15,
        cure="Say what their numbers are with --detection.box-format xyxy, xywh or cxcywh.",
    )


def _box(columns: BoxColumns, cells: Mapping[str, str], place: str) -> Box | None:
    if (corners := columns.corners(cells)) is None:
        return None
    if not (name := normal_name(cells[columns.label].strip()) if columns.label else _ONLY_CLASS):
        raise ValueError(place)
    flags = {column_key(key) for key, cell in cells.items() if cell.lower() in ("1", "true")}
    kind = CROWD if "iscrowd" in flags else DIFFICULT if "difficult" in flags else PLAIN
    return Box(name, corners, place, kind)
