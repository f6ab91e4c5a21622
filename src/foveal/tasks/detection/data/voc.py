"""Pascal VOC's XML files, which go by their own names and not by those inside them."""

import re
from copy import copy
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from foveal.data.limits import LABEL_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.survey.annotations import opening_of
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog
from foveal.errors import InputError
from foveal.files import read_text
from foveal.tasks.detection.data.samples import DIFFICULT, PLAIN
from foveal.tasks.detection.data.source import Box, Labels, Source, recorded_size

# Editors save in another encoding and leave "UTF-8" standing, so that alone is not believed.
_ENCODING = re.compile(rb"""(?i)\s*<\?xml[^>]*encoding=["']((?!utf)[\w-]+)""")
_SIDES = ("xmin", "ymin", "xmax", "ymax")


def voc_source(survey: Survey) -> Source:
    return Source.of_sidecars("Pascal VOC", survey, ".xml", _read)


def for_boxes(catalog: Catalog) -> Catalog:
    """VOC has lists for each of its tasks and classes. Only the main ones count here."""
    lists = [table for table in catalog.tables if table.path.parent.parent.name == "ImageSets"]
    own = [t for t in lists if t.path.parent.name == "Main" and t.path.stem in SPLIT_NAMES]
    narrowed = copy(catalog)
    narrowed.tables = [t for t in catalog.tables if t in own or not (own and t in lists)]
    return narrowed


def _read(path: Path, problems: Problems) -> Labels:
    require_size(path, LABEL_BYTES)
    declared = _ENCODING.match(opening_of(path))
    root, boxes = _parse(read_text(path, declared[1].decode() if declared else None)), []
    if root.tag != "annotation":
        raise InputError("it holds no <annotation>")
    for element in root.findall("object"):
        place, name = f"line {element.get('line')}", normal_name(_text(element, "name"))
        try:
            x0, y0, x1, y1 = (float(_text(element, f"bndbox/{side}")) for side in _SIDES)
        except ValueError:
            problems.note(path, f"{place} has an object without four numbers, which is left out")
            continue
        kind = DIFFICULT if _text(element, "difficult").lower() in ("1", "1.0", "true") else PLAIN
        if name:
            boxes.append(Box(name, (x0, y0, x1, y1), place, kind))
        else:
            problems.note(path, f"{place} has an object without a name, which is left out")
    return Labels(path, boxes, recorded_size(_text(root, "size/width"), _text(root, "size/height")))


def _parse(text: str) -> Element:
    """Gives each element its "line". An empty file is an image without objects."""

    def refuse_entity(*_: object) -> None:
        raise InputError("it declares entities, which could expand without limit")

    parser, tree = expat.ParserCreate(), TreeBuilder()
    skipped = text[: len(text) - len(text.lstrip())].count("\n")
    parser.StartElementHandler = lambda tag, _: tree.start(
        tag, {"line": str(skipped + parser.CurrentLineNumber)}
    )
    parser.EndElementHandler, parser.CharacterDataHandler = tree.end, tree.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(text.strip() or "<annotation/>", True)
    except expat.ExpatError as error:
        raise InputError(f"it is not XML: {error}") from error
    return tree.close()


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
